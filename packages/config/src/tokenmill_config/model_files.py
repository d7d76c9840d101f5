"""Finding a model's files: in a folder, in the hub's cache, or by downloading them."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tokenmill_config.declare import replace
from tokenmill_config.errors import ConfigError
from tokenmill_config.folders import user_path
from tokenmill_config.settings import Config, ModelConfig

logger = logging.getLogger(__name__)

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "*.tiktoken")
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    _INDEX,
    *_VOCABULARIES,
)
# A star in the hub client's patterns matches slashes too.
_UNWANTED = ["*/*.safetensors", "*/*.py", "*/*.tiktoken", "consolidated*"]


def locate(model: ModelConfig, *, weights: bool) -> Path:
    """The folder with the model's config.json and, if `weights`, any safetensors that it needs."""
    weights = weights and model.load_format != "dummy"
    if folder := _local_folder(model.model):
        if not (folder / "config.json").is_file():
            raise ConfigError(
                f"{folder} has no config.json. Give the folder that holds the model's own files."
            )
        return folder

    def lacks(folder: Path) -> str | None:
        if not (folder / "config.json").is_file():
            return "config.json"
        return _missing_weights(folder) if weights else None

    return _from_hub(model.model, model.revision, model, lacks, weights=weights)


def locate_tokenizer(model: ModelConfig) -> Path:
    """The folder with the tokenizer's files and the chat template."""
    name = model.tokenizer or model.model
    if folder := _local_folder(name):
        if _missing_tokenizer(folder):
            raise ConfigError(
                f"{folder} has no tokenizer.json. Name a folder or model that has with --tokenizer."
            )
        return folder
    # A revision of the model means nothing in another repository.
    revision = model.revision if name == model.model else None
    return _from_hub(name, revision, model, _missing_tokenizer, weights=False)


def locate_adapter(name: str, model: ModelConfig) -> Path:
    """The folder with a PEFT adapter's files."""
    if folder := _local_folder(name, holding=ADAPTER_FILES[0]):
        return folder
    folder = _cached_snapshot(name, "main", model.download_dir)
    if all((folder / file).is_file() for file in ADAPTER_FILES):
        return folder
    return _download(name, None, replace(model, trust_remote_code=False), ADAPTER_FILES)


def draft_model(config: Config) -> ModelConfig:
    """The draft model of `--speculative-config`, which is found and loaded as the model is."""
    model, speculation = config.model, config.scheduler.speculative_config
    assert speculation and speculation.draft_model
    return ModelConfig(
        model=speculation.draft_model,
        download_dir=model.download_dir,
        load_format=model.load_format,
        dtype=model.dtype,
        seed=model.seed,
    )


def indexed_shards(folder: Path) -> list[str]:
    """The weight files that the folder's index names, if it has one."""
    index = folder / _INDEX
    if not index.is_file():
        return []
    try:
        return sorted(set(map(os.fspath, json.loads(index.read_bytes())["weight_map"].values())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{index} is not an index of shards ({error}). Delete it, and download or copy the "
            "model again."
        ) from None


def _local_folder(name: str, holding: str = "config.json and safetensors") -> Path | None:
    """None for a name on the hub."""
    path = user_path(name)
    try:
        next(path.iterdir(), None)
        return path
    except OSError as error:
        # Unlike pathlib's, these do not raise in a working directory that cannot be read.
        if os.path.isfile(path):  # noqa: PTH113
            raise ConfigError(f"{name} is a file. Give the folder that holds {holding}.") from None
        unseen = isinstance(error, PermissionError) and not _HUB_NAME.fullmatch(name)
        if unseen or os.path.isdir(path):  # noqa: PTH112
            raise ConfigError(f"Cannot read the folder {name}: {error.strerror}.") from None
    if not _HUB_NAME.fullmatch(name):
        raise ConfigError(f"There is no folder {name}, and it is not a hub name (owner/model).")
    return None


def _missing_tokenizer(folder: Path) -> str | None:
    return None if any(any(folder.glob(name)) for name in _VOCABULARIES) else "tokenizer.json"


def _may_lack_code(folder: Path) -> bool:
    configs = [folder / "config.json", folder / "tokenizer_config.json"]
    named = any(b'"auto_map"' in path.read_bytes() for path in configs if path.is_file())
    return named and not any(folder.glob("*.py"))


def _missing_weights(folder: Path) -> str | None:
    if shards := indexed_shards(folder):
        return next((shard for shard in shards if not (folder / shard).is_file()), None)
    # Another program may have cached a few shards, or the copy that is in Mistral's own layout.
    names = (path.name for path in folder.glob("*.safetensors"))
    whole = any(not re.search(r"^consolidated|-of-\d", name) for name in names)
    return None if whole else "safetensors weights"


def _from_hub(
    name: str,
    revision: str | None,
    model: ModelConfig,
    lacks: Callable[[Path], str | None],
    *,
    weights: bool,
) -> Path:
    folder = _cached_snapshot(name, revision or "main", model.download_dir)
    if lacks(folder) or (model.trust_remote_code and _may_lack_code(folder)):
        folder = _download(name, revision, model, _SMALL_FILES, weights=weights)
        # Cut off from the hub, the client may have given only what it had.
        if _may_lack_small_files(folder) and _hub_answers(name):
            _write_receipt(folder)
    elif _may_lack_small_files(folder) and _hub_answers(name):
        try:
            _write_receipt(_download(name, folder.name, model, _SMALL_FILES))
        except ConfigError as error:
            logger.warning("Using the files that are in the cache. %s", error)
    if missing := lacks(folder):
        raise ConfigError(
            f"{name} has no {missing}, or the hub cannot be reached to download the rest of it."
        )
    return folder


def _may_lack_small_files(snapshot: Path) -> bool:
    """As after an interrupted download, or one by a program that wanted only the tokenizer.

    Such a folder would serve without its chat template or its end-of-sequence ids.
    """
    return not _receipt(snapshot).exists() and _missing_weights(snapshot) is not None


def _hub_answers(name: str) -> bool:
    """The client's own requests have no time limit, and a firewall may drop them in silence."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return False
    from huggingface_hub import HfApi, errors

    try:
        HfApi().repo_info(name, timeout=5)
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        logger.warning("Using the files of %s that are in the cache: %s", name, _first_line(error))
        return False
    return True


def _receipt(snapshot: Path) -> Path:
    """Exists once all of a commit's small files have been downloaded."""
    return snapshot.parents[1] / "tokenmill" / snapshot.name


def _write_receipt(snapshot: Path) -> None:
    with contextlib.suppress(OSError):  # Then the next start asks again.
        _receipt(snapshot).mkdir(parents=True)


def _cached_snapshot(name: str, revision: str, download_dir: str | None) -> Path:
    # The cache's layout is documented. The library's own look-up imports its HTTP client, which
    # would add a few tenths of a second to every start.
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = user_path(download_dir or HF_HUB_CACHE)
    repository = cache / f"models--{name.replace('/', '--')}"
    ref = repository / "refs" / revision
    return repository / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)


