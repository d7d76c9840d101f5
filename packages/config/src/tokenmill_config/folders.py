"""Paths as users write them, and where tokenmill keeps what it can make again."""

import os
from pathlib import Path


def user_path(written: str | Path) -> Path:
    """As a shell reads it: `~models` stays as it is, where `Path.expanduser` would raise."""
    return Path(os.path.expanduser(written))  # noqa: PTH111


def cache_dir() -> Path:
    """`$XDG_CACHE_HOME/tokenmill`. It may not exist yet."""
    home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (home if home.is_absolute() else Path.home() / ".cache") / "tokenmill"
