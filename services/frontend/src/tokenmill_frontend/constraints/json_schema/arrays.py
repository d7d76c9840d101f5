"""Writes the rules of an array."""

import itertools
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenmill_frontend.constraints.json_schema import unique_items
from tokenmill_frontend.constraints.json_schema.formula import ANYTHING, all_of, negate
from tokenmill_frontend.constraints.json_schema.rules import Symbols
from tokenmill_frontend.constraints.json_schema.shapes import Array, lowest

if TYPE_CHECKING:
    from tokenmill_frontend.constraints.json_schema.writer import Writer

MAX_COUNTED_ITEMS = 100
"""Beside `contains`, a `maxItems` counts as at most this much more than `minItems`."""


def write(writer: "Writer", shape: Array) -> list[Symbols]:
    rules = writer.rules
    opener, closer = rules.text("["), rules.text("]")
    may_be_empty = not shape.least and not any(wanted.least for wanted in shape.contains)
    written: list[Symbols] = [(opener, closer)] if may_be_empty else []
    if shape.most == 0:
        return written
    if shape.unique and shape.most != 1:
        placed = _placed(shape)
        lists = unique_items.lists(writer, placed) if placed else []
        return written + [(opener, rule, closer) for rule in lists]
    if shape.contains:
        return [(opener, _counted(writer, shape), closer)]
    return [*written, (opener, writer.rule(shape.item(0)), *after_first(writer, shape), closer)]


def after_first(writer: "Writer", shape: Array) -> Symbols:
    rules = writer.rules
    length = max(1, lowest(len(shape.prefix), shape.most) or 0)
    least, most = max(0, shape.least - length), shape.most and shape.most - length
    symbols = rules.more(writer.rule(shape.rest), least, most)
    for index in reversed(range(1, length)):
        symbols = (rules.comma, writer.rule(shape.prefix[index]), *symbols)
        if index >= shape.least:
            symbols = (rules.optional(*symbols),)
    return symbols


def _placed(shape: Array) -> Array | None:
    """Give the items that `contains` asks for fixed places, right after the prefix."""
    prefix, rest = list(shape.prefix), shape.rest
    prefix += [rest] * (max((c.start for c in shape.contains), default=0) - len(prefix))
    owners = [None] * len(prefix) + [c for c in shape.contains for _ in range(c.least)]
    limited = [c for c in shape.contains if c.most is not None]
    if any(c.most is not None and c.least > c.most for c in limited):
        return None
    prefix += [all_of(rest, owner.item) for owner in owners if owner]
    prefix = [
        all_of(item, *(negate(c.item) for c in limited if c is not owner))
        for item, owner in zip(prefix, owners, strict=True)
    ]
    rest = all_of(rest, *(negate(c.item) for c in limited))
    least = max(shape.least, len(prefix) if any(owners) else 0)
    if shape.most is not None and least > shape.most:
        return None
    return replace(shape, prefix=tuple(prefix), rest=rest, least=least, contains=())


def _counted(writer: "Writer", shape: Array) -> str:
    """Write a rule for each position, and each count of the items that `contains` has found."""
    rules, wanted = writer.rules, shape.contains
    most = shape.most and min(shape.most, shape.least + MAX_COUNTED_ITEMS)
    top = most or max(1, shape.least, len(shape.prefix), *(c.start for c in wanted))
    start = 0, (0,) * len(wanted)
    names = {start: rules.reserve()}
    pending = [start]
    while pending:
        position, counts = state = pending.pop()
        done = all(count >= c.least for count, c in zip(counts, wanted, strict=True))
        options: list[Symbols] = [()] if done and position >= shape.least else []
        choices = []
        for count, c in zip(counts, wanted, strict=True):
            if position < c.start or (c.most is None and count >= c.least):
                choices.append([(count, ANYTHING)])
            else:
                passed = (count, ANYTHING if c.most is None else negate(c.item))
                choices.append([passed] if count == c.most else [passed, (count + 1, c.item)])
        for choice in itertools.product(*choices) if position != most else ():
            following = min(position + 1, top), tuple(count for count, _ in choice)
            if following not in names:
                names[following] = rules.reserve()
                pending.append(following)
            item = writer.rule(all_of(shape.item(position), *(demand for _, demand in choice)))
            options.append((*[rules.comma] * bool(position), item, names[following]))
        rules.define(names[state], options)
    return names[start]
