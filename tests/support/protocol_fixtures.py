"""The files of encoded messages that each version of the protocol has written."""

import json
from pathlib import Path
from typing import Any

import msgspec

from tests.support import ROOT

FOLDER = ROOT / "packages/protocol/tests/fixtures"
DIRECTIONS = ("ToEngine", "ToFrontend", "ToWorker", "FromWorker")


def fixture_file(version: int) -> Path:
    return FOLDER / f"v{version}.jsonl"


def read_fixtures(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def named(value: Any) -> Any:
    """As JSON, with the field names that the wire leaves out."""
    match value:
        case msgspec.Struct():
            return {name: named(getattr(value, name)) for name in value.__struct_fields__}
        case dict():
            return [[key, named(item)] for key, item in value.items()]
        case list() | tuple():
            return [named(item) for item in value]
        case bytes():
            return value.hex()
    return value
