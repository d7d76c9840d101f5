"""Writes lists in which no value comes twice.

A grammar cannot remember text, but one of llguidance's rules can carry 64 bits. So values are
sorted into buckets, and each bucket is used once. Where there are few values, each has its own.
Otherwise there are several sortings, and a list passes if its values fall apart under any one.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tokenmill_frontend.constraints.json_schema import buckets
from tokenmill_frontend.constraints.json_schema.rules import Rules, Symbols
from tokenmill_frontend.constraints.json_schema.scalars import Scalars, how_many, nearest_numbers
from tokenmill_frontend.constraints.json_schema.shapes import Keyword, Number, String

MAX_ITEMS = 63
_MAX_IN_ORDER = 500
"""So many values are listed one by one. Each is an item of the parser's at every comma."""
_MODULI = (63, 62, 61, 60, 59, 58)


class Slot(NamedTuple):
    """One kind of item: the value that tells it from others, and the text around that."""

    before: Symbols
    after: Symbols
    values: Mapping[Hashable, str] | None = None
    """The symbol for each value, if they are listed."""
    terminal: str | None = None
    """For strings and numbers, listed or not."""
    kind: str = ""


_Sorted = list[list[dict[int, str]]]
"""For each stage and each of its slots, the symbol for each bucket."""


def few_values(shape: Keyword | String | Number) -> list[object] | None:
    if isinstance(shape, Keyword):
        return [{"null": None, "true": True, "false": False}[shape.kind]]
    if shape.values is not None:
        return list(shape.values)
    if isinstance(shape, Number) and how_many(shape) <= _MAX_IN_ORDER:
        return list(nearest_numbers(shape, _MAX_IN_ORDER))
    return None


def scalar_slots(
    scalars: Scalars, shape: Keyword | String | Number, before: Symbols, after: Symbols
) -> list[Slot]:
    if (terminal := scalars.terminal(shape)) is None:
        return []
    if isinstance(shape, Keyword):
        return [Slot(before, after, {(shape.kind,): terminal})]
    values: dict[Hashable, str] | None = None
    if (few := few_values(shape)) is not None:
        values = {v: scalars.terminal(type(shape)((v,))) for v in few}  # type: ignore[misc,arg-type]
    return [Slot(before, after, values, terminal, shape.kind)]


def any_one(rules: Rules, slots: Sequence[Slot]) -> str:
    """Name an item of any slot that has a terminal."""
    return rules.choice((*s.before, s.terminal, *s.after) for s in slots if s.terminal)


def are_exact(stages: Sequence[Sequence[Slot]]) -> bool:
    listed = _listed(stages)
    return listed is not None and len(listed) <= MAX_ITEMS


def lists(
    rules: Rules, stages: Sequence[Sequence[Slot]], least: int, most: int | None
) -> list[str]:
    """Name lists of one or more items. Item n is of stage n, or else of the last stage."""
    found = []
    for sorting in _sortings(rules, stages):
        if len({bucket for stage in sorting for slot in stage for bucket in slot}) >= least:
            found.append(_write(rules, stages, sorting, least, most))
    if [len(stage) for stage in stages] == [1] and least == 1:
        # Values that come in their listed order need no memory, so there may be more than 63.
        before, after, values, _, _ = stages[0][0]
        if values and MAX_ITEMS < len(values) <= min(most or _MAX_IN_ORDER, _MAX_IN_ORDER):
            found.append(rules.some_of([(*before, symbol, *after) for symbol in values.values()]))
    return found


def _listed(stages: Sequence[Sequence[Slot]]) -> list[Hashable] | None:
    slots = [slot for stage in stages for slot in stage]
    if any(slot.values is None for slot in slots):
        return None
    return list(dict.fromkeys(value for slot in slots for value in slot.values or ()))


def _sortings(rules: Rules, stages: Sequence[Sequence[Slot]]) -> Iterator[_Sorted]:
    def by_value(slot: Slot, bucket_of: Mapping[Hashable, int]) -> dict[int, str]:
        gathered: dict[int, list[str]] = {}
        for value, symbol in (slot.values or {}).items():
            gathered.setdefault(bucket_of[value], []).append(symbol)
        return {
            bucket: rules.terminals.either(s) if slot.terminal else rules.choice((r,) for r in s)
            for bucket, s in gathered.items()
        }

    def by_text(slot: Slot, way: int) -> dict[int, str]:
        assert slot.terminal
        terminals = rules.terminals
        names = [terminals.both(slot.terminal, b) for b in buckets.of(terminals, slot.kind, way)]
        return {names.index(name): name for name in terminals.with_text(names)}

    if (listed := _listed(stages)) is not None:
        for modulus in _MODULI if len(listed) > MAX_ITEMS else _MODULI[:1]:
            bucket_of = {value: index % modulus for index, value in enumerate(listed)}
            yield [[by_value(slot, bucket_of) for slot in stage] for stage in stages]
        return
    others = _listed([[slot for slot in stage if not slot.terminal] for stage in stages]) or []
    bucket_of = {value: buckets.COUNT + index for index, value in enumerate(others)}
    kinds = {slot.kind for stage in stages for slot in stage if slot.terminal}
    for way in range(max(buckets.WAYS[kind] for kind in kinds)):
        yield [
            [by_text(slot, way) if slot.terminal else by_value(slot, bucket_of) for slot in stage]
            for stage in stages
        ]


def _write(
    rules: Rules, stages: Sequence[Sequence[Slot]], sorting: _Sorted, least: int, most: int | None
) -> str:
    items = [rules.reserve(parametric=True) for _ in stages]
    for index, stage in enumerate(stages):
        following = min(index + 1, len(stages) - 1)
        onward = rules.reserve(parametric=True)
        ways: list[Symbols] = [('""', f"%if bit_count_ge(_, {least})")]
        if free := [bucket for slot in sorting[following] for bucket in slot]:
            room = f"and(bit_count_lt(_, {min(most or MAX_ITEMS, MAX_ITEMS)}), {_any_clear(free)})"
            ways.append((rules.comma, f"{items[following]}::_", f"%if {room}"))
        rules.define(onward, ways)
        options = []
        for slot, symbols in zip(stage, sorting[index], strict=True):
            value, after = rules.reserve(parametric=True), rules.reserve(parametric=True)
            rules.define(after, [(*slot.after, f"{onward}::_")])
            rules.define(
                value,
                [(s, f"{after}::set_bit({b})", f"%if bit_clear({b})") for b, s in symbols.items()],
            )
            if symbols:
                options.append((*slot.before, f"{value}::_", f"%if {_any_clear(list(symbols))}"))
        rules.define(items[index], options)
    return rules.choice([(f"{items[0]}::0x0",)])


def _any_clear(bits: list[int]) -> str:
    bits = sorted(set(bits))
    if bits[-1] - bits[0] + 1 == len(bits):
        return f"not(is_ones([{bits[0]}:{bits[-1] + 1}]))"
    half = len(bits) // 2
    return f"or({_any_clear(bits[:half])}, {_any_clear(bits[half:])})"
