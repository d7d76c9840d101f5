"""Unwraps a JSON schema that a client sent inside another object.

JSON Schema ignores keywords that it does not know. So OpenAI's `{"name": ..., "schema": ...}`, or
an example of the answer, is a valid schema that allows anything.
"""

import contextlib
import json
from typing import Any

from tokenmill_frontend.limits import MAX_CONSTRAINT_CHARS
from tokenmill_protocol.validation import InvalidRequest

_KEYWORDS = """
    type enum const $ref $dynamicRef $recursiveRef allOf anyOf oneOf not if properties required
    additionalProperties patternProperties propertyNames unevaluatedProperties minProperties
    maxProperties dependencies dependentRequired dependentSchemas items prefixItems additionalItems
    unevaluatedItems contains minItems maxItems uniqueItems pattern format minLength maxLength
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
"""
_CONSTRAINING = frozenset(_KEYWORDS.split())
_ANNOTATIONS = {
    "$schema",
    "$id",
    "$comment",
    "$defs",
    "definitions",
    "title",
    "description",
    "default",
}
# As in a response format, in the Responses API's `text`, and in OpenAI's and Anthropic's tools.
_WRAPPER_KEYS = ("schema", "json_schema", "format", "function", "parameters", "input_schema")
_WRAPPER_TYPES = (None, "json_schema", "json_object", "function", "object")
_MAX_WRAPPERS = 4


def bare_schema(source: str | dict[str, Any], field: str) -> str | dict[str, Any]:
    """Take the wrappers off a schema or its text. Refuse what would constrain nothing."""
    for _ in range(_MAX_WRAPPERS + 1):
        if not isinstance(found := _loaded(source), dict):
            return source  # The compiler says what is wrong with it.
        if found == {"type": "json_object"}:
            return {"type": "object"}
        inside = [key for key in _WRAPPER_KEYS if _is_object(found.get(key))]
        keywords = sorted(_CONSTRAINING.intersection(found).difference(inside))
        if inside and keywords in ([], ["type"]) and _only_labels_beside(inside[0], found):
            source = found[inside[0]]
        elif keywords and {"schema", "json_schema"}.intersection(inside):
            raise InvalidRequest(
                field,
                f"{field} has {', '.join(keywords)} beside {inside[0]}. Put the whole schema in "
                "one place.",
            )
        elif keywords or found.keys() <= _ANNOTATIONS:
            return source
        else:
            break
    raise InvalidRequest(
        field,
        f"{field} holds no JSON schema, so nothing would be enforced. A schema has keywords such "
        'as "type" and "properties". For any JSON object, ask for json_object.',
    )


def _loaded(source: object) -> object:
    if isinstance(source, str) and len(source) <= MAX_CONSTRAINT_CHARS:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(source)
    return source


def _is_object(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))


def _only_labels_beside(key: str, wrapper: dict[str, Any]) -> bool:
    """Whether the other values are only labels. If not, `key` may be a property's name."""
    others = (value for name, value in wrapper.items() if name != key)
    return wrapper.get("type") in _WRAPPER_TYPES and not any(map(_is_object, others))
