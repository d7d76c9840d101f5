"""The tools that a request offers."""

from typing import Annotated, Any, Literal

import msgspec

from tokenmill_protocol.validation import InvalidRequest


class Function(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


_FUNCTION = {
    "type": "object",
    "required": ["name"],
    "properties": {
        "name": {"type": "string", "minLength": 1},
        "description": {"type": ["string", "null"]},
        "parameters": {"type": ["object", "null"]},
    },
}
_TOOL = {
    "required": ["function"],
    "properties": {"type": {"const": "function"}, "function": _FUNCTION},
}
ToolAsSent = Annotated[dict[str, Any], msgspec.Meta(extra_json_schema=_TOOL)]
"""A template gets every key, in the client's order, as it does in transformers."""


def check_tools(tools: list[ToolAsSent]) -> None:
    try:
        msgspec.convert(tools, list[Tool])
    except msgspec.ValidationError as error:
        raise InvalidRequest("tools", f"{error}.".replace("`$[", "`tools[")) from error
