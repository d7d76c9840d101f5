"""Reads `oneOf`: each branch, less the others that it may overlap."""

from collections.abc import Hashable, Iterator

from tokenmill_frontend.constraints.json_schema.formula import (
    AllOf,
    Between,
    Formula,
    Leaf,
    Reference,
    all_of,
    any_of,
    negate,
)
from tokenmill_frontend.constraints.json_schema.outline import Outlines
from tokenmill_frontend.constraints.json_schema.shapes import Object

_Marks = frozenset[Hashable]
"""Every value of a branch has one of its marks, and no value has two."""


def one_of(branches: list[Formula], outlines: Outlines) -> Formula:
    """Branches with different constants or tags are told apart at once, since there may be many."""
    tags = [
        dict(_tags(b, outlines)) if outlines.of(b).keys() == {"object"} else {} for b in branches
    ]
    keys = dict.fromkeys(key for found in tags for key in found)
    tag = max(keys, key=lambda key: len({found.get(key) for found in tags}), default="")
    marks = [
        found.get(tag) or _constants(branch, outlines, "value")
        for branch, found in zip(branches, tags, strict=True)
    ]
    cases = []
    for index, (branch, ours) in enumerate(zip(branches, marks, strict=True)):
        rivals = [
            branches[other]
            for other, theirs in enumerate(marks)
            if not (ours and theirs and ours.isdisjoint(theirs)) and other != index
        ]
        cases.append(all_of(branch, negate(any_of(*rivals))))
    return any_of(*cases)


def _tags(branch: Formula, outlines: Outlines) -> Iterator[tuple[str, _Marks]]:
    if isinstance(branch, AllOf):
        for part in branch.parts:
            yield from _tags(part, outlines)
    elif isinstance(branch, Reference | Between):
        yield from _tags(branch.target if isinstance(branch, Reference) else branch.wide, outlines)
    elif isinstance(branch, Leaf):
        objects = [shape for shape in branch.shapes if isinstance(shape, Object)]
        for key in objects[0].required if len(objects) == 1 else ():
            value = objects[0].properties.get(key)
            # A reference may lead back to this union, which is not read yet.
            if value and _is_written_out(value) and (marks := _constants(value, outlines, "tag")):
                yield key, marks


def _is_written_out(formula: Formula) -> bool:
    if isinstance(formula, AllOf):
        return all(map(_is_written_out, formula.parts))
    return isinstance(formula, Leaf)


def _constants(formula: Formula, outlines: Outlines, place: str) -> _Marks | None:
    outline = outlines.of(formula)
    if None in outline.values():
        return None
    return frozenset((place, value) for values in outline.values() for value in values or ())
