"""Summarises a formula as a cheap superset, which tells the branches of most unions apart."""

from tokenmill_frontend.constraints.json_schema.errors import SchemaError
from tokenmill_frontend.constraints.json_schema.formula import (
    AllOf,
    AnyOf,
    Condition,
    Disputed,
    Formula,
    Not,
    Reference,
)
from tokenmill_frontend.constraints.json_schema.shapes import (
    EVERY_SHAPE,
    Leaf,
    Number,
    Shape,
    String,
)

Summary = dict[str, frozenset[object] | None]
"""The JSON types that a formula may allow, each with its values if they are enumerated."""

_EVERYTHING: Summary = dict.fromkeys(shape.kind for shape in EVERY_SHAPE)


class Summaries:
    def __init__(self) -> None:
        self._known: dict[Formula, Summary] = {}
        self._following: set[Formula] = set()

    def of(self, formula: Formula) -> Summary:
        if (known := self._known.get(formula)) is not None:
            return known
        if formula in self._following:
            raise SchemaError("a $ref leads back to itself with no object or array in between")
        self._following.add(formula)
        self._known[formula] = self._find(formula)
        self._following.remove(formula)
        return self._known[formula]

    def are_disjoint(self, first: Formula, second: Formula) -> bool:
        return not _common(self.of(first), self.of(second))

    def misses(self, shape: Shape, formula: Formula) -> bool:
        """Whether the shape certainly has no value in the formula."""
        summary = self.of(formula)
        if shape.kind not in summary:
            return True
        values = summary[shape.kind]
        if values is None or not isinstance(shape, String | Number) or shape.values is None:
            return False
        return values.isdisjoint(shape.values)

    def _find(self, formula: Formula) -> Summary:
        match formula:
            case Leaf():
                return _together([{shape.kind: _values(shape)} for shape in formula.shapes])
            case AnyOf():
                return _together([self.of(part) for part in formula.parts])
            case AllOf():
                summary = _EVERYTHING
                for part in formula.parts:
                    summary = _common(summary, self.of(part))
                return summary
            case Reference():
                return self.of(formula.target)
            case Disputed():
                self.of(formula.narrow)
                return self.of(formula.wide)
            case Condition():
                return self.of(formula.part)
        assert isinstance(formula, Not)
        for part in formula.part.parts if isinstance(formula.part, AnyOf) else [formula.part]:
            self.of(part)
        return _EVERYTHING


def _values(shape: Shape) -> frozenset[object] | None:
    if isinstance(shape, String | Number) and shape.values is not None:
        return frozenset(shape.values)
    return None


def _together(summaries: list[Summary]) -> Summary:
    found: dict[str, list[frozenset[object] | None]] = {}
    for summary in summaries:
        for kind, values in summary.items():
            found.setdefault(kind, []).append(values)
    return {
        kind: None if None in sets else frozenset().union(*filter(None, sets))
        for kind, sets in found.items()
    }


def _common(first: Summary, second: Summary) -> Summary:
    common: Summary = {}
    for kind, ours in first.items():
        if kind in second:
            theirs = second[kind]
            values = theirs if ours is None else ours if theirs is None else ours & theirs
            if values is None or values:
                common[kind] = values
    return common
