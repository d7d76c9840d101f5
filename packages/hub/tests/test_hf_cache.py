"""transformers runs in a subprocess, once for each distinct tokenizer."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from tokenmill_config import ConfigError
from tokenmill_hub.hf import cache
from tokenmill_hub.hf.config import with_defaults
from tokenmill_hub.hf.tokenizer import resolve_tokenizer

CONFIG = {"model_type": "llama", "hidden_size": 64}
CODE = """
import pathlib
from transformers import TokenizersBackend

pathlib.Path({ran!r}).touch()
print("A model's code may print.")

class Own(TokenizersBackend):
    def __init__(self, **fields):
        super().__init__(**fields | {{"eos_token": "b"}})
"""


def write_json(path, content):
    path.write_text(json.dumps(content))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    words = tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 3}, unk_token="?")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"})
    write_json(folder / "config.json", CONFIG)
    return folder


@pytest.fixture
def subprocesses(monkeypatch, tmp_path):
    """Those that were started, from an empty cache."""
    started, run = [], subprocess.run
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.delitem(sys.modules, "transformers", raising=False)
    monkeypatch.setattr(cache, "_prefetched", {})
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: started.append(a) or run(*a, **k))
    return started


@pytest.fixture
def misses(subprocesses, monkeypatch):
    """As `subprocesses`, for tests of the key alone, which need no real result."""
    fields = dict.fromkeys(["named_tokens", "chat_templates", "split_special_tokens", "fill_token"])

    def run(calls):
        subprocesses.append(calls)
        return [json.dumps(fields) + "\n{}", "{}"]

    monkeypatch.setattr(cache, "_run_in_subprocess", run)
    return subprocesses


def test_starts_at_the_same_time_share_one_subprocess_for_tokenizer_and_config(
    folder, subprocesses
):
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(resolve_tokenizer, [folder] * 4)
    assert others == [first] * 3
    assert tokenizers.Tokenizer.from_str(first.backend_json).encode("b").ids == [2]
    cache._prefetched.clear()
    assert with_defaults(CONFIG)["num_hidden_layers"] == 32
    assert len(subprocesses) == 1 and "transformers" not in sys.modules


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_costs_one_subprocess(folder, subprocesses, tmp_path):
    (tmp_path / "cache").write_text("A file, so no folder can be made here.")
    assert '"b":2' in resolve_tokenizer(folder).backend_json
    assert with_defaults(CONFIG)["hidden_size"] == 64
    assert len(subprocesses) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda old: old[:-1], lambda old: old.replace(b"null", b"true")],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_entry_is_made_again(folder, misses, tmp_path, damage):
    first = resolve_tokenizer(folder)
    for entry in tmp_path.glob("cache/tokenmill/transformers/*"):
        entry.write_bytes(damage(entry.read_bytes()))
    assert resolve_tokenizer(folder) == resolve_tokenizer(folder) == first
    assert len(misses) == 2


def test_a_frozen_process_that_holds_the_lock_holds_up_no_one(folder, misses, monkeypatch):
    call = cache.Call("config", {"written": CONFIG})
    with cache._locked(call):
        monkeypatch.setattr(cache, "_LOCK_SECONDS", 0.05)
        monkeypatch.setattr(cache, "_run_in_subprocess", lambda _: ["{}"])
        assert cache.cached_result(call) == "{}"


def test_models_of_other_sizes_in_other_folders_share_an_entry(folder, misses, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    write_json(other / "config.json", CONFIG | {"hidden_size": 128})
    (other / "README.md").write_text("Larger.")
    assert resolve_tokenizer(folder) == resolve_tokenizer(other)
    assert len(misses) == 1


def test_whatever_transformers_goes_by_is_in_the_key(folder, misses, tmp_path, monkeypatch):
    def assert_missed(folder, **options):
        before = len(misses)
        resolve_tokenizer(folder, **options)
        resolve_tokenizer(folder, **options)
        assert len(misses) == before + 1

    assert_missed(folder)
    (folder / "additional_chat_templates").mkdir()
    for name in (
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "merges.txt"),
        *("added_tokens.json", "vocab.json", "tokenizer.model", "chat_template.jinja"),
        *("chat_template.json", "additional_chat_templates/rag.jinja"),
    ):
        for content in (1, 2):
            write_json(folder / name, {"a": content})
            assert_missed(folder)
    for key in ("model_type", "tokenizer_class"):
        write_json(folder / "config.json", CONFIG | {key: "other"})
        assert_missed(folder)
    assert_missed(folder, hub_name="a/b")
    assert_missed(folder, trust_remote_code=True)
    write_json(folder / "tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "own.A"]}})
    for code in ("a = 1", "a = 2"):
        (folder / "own.py").write_text(code)
        assert_missed(folder, trust_remote_code=True)
    monkeypatch.setattr(cache, "_code_version", cache._code_version.__wrapped__)
    for package in ("transformers", "tokenizers"):
        monkeypatch.setattr(cache, "version", lambda name, new=package: str(name == new))
        assert_missed(folder)


def test_code_from_another_repository_is_never_cached(folder, misses):
    auto_map = {"AutoTokenizer": [None, "someone/else--own.Own"]}
    write_json(folder / "tokenizer_config.json", {"auto_map": auto_map})
    for _ in range(2):
        resolve_tokenizer(folder, trust_remote_code=True)
    assert len(misses) == 2


@pytest.mark.slow
def test_a_models_code_runs_only_if_trusted(folder, subprocesses, tmp_path):
    ran = tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(ran=str(ran)))
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    write_json(folder / "tokenizer_config.json", settings)
    with pytest.raises(ConfigError, match="give --trust-remote-code"):
        resolve_tokenizer(folder)
    assert not ran.exists()
    assert resolve_tokenizer(folder, trust_remote_code=True).named_tokens["eos_token"] == "b"
    assert ran.exists()
