"""Sets of values of one JSON type, each described by constraints that all hold together."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import ClassVar, NamedTuple, Self, TypeVar

from tokenmill_frontend.constraints.json_schema.formula import (
    ANYTHING,
    NOTHING,
    Formula,
    all_of,
    negate,
)

T = TypeVar("T")


@dataclass(frozen=True)
class JsonLiteral:
    """`null`, `true` or `false`."""

    kind: str

    def intersect(self, other: Self) -> Self:
        return self


class Pattern(NamedTuple):
    source: str
    matches: bool = True


@dataclass(frozen=True)
class String:
    kind: ClassVar[str] = "string"
    values: tuple[str, ...] | None = None
    excluded: tuple[str, ...] = ()
    least: int = 0
    most: int | None = None
    patterns: tuple[Pattern, ...] = ()

    def intersect(self, other: "String") -> "String":
        return String(
            _common(self.values, other.values),
            _joined(self.excluded, other.excluded),
            max(self.least, other.least),
            lowest(self.most, other.most),
            _joined(self.patterns, other.patterns),
        )

    def complement(self) -> Iterator["String"]:
        if self.values is not None:
            yield String(excluded=self.values)
        if self.least:
            yield String(most=self.least - 1)
        if self.most is not None:
            yield String(least=self.most + 1)
        for source, matches in self.patterns:
            yield String(patterns=(Pattern(source, not matches),))


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool = False

    def mirrored(self) -> "Bound":
        return Bound(-self.value, self.exclusive)


@dataclass(frozen=True)
class Number:
    kind: ClassVar[str] = "number"
    values: tuple[float, ...] | None = None
    excluded: tuple[float, ...] = ()
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    """The number is a multiple of this. It is 1 for an integer."""
    not_steps: tuple[Fraction, ...] = ()

    def intersect(self, other: "Number") -> "Number":
        step = self.step or other.step
        if self.step and other.step:
            step = Fraction(
                math.lcm(self.step.numerator, other.step.numerator),
                math.gcd(self.step.denominator, other.step.denominator),
            )
        return Number(
            _common(self.values, other.values),
            _joined(self.excluded, other.excluded),
            max(filter(None, (self.low, other.low)), default=None),
            max(filter(None, (self.high, other.high)), key=Bound.mirrored, default=None),
            step,
            _joined(self.not_steps, other.not_steps),
        )

    def complement(self) -> Iterator["Number"]:
        if self.values is not None:
            yield Number(excluded=self.values)
        if self.low:
            yield Number(high=Bound(self.low.value, not self.low.exclusive))
        if self.high:
            yield Number(low=Bound(self.high.value, not self.high.exclusive))
        if self.step:
            yield Number(not_steps=(self.step,))

    def admits(self, value: Fraction) -> bool:
        return (
            (self.low is None or (value, False) >= self.low)
            and (self.high is None or (-value, False) >= self.high.mirrored())
            and (self.step is None or value % self.step == 0)
            and all(value % step for step in self.not_steps)
            and all(value != exact(excluded) for excluded in self.excluded)
        )


class Contains(NamedTuple):
    """Between `least` and `most` of an array's items, from `start` on, must match `item`."""

    item: Formula
    least: int = 1
    most: int | None = None
    start: int = 0


@dataclass(frozen=True)
class Array:
    kind: ClassVar[str] = "array"
    prefix: tuple[Formula, ...] = ()
    rest: Formula = ANYTHING
    least: int = 0
    most: int | None = None
    unique: bool = False
    contains: tuple[Contains, ...] = ()

    def item(self, index: int) -> Formula:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def intersect(self, other: "Array") -> "Array":
        length = max(len(self.prefix), len(other.prefix))
        return Array(
            tuple(all_of(self.item(index), other.item(index)) for index in range(length)),
            all_of(self.rest, other.rest),
            max(self.least, other.least),
            lowest(self.most, other.most),
            self.unique or other.unique,
            _joined(self.contains, other.contains),
        )

    def complement(self) -> Iterator["Array"]:
        """Yield the shapes of all other arrays, except those whose only fault is a repeat."""
        if self.least:
            yield Array(most=self.least - 1)
        if self.most is not None:
            yield Array(least=self.most + 1)
        for index, item in enumerate(self.prefix):
            yield Array((ANYTHING,) * index + (negate(item),), least=index + 1)
        if self.rest is not ANYTHING:
            yield Array(contains=(Contains(negate(self.rest), start=len(self.prefix)),))
        for item, least, most, _ in self.contains:
            if least == 1:
                yield Array(rest=negate(item))
            elif least:
                yield Array(contains=(Contains(item, 0, least - 1),))
            if most is not None:
                yield Array(contains=(Contains(item, most + 1),))


