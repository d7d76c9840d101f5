"""Predicts the size of an operation's result, so that a template is stopped before it runs it.

Sizes are in characters. Only operations that can make far more than they are given are here.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jinja2.utils import Namespace

from tokenmill_frontend.chat.templates.budget import spend

ITEM_CHARS = 64
"""What an item of a list counts as. Sorting or printing one is far slower than copying a byte."""

_WIDTH = re.compile(r"\d{1,18}")

Growth = Callable[[Any, Sequence[Any]], int]
"""Takes a method's object or a filter's input, and the arguments. Returns the result's size."""


def printed_size(root: object) -> int:
    """A value that appears several times counts each time, as it does when it is printed."""
    size, pending = 0, [root]
    while pending:
        value = pending.pop()
        size += len(value) if isinstance(value, str | bytes) else ITEM_CHARS
        if isinstance(value, Namespace):
            value = value._Namespace__attrs
        if isinstance(value, dict | list | tuple) and value:
            spend(len(value))
            pending += value.values() if isinstance(value, dict) else value
    return size


def of_operator(operator: str, left: Any, right: Any) -> int:
    if isinstance(left, int) and isinstance(right, int):
        bits = {"*": left.bit_length() + right.bit_length(), "**": left.bit_length() * abs(right)}
        # The time that long arithmetic takes grows with the square of the length.
        return (bits.get(operator, 0) // 8) ** 2
    if operator == "*":
        times, repeated = (left, right) if isinstance(left, int) else (right, left)
        if not (isinstance(times, int) and isinstance(repeated, Sequence)):
            return 0
        return times * (printed_size(repeated) - ITEM_CHARS * isinstance(repeated, list | tuple))
    return _formatted(left, right if isinstance(right, tuple) else (right,))


def _largest(values: Iterable[Any]) -> int:
    return max((abs(value) for value in values if isinstance(value, int)), default=0)


def _padded(_: Any, arguments: Sequence[Any]) -> int:
    return _largest(arguments)


def _filled(_: Any, arguments: Sequence[Any]) -> int:
    return _largest(arguments) * ITEM_CHARS


def _rounded(_: Any, arguments: Sequence[Any]) -> int:
    return _largest(arguments) ** 2


def _indented(text: Any, arguments: Sequence[Any]) -> int:
    width = max((len(value) for value in arguments if isinstance(value, str)), default=0)
    indents = 1 + sum(map(text.count, "\n\t")) if isinstance(text, str) else 1
    return indents * max(width, _largest(arguments))


def _formatted(pattern: Any, arguments: Sequence[Any]) -> int:
    if not isinstance(pattern, str):
        return 0
    widths = sum(map(int, _WIDTH.findall(pattern)))
    widest = _largest(arguments) if "*" in pattern or ":{" in pattern else 0
    return widths + sum(map(pattern.count, "%{")) * (widest + printed_size(arguments))


def _replaced(text: Any, arguments: Sequence[Any]) -> int:
    match text, arguments:
        case str(), [str(old), str(new), *_]:
            return text.count(old) * len(new)
    return 0


def _interleaved(items: Any, arguments: Sequence[Any]) -> int:
    """The argument may come once for each item."""
    return len(items) * printed_size(arguments) if isinstance(items, Sequence) else 0


def _joined(separator: Any, arguments: Sequence[Any]) -> int:
    return sum(len(items) * len(separator) for items in arguments if isinstance(items, Sequence))


def _listed(text: Any, _: Sequence[Any]) -> int:
    return len(text) * ITEM_CHARS if isinstance(text, str) else 0


METHODS: dict[str, Growth] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _padded),
    "expandtabs": _indented,
    "format": _formatted,
    "format_map": _formatted,
    "join": _joined,
    "replace": _replaced,
    "translate": _interleaved,
}
FILTERS: dict[str, Growth] = {
    "batch": _filled,
    "center": _padded,
    "format": _formatted,
    "indent": _indented,
    "join": _interleaved,
    "list": _listed,
    "replace": _replaced,
    "round": _rounded,
    "slice": _filled,
    "wordwrap": _interleaved,
}
