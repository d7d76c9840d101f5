"""Errors in a user's settings, and helpers for their messages."""

from collections.abc import Callable, Iterable


class ConfigError(ValueError):
    """A mistake that the user can fix. Only its text is shown, with no traceback."""


class InvalidSetting(ConfigError):
    """A wrong value for the field `name`. A caller uses the name to say where it was given."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def flag(name: str) -> str:
    """Spell `block_size` as `--block-size`. Keys after a dot stay as they are."""
    head, dot, keys = name.partition(".")
    return f"--{head.replace('_', '-')}{dot}{keys}"


def suggestion(word: str, known: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """Return a sentence that suggests the nearest known word, or no text if none is near."""
    from difflib import get_close_matches

    nearest = get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {spell(nearest[0])}?" if nearest else ""
