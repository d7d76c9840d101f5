"""Reads `unevaluatedProperties` and `unevaluatedItems`, with a case for each branch."""

import itertools
from dataclasses import replace
from typing import NamedTuple, Protocol

from tokenmill_frontend.constraints.json_schema import keywords
from tokenmill_frontend.constraints.json_schema.formula import (
    ANYTHING,
    NOTHING,
    Condition,
    Formula,
    all_of,
    any_of,
    negate,
)
from tokenmill_frontend.constraints.json_schema.keywords import Schema, get
from tokenmill_frontend.constraints.json_schema.references import Document
from tokenmill_frontend.constraints.json_schema.shapes import Array, Leaf, Object, if_of_its_type
from tokenmill_frontend.constraints.json_schema.solver import MAX_CASES

_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


class _Reader(Protocol):
    """The `reader.Reader` that calls this module, and that reads the subschemas for it."""

    document: Document
    knows_prefix_items: bool

    def read(self, schema: object) -> Formula: ...


class _Evaluated(NamedTuple):
    """The keys and items that a schema has looked at, in the case that `given` holds."""

    given: Formula = ANYTHING
    keys: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    items: int = 0
    all_keys: bool = False
    all_items: bool = False

    def join(self, other: "_Evaluated") -> "_Evaluated":
        return _Evaluated(
            all_of(self.given, other.given),
            self.keys + other.keys,
            self.patterns + other.patterns,
            max(self.items, other.items),
            self.all_keys or other.all_keys,
            self.all_items or other.all_items,
        )


def formula(reader: _Reader, schema: Schema, keyword: str) -> Formula:
    value = reader.read(schema[keyword])
    rest = {name: part for name, part in schema.items() if name != keyword}
    cases = []
    for case in _evaluated(reader, schema, rest, ()):
        shape: Array | Object = Array()
        if keyword == "unevaluatedItems" and not case.all_items:
            shape = Array((ANYTHING,) * case.items, value)
        elif keyword == "unevaluatedProperties" and not case.all_keys:
            others = keywords.other_members(case.keys, case.patterns, value)
            shape = Object(dict.fromkeys(case.keys, ANYTHING), every=(others,))
            shape = replace(shape, allows_other_keys=value is not NOTHING)
        cases.append(all_of(case.given, if_of_its_type(shape)))
    return any_of(*cases)


def _evaluated(
    reader: _Reader, source: object, schema: object, path: tuple[int, ...]
) -> list[_Evaluated]:
    """List the cases for `schema`, which is `source` but for the keyword in question."""
    if not isinstance(schema, dict) or not isinstance(source, dict) or id(source) in path:
        return [_Evaluated()]

    def cases(part: object, given: Formula = ANYTHING) -> list[_Evaluated]:
        found = _evaluated(reader, part, part, (*path, id(source)))
        return [_Evaluated(given).join(case) for case in found]

    prefix, rest = keywords.tuple_keywords(schema)
    own = _Evaluated(
        keys=tuple(get(schema, "properties", dict)),
        patterns=tuple(get(schema, "patternProperties", dict)),
        items=len(get(schema, prefix, list)) * (prefix == "items" or reader.knows_prefix_items),
        all_keys=bool(schema.keys() & {"additionalProperties", "unevaluatedProperties"}),
        all_items=bool(schema.keys() & {rest, "unevaluatedItems"}),
    )
    choices = [cases(part) for part in get(schema, "allOf", list)]
    choices += [cases(reader.document.resolve(source, k)) for k in _REFERENCES if k in schema]
    for keyword in ("anyOf", "oneOf"):
        if parts := get(schema, keyword, list):
            choices.append([case for part in parts for case in cases(part, reader.read(part))])
    if "if" in schema:
        test = reader.read(schema["if"])
        pairs = itertools.product(cases(schema["if"], Condition(test)), cases(schema.get("then")))
        choices.append([a.join(b) for a, b in pairs] + cases(schema.get("else"), negate(test)))
    for key, part in get(schema, "dependentSchemas", dict).items():
        choices.append([_Evaluated(), *cases(part, Leaf([Object().having(key)]))])
    found = [own]
    for choice in choices:
        found = [a.join(b) for a in found for b in choice][: max(MAX_CASES, len(choice))]
    return found
