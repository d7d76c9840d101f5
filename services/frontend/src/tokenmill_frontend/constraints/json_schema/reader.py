"""Reads a schema of any draft into a formula."""

import re
from collections.abc import Iterator
from dataclasses import replace

from tokenmill_frontend.constraints.json_schema import formats, keywords, unevaluated
from tokenmill_frontend.constraints.json_schema.errors import SchemaError
from tokenmill_frontend.constraints.json_schema.formula import (
    ANYTHING,
    NOTHING,
    Condition,
    Disputed,
    Formula,
    Reference,
    all_of,
    any_of,
    negate,
)
from tokenmill_frontend.constraints.json_schema.keywords import Schema, count, get
from tokenmill_frontend.constraints.json_schema.one_of import one_of
from tokenmill_frontend.constraints.json_schema.references import Document
from tokenmill_frontend.constraints.json_schema.scalars import Scalars
from tokenmill_frontend.constraints.json_schema.shapes import (
    Array,
    Contains,
    Leaf,
    Members,
    Object,
    constants,
    if_of_its_type,
)
from tokenmill_frontend.constraints.json_schema.summary import Summaries

_LATEST = 2020
_DRAFT = re.compile(r"json-schema\.org/draft(?:-0|/)(\d+)")


# The drafts that know a keyword. It is enforced under the others too, though not relied on there.
_DRAFTS_BY_KEYWORD = {
    **dict.fromkeys(("const", "contains", "propertyNames"), range(6, _LATEST + 1)),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), range(2019, _LATEST + 1)),
    "if": range(7, _LATEST + 1),
    "dependencies": range(8),
    **dict.fromkeys(("extends", "divisibleBy"), range(4)),
}
_TYPE_SPECIFIC = re.compile(
    "m(in|ax)(imum|Length|Items|Properties)|exclusiveM(in|ax)imum|multipleOf|pattern"
    "|(i|prefixI|uniqueI)tems|(p|patternP|additionalP)roperties|required"
)


