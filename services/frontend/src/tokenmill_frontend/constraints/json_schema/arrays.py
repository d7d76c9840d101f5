"""Writes the rules of an array whose items may repeat."""

import itertools

from tokenmill_frontend.constraints.json_schema.formula import ANYTHING, all_of, negate
from tokenmill_frontend.constraints.json_schema.rules import Symbols
from tokenmill_frontend.constraints.json_schema.shapes import Array, lowest
from tokenmill_frontend.constraints.json_schema.writer import Writer

MAX_COUNTED_ITEMS = 100
"""Beside `contains`, a `maxItems` counts as at most this much more than `minItems`."""


def write(writer: Writer, shape: Array) -> list[Symbols]:
    rules = writer.rules
    opener, closer = rules.text("["), rules.text("]")
    written = empty(writer, shape)
    if shape.most == 0:
        return written
    if shape.contains:
        return [(opener, _counted(writer, shape), closer)]
    return [*written, (opener, writer.rule(shape.item(0)), *after_first(writer, shape), closer)]


def empty(writer: Writer, shape: Array) -> list[Symbols]:
    """Return `[]` as an alternative, if the shape allows it."""
    brackets = writer.rules.text("["), writer.rules.text("]")
    return [] if shape.least or any(wanted.least for wanted in shape.contains) else [brackets]


def after_first(writer: Writer, shape: Array) -> Symbols:
    """Return the symbols for the items after the first."""
    rules = writer.rules
    length = max(1, lowest(len(shape.prefix), shape.most) or 0)
    least, most = max(0, shape.least - length), shape.most and shape.most - length
    symbols = rules.more(writer.rule(shape.rest), least, most)
    for index in reversed(range(1, length)):
        symbols = (rules.comma, writer.rule(shape.prefix[index]), *symbols)
        if index >= shape.least:
            symbols = (rules.optional(*symbols),)
    return symbols


def _counted(writer: Writer, shape: Array) -> str:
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