class Members(NamedTuple):
    """The members of an object whose key is in `keys` but not in `exempt`, and their values."""

    keys: Formula
    value: Formula
    exempt: frozenset[str] = frozenset()
    """These keys are always among the object's `properties`."""


@dataclass(frozen=True)
class Object:
    kind: ClassVar[str] = "object"
    properties: dict[str, Formula] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    every: tuple[Members, ...] = ()
    """Each holds for all the members that it names."""
    some: tuple[Members, ...] = ()
    """Each holds for at least one member that is not among `properties`."""
    least: int = 0
    most: int | None = None
    listed: tuple[str, ...] = ()
    """The keys that the grammar lets the model write, in the schema's order."""
    allows_other_keys: bool = False
    """Whether the schema says explicitly that there may be other keys."""

    @property
    def is_open(self) -> bool:
        """Whether unlisted keys may be written. Given the chance, a model invents keys for ever."""
        return self.allows_other_keys or bool(self.some) or len(self.listed) < max(1, self.least)

    def intersect(self, other: "Object") -> "Object":
        properties = dict(self.properties)
        for key, value in other.properties.items():
            properties[key] = all_of(properties[key], value) if key in properties else value
        return Object(
            properties,
            _joined(self.required, other.required),
            _joined(self.every, other.every),
            _joined(self.some, other.some),
            max(self.least, other.least),
            lowest(self.most, other.most),
            _joined(self.listed, other.listed),
            self.allows_other_keys or other.allows_other_keys,
        )

    def having(self, key: str, value: Formula = ANYTHING) -> "Object":
        return self.intersect(Object({key: value}, required=(key,)))

    def lacking(self, key: str) -> "Object":
        return replace(self, properties=self.properties | {key: NOTHING})


Shape = JsonLiteral | String | Number | Array | Object


@dataclass(eq=False)
class Leaf(Formula):
    """The values that have one of these shapes."""

    shapes: list[Shape]


TYPES: dict[str, list[Shape]] = {
    "object": [Object()],
    "array": [Array()],
    "string": [String()],
    "number": [Number()],
    "boolean": [JsonLiteral("true"), JsonLiteral("false")],
    "null": [JsonLiteral("null")],
}
EVERY_SHAPE = [shape for shapes in TYPES.values() for shape in shapes]


def if_of_its_type(*shapes: Shape) -> Formula:
    """Constrain the values of these shapes' types, and let all others pass."""
    by_kind = {shape.kind: shape for shape in shapes}
    return Leaf([by_kind.get(shape.kind, shape) for shape in EVERY_SHAPE])


def constants(values: Iterable[object]) -> Formula:
    strings: list[str] = []
    numbers: list[float] = []
    shapes: list[Shape] = []
    for value in values:
        if value is None or isinstance(value, bool):
            shapes.append(JsonLiteral({None: "null", True: "true", False: "false"}[value]))
        elif isinstance(value, str):
            strings.append(value)
        elif isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            numbers.append(value)
        elif isinstance(value, list):
            items = tuple(constants([item]) for item in value)
            shapes.append(Array(items, least=len(items), most=len(items)))
        elif isinstance(value, dict):
            members = {key: constants([member]) for key, member in value.items()}
            no_others = Members(ANYTHING, NOTHING, frozenset(value))
            shapes.append(Object(members, tuple(value), (no_others,), listed=tuple(value)))
    if strings:
        shapes.append(String(tuple(dict.fromkeys(strings))))
    if numbers:
        shapes.append(Number(tuple(dict.fromkeys(numbers))))
    return Leaf(shapes)


def exact(number: float) -> Fraction:
    """Return the decimal that a schema spelled, not the double that is nearest to it."""
    return Fraction(number if isinstance(number, int) else repr(number))


def lowest(first: int | None, second: int | None) -> int | None:
    """Return the tighter of two upper limits, where None is no limit."""
    return first if second is None else second if first is None else min(first, second)


def _joined(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


def _common(first: tuple[T, ...] | None, second: tuple[T, ...] | None) -> tuple[T, ...] | None:
    if first is None or second is None:
        return second if first is None else first
    return tuple(filter(set(second).__contains__, first))
