"""Prepares a client's JSON schema for llguidance."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenmill_frontend.limits import check_constraint_size
from tokenmill_protocol.validation import InvalidRequest

MAX_SCHEMA_DEPTH = 100
"""Of objects and arrays in the schema's own JSON."""
MAX_REFERENCE_DEPTH = 1200
"""llguidance recurses through references, and a stack overflow there ends the process."""
MAX_OPTIONAL_KEYS = 450
"""In one object. With more, llguidance compiles the schema but gives up during a reply."""

# llguidance holds numbers as doubles.
_MAX_EXACT = 2**53

# Set over any options in the schema itself, which could make llguidance ignore keywords.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}

# llguidance refuses these keywords even with the values, common in generated schemas, that demand
# nothing.
_VACUOUS = {"uniqueItems": False, "propertyNames": {"type": "string"}}

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_OBJECT_KEYWORDS = {"properties", "required", "patternProperties", "additionalProperties"}
_COMBINABLE = _OBJECT_KEYWORDS | {"minProperties", "items", "prefixItems", "enum", "const"}
_OPENING = {"additionalProperties", "patternProperties", "minProperties", "enum", "const"}


def schema_rule(source: object, field: str, compact: bool = False, closed: bool = False) -> str:
    """Return the body of a Lark rule for the JSON that a schema, or a schema's text, allows."""
    schema = _load(source, field)
    parts = list(_subschemas(schema))
    for part in parts:
        _check_optional_keys(part, field)
        _keep_integers_exact(part, field)
        for keyword, value in _VACUOUS.items():
            if part.get(keyword) == value:
                del part[keyword]
    # Left open, an object lets a model invent keys for ever. Closing one is safe unless it is
    # combined with another schema, which may need more keys or tell branches apart by them.
    if not any(isinstance(node, dict) and _combines(node) for node, _, _ in _nodes(schema)):
        for part in filter(_lists_its_keys, parts):
            part["additionalProperties"] = False
    for part in parts:
        if closed and part.keys() & {"properties", "patternProperties"}:
            part.setdefault("additionalProperties", False)
    options = _OPTIONS | ({"item_separator": ",", "key_separator": ":"} if compact else {})
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def check_schema_size(source: object, field: str) -> None:
    """Many times faster than `json`, which would hold the GIL for a second on a huge schema."""
    with contextlib.suppress(TypeError, UnicodeError, RecursionError):  # `_load` names the fault.
        text = source if isinstance(source, str) else msgspec.json.encode(source).decode()
        check_constraint_size(field, len(text))


def reference_depth(schema: object) -> int:
    """Bound how deep references lead: a chain passes each target once, at the most."""
    deepest: dict[tuple[int, str], int] = {}
    for node, depth, base in _nodes(schema):
        if isinstance(node, dict) and isinstance(node.get("$ref"), str):
            target = base, node["$ref"]
            deepest[target] = max(depth, deepest.get(target, 0))
    return sum(deepest.values())


def _load(source: object, field: str) -> dict[str, Any]:
    """Return a copy of the schema, within the limits."""
    too_deep = f"{field} is nested more than {MAX_SCHEMA_DEPTH} levels deep. Flatten it."
    check_schema_size(source, field)
    try:
        text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
        schema = json.loads(text)
    except RecursionError:
        raise InvalidRequest(field, too_deep) from None
    except (TypeError, ValueError) as error:
        raise InvalidRequest(field, f"{field} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidRequest(field, f"{field} must be a JSON schema, written as an object.")
    if any(depth >= MAX_SCHEMA_DEPTH for _, depth, _ in _nodes(schema)):
        raise InvalidRequest(field, too_deep)
    if (depth := reference_depth(schema)) > MAX_REFERENCE_DEPTH:
        raise InvalidRequest(
            field,
            f"{field} has too many different references: their depths add up to {depth}, and the "
            f"limit is {MAX_REFERENCE_DEPTH}. Inline some.",
        )
    return schema


def _nodes(root: object) -> Iterator[tuple[object, int, int]]:
    """Each object and array, its depth, and the identity of what its references start from."""
    pending = [(root, 0, id(root))]
    while pending:
        node, depth, base = pending.pop()
        children = node if isinstance(node, list) else []
        if isinstance(node, dict):
            children = list(node.values())
            if isinstance(node.get("$id", node.get("id")), str):
                base = id(node)
        yield node, depth, base
        pending += [
            (child, depth + 1, base) for child in children if isinstance(child, dict | list)
        ]


def _check_optional_keys(schema: dict[str, Any], field: str) -> None:
    keys, required = schema.get("properties"), schema.get("required")
    if not isinstance(keys, dict):
        return
    optional = len(keys.keys() - (map(str, required) if isinstance(required, list) else ()))
    if optional > MAX_OPTIONAL_KEYS:
        raise InvalidRequest(
            field,
            f"{field} has an object with {optional} optional properties, and the limit is "
            f"{MAX_OPTIONAL_KEYS}. Require some, or group them in objects.",
        )


def _keep_integers_exact(schema: dict[str, Any], field: str) -> None:
    """Pull far bounds, such as those of an int64, inward. Refuse what would be rounded."""
    for keyword in ("const", "enum", *_BOUNDS):
        value = schema.get(keyword)
        for number in value if isinstance(value, list) else [value]:
            if not isinstance(number, int) or abs(number) <= _MAX_EXACT:
                continue
            if not keyword.lower().endswith("maximum" if number > 0 else "minimum"):
                raise InvalidRequest(
                    field, f"{field} has an integer beyond 2**53 in {keyword!r}, which is inexact."
                )
            schema[keyword] = _MAX_EXACT if number > 0 else -_MAX_EXACT


def _subschemas(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _SUBSCHEMAS:
                yield from _subschemas(value)
            elif keyword in _NAMED_SUBSCHEMAS and isinstance(value, dict):
                yield from _subschemas(list(value.values()))


def _combines(schema: dict[str, Any]) -> bool:
    if schema.keys() & {"allOf", "oneOf", "patternProperties"}:
        return True
    sources = ("$ref" in schema) + ("anyOf" in schema) + bool(schema.keys() & _COMBINABLE)
    return sources > 1


def _lists_its_keys(schema: dict[str, Any]) -> bool:
    keys, required = schema.get("properties"), schema.get("required", [])
    return (
        isinstance(keys, dict)
        and bool(keys)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in keys for key in required)
        and not schema.keys() & _OPENING
    )