def _served_commit(name: str, revision: str | None, file: str) -> str | None:
    """The commit that files come from. Asked outright, a mirror may name one that it cannot list.

    Without an answer, the download itself finds the cause, or makes do with the cache.
    """
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if _is_commit(revision):  # No answer may replace it.
        return revision
    commit: str | None = None
    try:
        url = hf_hub_url(name, file, revision=revision)
        commit = get_hf_file_metadata(url, timeout=5).commit_hash
    except errors.RemoteEntryNotFoundError as error:
        commit = error.response.headers.get("X-Repo-Commit")
    except (OSError, errors.HTTPError):  # type: ignore[attr-defined]
        pass
    return commit if _is_commit(commit) else None


def _is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def _write_ref(snapshot: Path, revision: str) -> None:
    """As the client does when it is given a branch or a tag."""
    ref = snapshot.parents[1] / "refs" / revision
    draft = ref.with_name(f".{ref.name}.{os.urandom(4).hex()}")
    with contextlib.suppress(OSError):  # Then the next start asks again.
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(snapshot.name)
        draft.replace(ref)


def _download(
    name: str,
    revision: str | None,
    model: ModelConfig,
    files: Sequence[str],
    *,
    weights: bool = False,
) -> Path:
    from huggingface_hub import errors, snapshot_download

    # Its Xet library, which fetches the large files, raises RuntimeError even for a full disk.
    failures = OSError, RuntimeError, errors.HTTPError  # type: ignore[attr-defined]

    def fetch(revision: str | None, patterns: list[str]) -> Path:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=model.download_dir,
                allow_patterns=patterns,
                ignore_patterns=_UNWANTED,
            )
        )

    logger.info("Downloading %s.", name)
    try:
        # Weights come last: the index names them, and their presence then vouches for the rest.
        commit = _served_commit(name, revision, files[0]) or revision
        folder = fetch(commit, [*files, *(["*.py"] if model.trust_remote_code else [])])
        if commit != revision:
            _write_ref(folder, revision or "main")
        if weights and (folder / "config.json").is_file():
            fetch(folder.name, indexed_shards(folder) or ["*.safetensors"])
        return folder
    except errors.GatedRepoError:
        problem = (
            f"{name} is gated. Ask for access on its page on the hub, "
            "then set HF_TOKEN or run `hf auth login`."
        )
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = (
            f"{name} is neither a folder nor a model on the hub. "
            "Check the name, or set HF_TOKEN if the model is private."
        )
    except errors.RevisionNotFoundError:
        problem = f"{name} has no revision {revision}. Give --revision a branch, tag or commit."
    except errors.LocalEntryNotFoundError as error:
        problem = (
            f"{name} is not wholly in the cache, and the hub did not give it"
            f" ({_first_line(error.__cause__ or error)}). "
            "Check the name, the network and HF_HUB_OFFLINE, or give a folder."
        )
    except failures as error:
        problem = (
            f"Cannot download {name} ({_first_line(error)}). "
            "Try again, or use --download-dir if the cache is full or read-only."
        )
    raise ConfigError(problem)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
