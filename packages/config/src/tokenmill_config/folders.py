"""Paths as users write them, and tokenmill's cache folder."""

import os
from pathlib import Path


def user_path(written: str | Path) -> Path:
    """Expand `~` as a shell does: `~models` stays as it is, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(written))  # noqa: PTH111


def cache_dir() -> Path:
    """`$XDG_CACHE_HOME/tokenmill`. It may not exist yet."""
    home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says to ignore a relative path.
    return (home if home.is_absolute() else Path.home() / ".cache") / "tokenmill"
