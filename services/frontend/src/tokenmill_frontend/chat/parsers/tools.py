"""The tools that a reply may call."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

from tokenmill_frontend.chat.conversation import Tool
from tokenmill_protocol.validation import InvalidRequest

Tools: TypeAlias = Mapping[str, Mapping[str, Any]]
"""The schema of each tool's arguments, by name, in the request's order."""


def tools_by_name(offered: Sequence[Tool]) -> Tools:
    tools: dict[str, Mapping[str, Any]] = {}
    for index, tool in enumerate(offered):
        if not is_name(tool.name):
            raise InvalidRequest("tools", f"tools[{index}] needs a name of printable characters.")
        if tool.name in tools:
            raise InvalidRequest("tools", f"Two tools are named {tool.name!r}.")
        tools[tool.name] = tool.parameters or {}
    return tools


def is_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and name != "" and name.isprintable()
