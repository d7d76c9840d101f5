"""Expands a formula into a union of shapes, like a disjunctive normal form."""

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from tokenmill_frontend.constraints.json_schema.formula import (
    ANYTHING,
    NOTHING,
    AllOf,
    AnyOf,
    Condition,
    Disputed,
    Formula,
    Not,
    Reference,
    all_of,
    negate,
)
from tokenmill_frontend.constraints.json_schema.scalars import Scalars
from tokenmill_frontend.constraints.json_schema.shapes import (
    EVERY_SHAPE,
    Array,
    JsonLiteral,
    Leaf,
    Members,
    Number,
    Object,
    Shape,
    String,
)
from tokenmill_frontend.constraints.json_schema.summary import Summaries

MAX_CASES = 64
"""Independent conditions double the shapes of a value. Past this many, further ones are dropped."""
_MAX_TRIED = 1000
"""After this many ways for objects to differ have been tried, only the first is kept."""
_MAX_LOOK_AHEAD = 8

T = TypeVar("T")


class Solver:
    """Every shape that it returns lies inside the formula. Together they may not cover it."""

    def __init__(self, scalars: Scalars) -> None:
        self._scalars = scalars
        self._summaries = Summaries()
        self._solved: dict[Formula, list[Shape]] = {}
        self._solving: set[Formula] = set()
        self._tried = 0

    def shapes(self, formula: Formula) -> list[Shape]:
        if formula not in self._solved:
            self._summaries.of(formula)  # This refuses circular references.
            self._solving.add(formula)
            self._solved[formula] = self._restrict(EVERY_SHAPE, formula)
            self._solving.discard(formula)
        return self._solved[formula]

    def is_empty(self, formula: Formula) -> bool:
        """Check to a limited depth. Rules that turn out to match nothing are removed later."""
        if formula in self._solving or len(self._solving) > _MAX_LOOK_AHEAD:
            return formula is NOTHING
        return not self.shapes(formula)

    def member(self, shape: Object, key: str) -> Formula:
        """Return what the value of a key must be."""
        value = shape.properties.get(key, ANYTHING)
        for keys, demanded, exempt in shape.every:
            if key not in exempt and not self._has_key(negate(keys), key):
                value = all_of(value, demanded)
        return value

    def _has_key(self, keys: Formula, key: str) -> bool:
        return bool(self._restrict([String((key,))], keys))

    def _restrict(self, shapes: list[Shape], formula: Formula) -> list[Shape]:
        parts = dict.fromkeys(_conjuncts(formula))
        # Plain constraints go first: they prune the cases that the others open.
        for part in parts:
            if isinstance(part, Leaf):
                shapes = [
                    shape.intersect(other)  # type: ignore[arg-type]
                    for shape in shapes
                    for other in part.shapes
                    if other.kind == shape.kind
                ]
        shapes = self._possible(shapes)
        for part in parts:
            if not isinstance(part, Leaf | Not):
                shapes = _each(shapes, part, self._split)
        for part in parts:
            if isinstance(part, Not):
                shapes = _each(shapes, part.part, self._subtract)
        return shapes

    def _split(self, shape: Shape, formula: Formula) -> list[Shape]:
        if isinstance(formula, AnyOf):
            parts = (part for part in formula.parts if not self._summaries.misses(shape, part))
            cases = [self._restrict([shape], part) for part in parts]
            if isinstance(shape, Object) and not shape.is_open:
                # Another branch may offer more keys than one that the whole shape satisfies.
                offering = [c for found in cases for c in found if _offers_more(c, shape)]
                whole = _union(shape, iter(cases))
                return whole + [case for case in offering if case not in whole]
            return _union(shape, iter(cases))
        assert isinstance(formula, Condition)
        return [
            replace(case, listed=shape.listed, allows_other_keys=shape.allows_other_keys)
            if isinstance(case, Object) and isinstance(shape, Object)
            else case
            for case in self._restrict([shape], formula.part)
        ]

    def _subtract(self, shape: Shape, formula: Formula) -> list[Shape]:
        if self._summaries.misses(shape, formula):
            return [shape]
        if isinstance(formula, Leaf):
            shapes = [shape]
            for other in formula.shapes:
                if other.kind == shape.kind:
                    shapes = _each(shapes, other, self._subtract_shape)
            return shapes
        if isinstance(formula, AnyOf):
            shapes = [shape]
            for part in formula.parts:
                shapes = _each(shapes, part, self._subtract)
            return shapes
        if isinstance(formula, AllOf):
            return _union(shape, (self._subtract(shape, part) for part in formula.parts))
        if isinstance(formula, Not):
            return self._restrict([shape], formula.part)
        if isinstance(formula, Disputed):
            return self._subtract(shape, formula.wide)
        if isinstance(formula, Condition):
            return self._subtract(shape, formula.part)
        assert isinstance(formula, Reference)
        return self._subtract(shape, formula.target)

    def _subtract_shape(self, shape: Shape, other: Shape) -> list[Shape]:
        if isinstance(shape, Object) and isinstance(other, Object):
            return self._subtract_object(shape, other)
        if isinstance(other, JsonLiteral | Object):
            return []
        cases = (shape.intersect(case) for case in other.complement())  # type: ignore[arg-type]
        return _union(shape, (self._possible([case]) for case in cases))

    def _subtract_object(self, shape: Object, other: Object) -> list[Shape]:
        needed = dict.fromkeys(shape.required + other.required)
        for key in needed:
            ours, theirs = (side.properties.get(key, ANYTHING) for side in (shape, other))
            if self._summaries.are_disjoint(ours, theirs):
                return [shape]
        offered = dict.fromkeys(shape.listed + shape.required)
        for key in other.required:
            if key not in offered and (not shape.is_open or self.member(shape, key) is NOTHING):
                return [shape.lacking(key)]
        for key in shape.required:
            if (demanded := self._demanded(other, key)) is NOTHING:
                return [shape]
            if demanded is not ANYTHING and self._loses_nothing(self.member(shape, key), demanded):
                return [shape.having(key, negate(demanded))]

        return self._first_possible(
            self._differences(shape, other, offered)
        ) or self._first_possible(self._unoffered_differences(shape, other, offered))

    def _differences(
        self, shape: Object, other: Object, offered: Iterable[str]
    ) -> Iterator[Object]:
        for key in other.required:
            if key not in shape.required:
                yield shape.lacking(key)
        for key in offered:
            if (demanded := self._demanded(other, key)) is not ANYTHING:
                yield shape.having(key, negate(demanded))
        if other.least:
            yield shape.intersect(Object(most=other.least - 1))
        if other.most is not None:
            yield shape.intersect(Object(least=other.most + 1))

    def _unoffered_differences(
        self, shape: Object, other: Object, offered: Container[str]
    ) -> Iterator[Object]:
        """The last resort: an object that differs by a key which its own schema does not offer."""
        for key in other.properties:
            if key not in offered:
                yield shape.having(key, negate(self._demanded(other, key)))
        named = dict.fromkeys(other.properties, ANYTHING)
        for keys, value, _ in other.every:
            yield shape.intersect(Object(named, some=(Members(keys, negate(value)),)))

    def _first_possible(self, cases: Iterator[Object]) -> list[Shape]:
        found: list[Shape] = []
        for case in cases:
            self._tried += 1
            found += self._possible([case])
            if len(found) >= (MAX_CASES if self._tried < _MAX_TRIED else 1):
                break
        return found

    def _loses_nothing(self, formula: Formula, removed: Formula) -> bool:
        rest = all_of(formula, negate(removed))
        if self._solving & {formula, rest} or len(self._solving) > _MAX_LOOK_AHEAD:
            return False
        return self.shapes(rest) == self.shapes(formula)

    def _demanded(self, shape: Object, key: str) -> Formula:
        """Like `member`, but with only the constraints that certainly apply to the key."""
        value = shape.properties.get(key, ANYTHING)
        for keys, demanded, exempt in shape.every:
            if key not in exempt and self._has_key(keys, key):
                value = all_of(value, demanded)
        return value

    def _possible(self, shapes: list[Shape]) -> list[Shape]:
        """Drop the shapes that have no value, and the listed values that a shape rules out."""
        kept: list[Shape] = []
        for shape in shapes:
            if isinstance(shape, String | Number):
                kept += self._scalars.simplify(shape)
            elif isinstance(shape, JsonLiteral) or self._has_a_value(shape):
                kept.append(shape)
        return kept

    def _has_a_value(self, shape: Array | Object) -> bool:
        if isinstance(shape, Array):
            least = shape.least
            needed = [shape.item(index) for index in range(min(least, len(shape.prefix) + 1))]
            if not shape.prefix:
                needed += [all_of(shape.rest, c.item) for c in shape.contains if c.least]
        else:
            least = max(shape.least, len(shape.required))
            needed = [self.member(shape, key) for key in shape.required]
            needed += [members.value for members in shape.some]
            if shape.some and any(m.keys is ANYTHING and m.value is NOTHING for m in shape.every):
                return False
        return (shape.most is None or least <= shape.most) and not any(map(self.is_empty, needed))


