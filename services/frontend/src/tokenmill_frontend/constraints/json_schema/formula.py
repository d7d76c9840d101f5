"""Sets of JSON values, as boolean formulas over shapes.

Equal formulas compare equal, so the formulas that a recursive schema leads to are finite in number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property


class Formula:
    """A set of JSON values. The leaves of a formula are `shapes.Leaf`."""


class Reference(Formula):
    """A formula that is read when it is first needed, since it may contain itself."""

    def __init__(self, read: Callable[[], Formula]) -> None:
        self._read = read

    @cached_property
    def target(self) -> Formula:
        return self._read()


@dataclass(frozen=True)
class Not(Formula):
    part: Formula


@dataclass(frozen=True)
class Disputed(Formula):
    """A set on which validators disagree. All accept `narrow`, and none accepts beyond `wide`."""

    narrow: Formula
    wide: Formula


@dataclass(frozen=True)
class Condition(Formula):
    """The same set as `part`, but the keys that it names are not added to those to generate."""

    part: Formula


class _Group(Formula):
    def __init__(self, parts: tuple[Formula, ...]) -> None:
        self.parts = parts
        self._members = frozenset(parts)

    def __hash__(self) -> int:
        return hash(self._members)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._members == other._members


class AllOf(_Group):
    pass


class AnyOf(_Group):
    pass


ANYTHING: Formula = AllOf(())
NOTHING: Formula = AnyOf(())


def all_of(*parts: Formula) -> Formula:
    return _group(AllOf, parts, neutral=ANYTHING, absorbing=NOTHING)


def any_of(*parts: Formula) -> Formula:
    return _group(AnyOf, parts, neutral=NOTHING, absorbing=ANYTHING)


def negate(part: Formula) -> Formula:
    if part is ANYTHING:
        return NOTHING
    if part is NOTHING:
        return ANYTHING
    return part.part if isinstance(part, Not) else Not(part)


def _group(
    kind: type[_Group], parts: tuple[Formula, ...], neutral: Formula, absorbing: Formula
) -> Formula:
    flat: list[Formula] = []
    for part in parts:
        if part is absorbing:
            return absorbing
        flat += part.parts if isinstance(part, kind) else (part,)
    distinct = tuple(dict.fromkeys(flat))
    if len(distinct) < 2:
        return distinct[0] if distinct else neutral
    return kind(distinct)
