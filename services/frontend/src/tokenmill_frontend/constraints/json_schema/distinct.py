"""Writes lists in which no value comes twice.

A grammar cannot remember text, but one of llguidance's rules can carry 64 bits. So values are
sorted into buckets, and each bucket is used once. Where there are few values, each has its own.
Otherwise there are several bucketings, and a list passes if any one of them separates its values.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tokenmill_frontend.constraints.json_schema import buckets
from tokenmill_frontend.constraints.json_schema.rules import Rules, Symbols
from tokenmill_frontend.constraints.json_schema.scalars import Scalars, how_many, nearest_numbers
from tokenmill_frontend.constraints.json_schema.shapes import JsonLiteral, Number, String

MAX_ITEMS = 63
_MAX_IN_ORDER = 500
"""The most values that are listed one by one. Each costs the parser an item at every comma."""
_MODULI = (63, 62, 61, 60, 59, 58)


class ItemForm(NamedTuple):
    """One form of list item: the value that must be unique, and the text around that value."""

    before: Symbols
    after: Symbols
    values: Mapping[Hashable, str] | None = None
    """The symbol for each value, if they are listed."""
    terminal: str | None = None
    """The terminal for all its values, if they are strings or numbers."""
    kind: str = ""


_Bucketing = list[list[dict[int, str]]]
"""For each stage and each of its forms, the symbol for each bucket."""


def few_values(shape: JsonLiteral | String | Number) -> list[object] | None:
    if isinstance(shape, JsonLiteral):
        return [{"null": None, "true": True, "false": False}[shape.kind]]
    if shape.values is not None:
        return list(shape.values)
    if isinstance(shape, Number) and how_many(shape) <= _MAX_IN_ORDER:
        return list(nearest_numbers(shape, _MAX_IN_ORDER))
    return None


def scalar_forms(
    scalars: Scalars, shape: JsonLiteral | String | Number, before: Symbols, after: Symbols
) -> list[ItemForm]:
    if (terminal := scalars.terminal(shape)) is None:
        return []
    if isinstance(shape, JsonLiteral):
        return [ItemForm(before, after, {(shape.kind,): terminal})]
    values: dict[Hashable, str] | None = None
    if (few := few_values(shape)) is not None:
        values = {v: scalars.terminal(type(shape)((v,))) for v in few}  # type: ignore[misc,arg-type]
    return [ItemForm(before, after, values, terminal, shape.kind)]


def any_one(rules: Rules, forms: Sequence[ItemForm]) -> str:
    """Return a rule for one item of any form that has a terminal."""
    return rules.choice((*s.before, s.terminal, *s.after) for s in forms if s.terminal)


def are_exact(stages: Sequence[Sequence[ItemForm]]) -> bool:
    listed = _listed(stages)
    return listed is not None and len(listed) <= MAX_ITEMS


def lists(
    rules: Rules, stages: Sequence[Sequence[ItemForm]], least: int, most: int | None
) -> list[str]:
    """Return rules for lists of items. Item n takes a form from `stages[n]`, or from the last."""
    found = []
    for bucketing in _bucketings(rules, stages):
        if len({bucket for stage in bucketing for form in stage for bucket in form}) >= least:
            found.append(_write(rules, stages, bucketing, least, most))
    if [len(stage) for stage in stages] == [1] and least == 1:
        # Values that come in their listed order need no memory, so there may be more than 63.
        before, after, values, _, _ = stages[0][0]
        if values and MAX_ITEMS < len(values) <= min(most or _MAX_IN_ORDER, _MAX_IN_ORDER):
            found.append(rules.some_of([(*before, symbol, *after) for symbol in values.values()]))
    return found


def _listed(stages: Sequence[Sequence[ItemForm]]) -> list[Hashable] | None:
    forms = [form for stage in stages for form in stage]
    if any(form.values is None for form in forms):
        return None
    return list(dict.fromkeys(value for form in forms for value in form.values or ()))


def _bucketings(rules: Rules, stages: Sequence[Sequence[ItemForm]]) -> Iterator[_Bucketing]:
    def by_value(form: ItemForm, bucket_of: Mapping[Hashable, int]) -> dict[int, str]:
        gathered: dict[int, list[str]] = {}
        for value, symbol in (form.values or {}).items():
            gathered.setdefault(bucket_of[value], []).append(symbol)
        return {
            bucket: rules.terminals.either(s) if form.terminal else rules.choice((r,) for r in s)
            for bucket, s in gathered.items()
        }

    def by_text(form: ItemForm, way: int) -> dict[int, str]:
        assert form.terminal
        terminals = rules.terminals
        names = [terminals.both(form.terminal, b) for b in buckets.of(terminals, form.kind, way)]
        return {names.index(name): name for name in terminals.with_text(names)}

    if (listed := _listed(stages)) is not None:
        for modulus in _MODULI if len(listed) > MAX_ITEMS else _MODULI[:1]:
            bucket_of = {value: index % modulus for index, value in enumerate(listed)}
            yield [[by_value(form, bucket_of) for form in stage] for stage in stages]
        return
    others = _listed([[form for form in stage if not form.terminal] for stage in stages]) or []
    bucket_of = {value: buckets.COUNT + index for index, value in enumerate(others)}
    kinds = {form.kind for stage in stages for form in stage if form.terminal}
    for way in range(max(buckets.WAYS[kind] for kind in kinds)):
        yield [
            [by_text(form, way) if form.terminal else by_value(form, bucket_of) for form in stage]
            for stage in stages
        ]


def _write(
    rules: Rules,
    stages: Sequence[Sequence[ItemForm]],
    bucketing: _Bucketing,
    least: int,
    most: int | None,
) -> str:
    items = [rules.reserve(parametric=True) for _ in stages]
    for index, stage in enumerate(stages):
        following = min(index + 1, len(stages) - 1)
        onward = rules.reserve(parametric=True)
        ways: list[Symbols] = [('""', f"%if bit_count_ge(_, {least})")]
        if free := [bucket for form in bucketing[following] for bucket in form]:
            room = f"and(bit_count_lt(_, {min(most or MAX_ITEMS, MAX_ITEMS)}), {_any_clear(free)})"
            ways.append((rules.comma, f"{items[following]}::_", f"%if {room}"))
        rules.define(onward, ways)
        options = []
        for form, symbols in zip(stage, bucketing[index], strict=True):
            value, after = rules.reserve(parametric=True), rules.reserve(parametric=True)
            rules.define(after, [(*form.after, f"{onward}::_")])
            rules.define(
                value,
                [(s, f"{after}::set_bit({b})", f"%if bit_clear({b})") for b, s in symbols.items()],
            )
            if symbols:
                options.append((*form.before, f"{value}::_", f"%if {_any_clear(list(symbols))}"))
        rules.define(items[index], options)
    return rules.choice([(f"{items[0]}::0x0",)])


def _any_clear(bits: list[int]) -> str:
    bits = sorted(set(bits))
    if bits[-1] - bits[0] + 1 == len(bits):
        return f"not(is_ones([{bits[0]}:{bits[-1] + 1}]))"
    half = len(bits) // 2
    return f"or({_any_clear(bits[:half])}, {_any_clear(bits[half:])})"
