"""Answers that are slow to work out, kept in tokenmill's cache if there is one to write to."""

import contextlib
import json
import os
from pathlib import Path

from tokenmill_config.canonical import digest
from tokenmill_config.folders import cache_dir

# RuntimeError is for a user who has no home folder.
_NO_CACHE = OSError, RuntimeError


class Memo:
    """One JSON value. Without a cache, the next start is only as slow as this one."""

    def __init__(self, kind: str, key: object) -> None:
        self._name = Path(kind, f"{digest(key)}.json")

    def read(self) -> object:
        """None if nothing readable was kept."""
        with contextlib.suppress(*_NO_CACHE, ValueError):
            return json.loads((cache_dir() / self._name).read_bytes())
        return None

    def write(self, value: object) -> None:
        with contextlib.suppress(*_NO_CACHE):
            file = cache_dir() / self._name
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_suffix(f".{os.urandom(4).hex()}")
            draft.write_text(json.dumps(value))
            draft.replace(file)
