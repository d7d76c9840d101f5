"""Reads a PEFT adapter's folder."""

import contextlib
import os
import stat
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import safetensors

from tokenmill_config.folders import user_path
from tokenmill_frontend.lora.added_tokens import read_added_tokens
from tokenmill_frontend.lora.peft_config import is_in_layer, read_peft_config
from tokenmill_frontend.lora.tensors import make_adapter
from tokenmill_hub.model_files import ADAPTER_FILES, ADAPTER_TOKENIZER_FILES
from tokenmill_protocol.adapters import Adapter, InvalidAdapter

_MAX_CONFIG_BYTES = 4 << 20
# With O_PATH, where the system has it, the parent folders need not be readable.
_FOLDER = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)


class OutOfBounds(InvalidAdapter):
    """An adapter is outside the folders that the server may read."""


def read_adapter(folder: Path, within: Sequence[str] | None = None) -> Adapter:
    """Read an adapter, or raise `InvalidAdapter`. Only files `within` those folders are opened."""
    try:
        config_file, weights_file = _find_files(folder, within)
        before = stamps(folder)
        if config_file.stat().st_size > _MAX_CONFIG_BYTES:
            raise InvalidAdapter(f"its {ADAPTER_FILES[0]} is over {_MAX_CONFIG_BYTES >> 20} MiB")
        config = read_peft_config(_read(config_file))
        tensors = safetensors.deserialize(_read(weights_file))  # type: ignore[no-untyped-call]
    except OSError as error:
        raise InvalidAdapter(f"its files cannot be read: {error.strerror}") from None
    except safetensors.SafetensorError as error:
        raise InvalidAdapter(f"its {ADAPTER_FILES[1]} is truncated or damaged ({error})") from None
    if stamps(folder) != before:
        raise InvalidAdapter("its files changed while they were read. Try again once it is saved")
    adapter = make_adapter(config, tensors)
    matrices = [part.module for part in adapter.saved if len(part.shape) > 1]
    # It can have learned new tokens only if it changes the embedding or the LM head.
    if all(map(is_in_layer, [*matrices, *(part.module for part in adapter.factors)])):
        return adapter
    return replace(adapter, added_tokens=_added_tokens(folder, within))


def stamps(folder: Path) -> list[tuple[int, ...]]:
    """Return file metadata that changes whenever one of the adapter's files does."""
    found: list[tuple[int, ...]] = []
    for name in (*ADAPTER_FILES, *ADAPTER_TOKENIZER_FILES):
        with contextlib.suppress(OSError):  # Reading it will say why.
            status = (folder / name).stat()
            found.append((status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns))
    return found


def _added_tokens(folder: Path, within: Sequence[str] | None) -> dict[str, int]:
    paths = _resolve(folder, ADAPTER_TOKENIZER_FILES, within)
    try:
        return read_added_tokens(*(_read(path) if path.is_file() else b"{}" for path in paths))
    except OSError as error:
        raise InvalidAdapter(f"its tokenizer cannot be read: {error.strerror}") from None


def _find_files(folder: Path, within: Sequence[str] | None) -> list[Path]:
    paths = _resolve(folder, ADAPTER_FILES, within)
    for name, path in zip(ADAPTER_FILES, paths, strict=True):
        if not path.is_file():
            pickled = ". Pickled weights (.bin) are never loaded: save it with safetensors"
            raise InvalidAdapter(f"{folder} has no {name}{pickled * (path is paths[1])}")
    return paths


def _resolve(folder: Path, names: Sequence[str], within: Sequence[str] | None) -> list[Path]:
    if "\0" in str(folder):
        raise InvalidAdapter("its path has a null character")
    paths = [Path(os.path.realpath(folder / name)) for name in names]
    # This check comes first, because any other error would reveal what exists elsewhere.
    if within is not None:
        roots = [os.path.realpath(user_path(root)) for root in within]
        # At a loop of links `realpath` gives up, and leaves the links after it as they are.
        unresolved = any(os.path.islink(part) for path in paths for part in (path, *path.parents))  # noqa: PTH114
        if unresolved or not all(any(map(path.is_relative_to, roots)) for path in paths):
            raise OutOfBounds("it is not in one of the server's --allowed-lora-dirs")
    return paths


def _read(path: Path) -> bytes:
    """Read a resolved path, without following any symlink that has appeared in it since."""
    with contextlib.ExitStack() as opened:
        folder = None
        for name in path.parent.parts:
            folder = os.open(name, _FOLDER, dir_fd=folder)
            opened.callback(os.close, folder)
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        descriptor = os.open(path.name, flags, dir_fd=folder)
        opened.callback(os.close, descriptor)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise InvalidAdapter(f"its {path.name} is not a plain file")
        with os.fdopen(descriptor, "rb", closefd=False) as file:
            return file.read()
