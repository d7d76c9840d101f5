"""Keeps results that are slow to compute in tokenmill's cache folder, if that is writable."""

import contextlib
import json
import os
from pathlib import Path

from tokenmill_config.canonical import digest
from tokenmill_config.folders import cache_dir

# RuntimeError is for a user who has no home folder.
_NO_CACHE = OSError, RuntimeError


class Memo:
    """One cached JSON value. A failure to read or write it is ignored, since it only costs time."""

    def __init__(self, kind: str, key: object) -> None:
        self._name = Path(kind, f"{digest(key)}.json")

    def read(self) -> object:
        """Return the value, or None if it is missing or damaged."""
        with contextlib.suppress(*_NO_CACHE, ValueError):
            return json.loads((cache_dir() / self._name).read_bytes())
        return None

    def write(self, value: object) -> None:
        with contextlib.suppress(*_NO_CACHE):
            file = cache_dir() / self._name
            file.parent.mkdir(parents=True, exist_ok=True)
            temporary = file.with_suffix(f".{os.urandom(4).hex()}")
            temporary.write_text(json.dumps(value))
            temporary.replace(file)