def _conjuncts(formula: Formula) -> Iterator[Formula]:
    if isinstance(formula, AllOf):
        for part in formula.parts:
            yield from _conjuncts(part)
    elif isinstance(formula, Disputed):
        yield from _conjuncts(formula.narrow)
    elif isinstance(formula, Reference):
        yield from _conjuncts(formula.target)
    else:
        yield formula


def _each(shapes: list[Shape], operand: T, apply: Callable[[Shape, T], list[Shape]]) -> list[Shape]:
    """Replace each shape with its cases. Each keeps one, and they share the rest of the limit."""
    if len(shapes) == 1:
        return apply(shapes[0], operand)
    cases = [apply(shape, operand) for shape in shapes]
    longest = max(map(len, cases), default=0)
    room = max(MAX_CASES, len(shapes) + longest)
    kept: list[Shape] = []
    for rank in range(longest):
        for found in cases:
            if rank < len(found) and (rank == 0 or len(kept) < room) and found[rank] not in kept:
                kept.append(found[rank])
    return kept


def _union(shape: Shape, cases: Iterator[list[Shape]]) -> list[Shape]:
    """Gather parts of a shape, unless one of them is the whole."""
    gathered: list[Shape] = []
    for found in cases:
        if len(found) == 1 and _writes_the_same(found[0], shape):
            return found
        gathered += found
    return gathered


def _writes_the_same(part: Shape, whole: Shape) -> bool:
    if isinstance(part, Object) and isinstance(whole, Object) and not whole.is_open:
        kept = {
            k: v for k, v in part.properties.items() if k in whole.properties or v is not NOTHING
        }
        return replace(part, properties=kept) == whole
    return part == whole


def _offers_more(case: Shape, shape: Object) -> bool:
    return isinstance(case, Object) and (case.is_open or case.listed != shape.listed)
