"""The tools that a request offers, and its choice among them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeGuard

from tokenmill_protocol.validation import InvalidRequest

Tools: TypeAlias = Mapping[str, Mapping[str, Any]]
"""The schema of each tool's arguments, by name, in the request's order."""


@dataclass(frozen=True)
class NamedTool:
    name: str


ToolChoice: TypeAlias = Literal["auto", "none", "required"] | NamedTool


def read_tools(offered: Sequence[Mapping[str, Any]]) -> Tools:
    """Check tools of OpenAI's shape: {"type": "function", "function": {"name", "parameters"}}."""
    tools: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(offered):
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, Mapping):
            raise InvalidRequest("tools", f"tools[{index}] is not a function.")
        name, parameters = function.get("name"), function.get("parameters")
        if not is_name(name):
            raise InvalidRequest("tools", f"tools[{index}] needs a name of printable characters.")
        if name in tools:
            raise InvalidRequest("tools", f"Two tools are named {name!r}.")
        if not isinstance(parameters, Mapping | None):
            raise InvalidRequest("tools", f"The parameters of {name!r} must be a JSON schema.")
        tools[name] = parameters or {}
    return tools


def is_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and name != "" and name.isprintable()
