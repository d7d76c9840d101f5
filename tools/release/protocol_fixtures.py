"""Record encoded samples of today's messages, which later releases must still read.

It only appends, so running it cannot hide a break.
"""

import argparse
import json
import sys
import typing
import zlib
from collections.abc import Iterator
from typing import Any

from msgspec import inspect

from tests.support import ROOT
from tests.support.protocol_fixtures import DIRECTIONS, fixture_file, named, read_fixtures
from tokenmill_protocol import messages
from tokenmill_protocol.messages import MAX_VERSION
from tokenmill_protocol.sockets import encode


def unrecorded() -> list[dict[str, Any]]:
    recorded = read_fixtures(fixture_file(MAX_VERSION))
    return [fixture for fixture in _todays_fixtures() if fixture not in recorded]


def _todays_fixtures() -> Iterator[dict[str, Any]]:
    for direction in DIRECTIONS:
        for kind in typing.get_args(getattr(messages, direction)):
            for sample in _samples(inspect.type_info(kind), kind.__name__):
                yield {
                    "direction": direction,
                    "type": kind.__name__,
                    "fields": named(sample),
                    "encoded": encode(sample).hex(),
                }


def _samples(kind: inspect.Type, name: str) -> list[Any]:
    """Values that between them take every alternative of every part of the type."""
    number = zlib.crc32(name.encode()) % 1000
    match kind:
        case inspect.StructType():
            columns = [_samples(field.type, field.name) for field in kind.fields]
            return [kind.cls(*row) for row in _rows(columns)]
        case inspect.TupleType():
            return _rows([_samples(item, name) for item in kind.item_types])
        case inspect.UnionType():
            return [sample for option in kind.types for sample in _samples(option, name)]
        case inspect.ListType() | inspect.VarTupleType():
            return [_samples(kind.item_type, name)]
        case inspect.DictType():
            key = _samples(kind.key_type, f"{name} key")[0]
            return [{key: value} for value in _samples(kind.value_type, name)]
        case inspect.LiteralType():
            return list(kind.values)
        case inspect.BoolType():
            return [True, False]
        case inspect.IntType():
            return [number]
        case inspect.FloatType():
            return [number + 0.5]
        case inspect.StrType():
            return [name]
        case inspect.BytesType():
            return [name.encode()]
        case inspect.NoneType():
            return [None]
    raise TypeError(f"{name} is a {type(kind).__name__}. Teach {__file__} to make one.")


def _rows(columns: list[list[Any]]) -> list[tuple[Any, ...]]:
    count = max(map(len, columns), default=1)
    return [tuple(column[row % len(column)] for column in columns) for row in range(count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="write nothing; fail if any is missing"
    )
    options = parser.parse_args()
    fixtures, file = unrecorded(), fixture_file(MAX_VERSION)
    if options.check:
        if missing := ", ".join(sorted({fixture["type"] for fixture in fixtures})):
            sys.exit(
                f"{file.name} lacks samples of {missing}. "
                "Run `python -m tools.release.protocol_fixtures`, and commit what it adds."
            )
        return
    with file.open("a") as lines:
        lines.writelines(json.dumps(fixture) + "\n" for fixture in fixtures)
    print(f"Added {len(fixtures)} samples to {file.relative_to(ROOT)}.")


if __name__ == "__main__":
    main()
