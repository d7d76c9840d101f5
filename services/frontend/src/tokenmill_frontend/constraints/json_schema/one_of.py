"""Reads `oneOf`: each branch, minus the other branches that may overlap it."""

from collections.abc import Hashable, Iterator

from tokenmill_frontend.constraints.json_schema.formula import (
    AllOf,
    Disputed,
    Formula,
    Reference,
    all_of,
    any_of,
    negate,
)
from tokenmill_frontend.constraints.json_schema.shapes import Leaf, Object
from tokenmill_frontend.constraints.json_schema.summary import Summaries

_Discriminants = frozenset[Hashable]
"""A branch's constants or tag values. Branches that share none cannot overlap."""


def one_of(branches: list[Formula], summaries: Summaries) -> Formula:
    """Combine the branches. There may be many, so those with distinct tags are not subtracted."""
    tags = [
        dict(_tags(b, summaries)) if summaries.of(b).keys() == {"object"} else {} for b in branches
    ]
    keys = dict.fromkeys(key for found in tags for key in found)
    tag = max(keys, key=lambda key: len({found.get(key) for found in tags}), default="")
    discriminants = [
        found.get(tag) or _constants(branch, summaries, "value")
        for branch, found in zip(branches, tags, strict=True)
    ]
    cases = []
    for index, (branch, ours) in enumerate(zip(branches, discriminants, strict=True)):
        overlapping = [
            branches[other]
            for other, theirs in enumerate(discriminants)
            if not (ours and theirs and ours.isdisjoint(theirs)) and other != index
        ]
        cases.append(all_of(branch, negate(any_of(*overlapping))))
    return any_of(*cases)


def _tags(branch: Formula, summaries: Summaries) -> Iterator[tuple[str, _Discriminants]]:
    if isinstance(branch, AllOf):
        for part in branch.parts:
            yield from _tags(part, summaries)
    elif isinstance(branch, Reference | Disputed):
        yield from _tags(branch.target if isinstance(branch, Reference) else branch.wide, summaries)
    elif isinstance(branch, Leaf):
        objects = [shape for shape in branch.shapes if isinstance(shape, Object)]
        for key in objects[0].required if len(objects) == 1 else ():
            value = objects[0].properties.get(key)
            # A reference may lead back to this union, which is not read yet.
            if (
                value
                and _is_written_out(value)
                and (discriminants := _constants(value, summaries, "tag"))
            ):
                yield key, discriminants


def _is_written_out(formula: Formula) -> bool:
    if isinstance(formula, AllOf):
        return all(map(_is_written_out, formula.parts))
    return isinstance(formula, Leaf)


def _constants(formula: Formula, summaries: Summaries, place: str) -> _Discriminants | None:
    summary = summaries.of(formula)
    if None in summary.values():
        return None
    return frozenset((place, value) for values in summary.values() for value in values or ())