class Reader:
    def __init__(self, root: object, scalars: Scalars, closed: bool) -> None:
        """With `closed`, only `additionalProperties` allows keys that are not described."""
        found = _DRAFT.search(str(root.get("$schema"))) if isinstance(root, dict) else None
        self._draft = int(found[1]) if found else _LATEST
        self.document = Document(root, ("id", "$id") if self._draft < 6 else ("$id",))
        self._scalars = scalars
        self.knows_prefix_items = self._draft == _LATEST
        self._closed = closed
        self._summaries = Summaries()
        self._read: dict[int, Formula] = {}
        self._references: dict[int, Formula] = {}

    def read(self, schema: object) -> Formula:
        if isinstance(schema, bool):
            return ANYTHING if schema else NOTHING
        if not isinstance(schema, dict):
            raise SchemaError(f"a schema must be an object or a boolean, not {schema!r}")
        if id(schema) not in self._read:
            self._read[id(schema)] = self._read_keywords(schema)
        return self._read[id(schema)]

    def _read_keywords(self, schema: Schema) -> Formula:
        parts = []
        typed = False
        # In the schema's order, which becomes the order of an object's keys.
        for keyword in schema:
            if _TYPE_SPECIFIC.fullmatch(keyword):
                if not typed and (keyword == "properties" or "properties" not in schema):
                    parts.append(self._typed_keywords(schema))
                    typed = True
            elif schema[keyword] is not None or keyword == "const":
                part = self._keyword(schema, keyword)
                known = (
                    keyword not in _DRAFTS_BY_KEYWORD or self._draft in _DRAFTS_BY_KEYWORD[keyword]
                )
                parts.append(part if known else Disputed(part, ANYTHING))
        whole = all_of(*parts)
        if "$ref" in schema and self._draft < 2019:  # These ignore what stands beside a $ref.
            target = self._keyword(schema, "$ref")
            return whole if whole == target else Disputed(whole, target)
        return whole

    def _keyword(self, schema: Schema, keyword: str) -> Formula:
        value = schema[keyword]
        match keyword:
            case "type":
                return keywords.types(value)
            case "const":
                return constants([value])
            case "enum":
                return constants(get(schema, keyword, list))
            case "format":
                return formats.formula(value, keywords.string_shape(schema), self._scalars)
            case "divisibleBy":
                return if_of_its_type(keywords.number_shape({"multipleOf": value}))
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                return self._reference(self.document.resolve(schema, keyword))
            case "allOf":
                return all_of(*self._each(schema, keyword))
            case "anyOf":
                return any_of(*self._each(schema, keyword))
            case "oneOf":
                branches = self._each(schema, keyword)
                return Reference(lambda: one_of(branches, self._summaries))
            case "extends" if isinstance(value, dict) and self._draft == 3:
                return self.read(value)
            case "not":
                return negate(Condition(self.read(value)))
            case "discriminator" if isinstance(value, dict):
                return _tagged(schema, value.get("propertyName"))
            case "if":
                then, otherwise = (self._optional(schema, name) for name in ("then", "else"))
                return _either(self.read(value), then, otherwise)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return all_of(*self._dependencies(get(schema, keyword, dict), keyword))
            case "propertyNames":
                others = Members(negate(self.read(value)), NOTHING)
                return if_of_its_type(Object(every=(others,)))
            case "contains":
                return self._contains(schema)
            case "unevaluatedProperties" | "unevaluatedItems":
                return Disputed(unevaluated.formula(self, schema, keyword), ANYTHING)
        return ANYTHING

    def _reference(self, target: object) -> Formula:
        if id(target) not in self._references:
            self._references[id(target)] = Reference(lambda: self.read(target))
        return self._references[id(target)]

    def _each(self, schema: Schema, keyword: str) -> list[Formula]:
        return [self.read(part) for part in get(schema, keyword, list)]

    def _optional(self, schema: Schema, keyword: str) -> Formula:
        return ANYTHING if schema.get(keyword) is None else self.read(schema[keyword])

    def _typed_keywords(self, schema: Schema) -> Formula:
        others = keywords.string_shape(schema), keywords.number_shape(schema), self._object(schema)
        array = self._array(schema)
        if (
            self.knows_prefix_items
            or keywords.tuple_keywords(schema)[0] == "items"
            or not array.prefix
        ):
            return if_of_its_type(array, *others)
        # Older drafts do not know `prefixItems`, and apply `items` to every item.
        known = replace(array, prefix=())
        return Disputed(
            if_of_its_type(array.intersect(known), *others), if_of_its_type(known, *others)
        )

    def _array(self, schema: Schema) -> Array:
        prefix, rest = keywords.tuple_keywords(schema)
        return Array(
            tuple(self._each(schema, prefix)),
            self._optional(schema, rest),
            count(schema, "minItems") or 0,
            count(schema, "maxItems"),
            get(schema, "uniqueItems", bool),
        )

    def _object(self, schema: Schema) -> Object:
        described = get(schema, "properties", dict)
        patterns = get(schema, "patternProperties", dict)
        required = _required(schema, described)
        every = [
            Members(keywords.matching(source), self.read(value))
            for source, value in patterns.items()
        ]
        others = self._optional(schema, "additionalProperties")
        if others is not ANYTHING:
            every.append(keywords.other_members(tuple(described), tuple(patterns), others))
        allows_others = others is not NOTHING and schema.get("additionalProperties") is not None
        if self._closed and patterns and not allows_others:
            every.append(keywords.other_members(tuple(described), tuple(patterns), NOTHING))
        elif described and not self._closed and others is not NOTHING:
            allows_others |= not described.keys() >= set(required)
        return Object(
            {key: self.read(value) for key, value in described.items()},
            required,
            tuple(every),
            least=count(schema, "minProperties") or 0,
            most=count(schema, "maxProperties"),
            listed=tuple(described),
            allows_other_keys=allows_others or bool(patterns),
        )

    def _dependencies(self, dependencies: Schema, keyword: str) -> Iterator[Formula]:
        for key, needs in dependencies.items():
            if isinstance(needs, list | str):
                keys = keywords.names([needs] if isinstance(needs, str) else needs, keyword)
                then = if_of_its_type(Object(required=keys))
            else:
                then = self.read(needs)
            yield any_of(
                if_of_its_type(Object().lacking(key)), all_of(Leaf([Object().having(key)]), then)
            )

    def _contains(self, schema: Schema) -> Formula:
        item, least = self.read(schema["contains"]), count(schema, "minContains")
        counted = Contains(item, 1 if least is None else least, count(schema, "maxContains"))
        if self._draft >= 2019 or counted == Contains(item):
            return if_of_its_type(Array(contains=(counted,)))
        narrow = counted._replace(least=max(1, counted.least))
        return Disputed(*(if_of_its_type(Array(contains=(c,))) for c in (narrow, Contains(item))))


def _either(test: Formula, then: Formula, otherwise: Formula) -> Formula:
    if then is ANYTHING and otherwise is ANYTHING:
        return ANYTHING
    return any_of(all_of(negate(test), otherwise), all_of(Condition(test), then))


def _tagged(schema: Schema, tag: object) -> Formula:
    """pydantic cannot read a tagged union without its tag, even where the tag has a default."""
    if not isinstance(tag, str) or not schema.keys() & {"oneOf", "anyOf"}:
        return ANYTHING
    return Disputed(if_of_its_type(Object(required=(tag,))), ANYTHING)


def _required(schema: Schema, described: Schema) -> tuple[str, ...]:
    """Draft 3 has `required: true` in a property's own schema."""
    listed = schema.get("required")
    keys = () if listed is None or isinstance(listed, bool) else keywords.names(listed, "required")
    flagged = (k for k, v in described.items() if isinstance(v, dict) and v.get("required") is True)
    return tuple(dict.fromkeys((*keys, *flagged)))
