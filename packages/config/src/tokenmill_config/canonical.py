"""A digest of a value that is the same in every process."""

import dataclasses
import enum
import hashlib
import json
from collections.abc import Mapping, Set
from pathlib import PurePath
from typing import get_args


class NotInDigest:
    """Marks a field, inside `Annotated`, as one that `digest` leaves out."""


def digest(value: object) -> str:
    """Return the SHA-256 of a value, in hex. The order of its keys and sets does not matter.

    Raises `TypeError` for a type with no canonical form, since its `repr` may hold an address.
    """
    return hashlib.sha256(json.dumps(_canonical(value)).encode()).hexdigest()


def _canonical(value: object) -> object:
    """Everything but a JSON scalar is a tagged list, so that different values cannot collide."""
    match value:
        case enum.Enum():
            return ["enum", _canonical(type(value)), _canonical(value.value)]
        case None | bool() | int() | float() | str():
            return value
        case bytes() | bytearray():
            return ["bytes", value.hex()]
        case PurePath():
            return ["path", value.as_posix()]
        case type():
            return ["type", value.__module__, value.__qualname__]
        case Mapping():
            return ["mapping", sorted(map(_canonical, value.items()), key=json.dumps)]
        case Set():
            return ["set", sorted(map(_canonical, value), key=json.dumps)]
        case list() | tuple():
            return ["sequence", [_canonical(item) for item in value]]
        case _ if dataclasses.is_dataclass(value):
            counted = {
                field.name: getattr(value, field.name)
                for field in dataclasses.fields(value)
                if NotInDigest not in get_args(field.type)
            }
            return ["config", type(value).__qualname__, _canonical(counted)]
    raise TypeError(f"{type(value).__qualname__} has no canonical form, so it cannot be digested.")
