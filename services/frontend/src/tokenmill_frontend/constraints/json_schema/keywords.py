"""Reads the keywords whose values are plain data, and refuses malformed ones."""

import math
from fractions import Fraction
from typing import Any, TypeVar

from tokenmill_frontend.constraints.json_schema.errors import SchemaError
from tokenmill_frontend.constraints.json_schema.formula import (
    ANYTHING,
    Formula,
    any_of,
    negate,
)
from tokenmill_frontend.constraints.json_schema.shapes import (
    TYPES,
    Bound,
    Leaf,
    Members,
    Number,
    Pattern,
    String,
    exact,
)

Schema = dict[str, Any]
T = TypeVar("T")

_TYPES = TYPES | {"integer": [Number(step=Fraction(1))]}
_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string", bool: "a boolean"}


def get(schema: Schema, keyword: str, kind: type[T]) -> T:
    """Return a keyword's value, or an empty one. Generators write null for what is unset."""
    value = schema.get(keyword)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise SchemaError(f"{keyword} must be {_NAMES[kind]}, not {value!r}")
    return value


def count(schema: Schema, keyword: str) -> int | None:
    value = _number(schema, keyword)
    if value is None or (value == math.inf and keyword.startswith("max")):
        return None
    if value < 0 or value % 1 != 0:
        raise SchemaError(f"{keyword} must be a whole number that is not negative, not {value!r}")
    return int(value)


def names(value: object, keyword: str) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise SchemaError(f"{keyword} must be a list of strings, not {value!r}")
    return tuple(dict.fromkeys(value))


def types(value: object) -> Formula:
    listed = names([value] if isinstance(value, str) else value, "type")
    if "any" in listed:  # Draft 3.
        return ANYTHING
    for name in listed:
        if name not in _TYPES:
            raise SchemaError(f"Invalid type: {name}. The types are {', '.join(_TYPES)}")
    return Leaf([shape for name in listed for shape in _TYPES[name]])


def string_shape(schema: Schema) -> String:
    pattern = get(schema, "pattern", str)
    return String(
        least=count(schema, "minLength") or 0,
        most=count(schema, "maxLength"),
        patterns=(Pattern(pattern),) if pattern else (),
    )


def number_shape(schema: Schema) -> Number:
    shape = Number(low=_low(schema, "Minimum", 1))
    if mirrored := _low(schema, "Maximum", -1):
        shape = shape.intersect(Number(high=mirrored.mirrored()))
    if (step := _number(schema, "multipleOf")) is not None:
        if not 0 < step < math.inf:
            raise SchemaError(f"multipleOf must be above 0, not {step!r}")
        shape = shape.intersect(Number(step=exact(step)))
    return shape


def tuple_keywords(schema: Schema) -> tuple[str, str]:
    """Return the keywords for an array's first items and for the rest. 2020-12 renamed them."""
    if isinstance(schema.get("items"), list):
        return "items", "additionalItems"
    return "prefixItems", "items"


def matching(source: str) -> Formula:
    return Leaf([String(patterns=(Pattern(source),))])


def other_members(keys: tuple[str, ...], patterns: tuple[str, ...], value: Formula) -> Members:
    return Members(negate(any_of(*map(matching, patterns))), value, frozenset(keys))


def _low(schema: Schema, name: str, sign: int) -> Bound | None:
    """Return the lower bound on a number times `sign`."""
    flag = schema.get(f"exclusive{name}")  # A boolean up to draft 4, and then a bound of its own.
    limits = [(_number(schema, name.lower()), flag is True)]
    if not isinstance(flag, bool):
        limits.append((_number(schema, f"exclusive{name}"), True))
    bounds = []
    for limit, exclusive in limits:
        if limit is None or sign * limit == -math.inf:
            continue
        if sign * limit == math.inf:
            raise SchemaError(f"no number is within a {name.lower()} of {limit}")
        value = exact(sign * limit)
        if abs(limit) > 2**53:  # Validators compare an integer with the double, or the decimal.
            value = max(value, Fraction(sign * limit))
        bounds.append(Bound(value, exclusive))
    return max(bounds, default=None)


def _number(schema: Schema, keyword: str) -> float | None:
    value = schema.get(keyword)
    if value is None or (type(value) in (int, float) and value == value):
        return value
    raise SchemaError(f"{keyword} must be a number, not {value!r}")
