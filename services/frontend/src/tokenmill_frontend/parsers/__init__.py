"""Splits a model's reply into reasoning, content and tool calls. Start at `plan_reply`."""

import functools
import hashlib
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenmill_config.settings import FrontendConfig
from tokenmill_frontend.grammar import Constraint, GrammarCompiler
from tokenmill_frontend.parsers import (
    forced,
    hermes,
    llama3_json,
    mistral,
    pythonic,
    qwen3_coder,
    reasoning,
)
from tokenmill_frontend.parsers.events import (
    Content,
    Event,
    Reasoning,
    ToolCallArguments,
    ToolCallStart,
)
from tokenmill_frontend.parsers.reply_parser import (
    FormatParser,
    PlainParser,
    ReplyParser,
    ToolFormat,
)
from tokenmill_frontend.parsers.tools import NamedTool, ToolChoice, Tools, read_tools
from tokenmill_protocol.validation import InvalidRequest

__all__ = [
    "Content",
    "Event",
    "NamedTool",
    "Reasoning",
    "ReplyParser",
    "ReplyPlan",
    "ToolCallArguments",
    "ToolCallStart",
    "ToolChoice",
    "plan_reply",
]

_FORMATS = {
    "hermes": ToolFormat(hermes.parse, hermes.MARKERS),
    "llama3_json": ToolFormat(llama3_json.parse, llama3_json.MARKERS),
    "mistral": ToolFormat(mistral.parse, mistral.MARKERS),
    "pythonic": ToolFormat(pythonic.parse),
    "qwen3_coder": ToolFormat(qwen3_coder.parse, qwen3_coder.MARKERS),
    "qwen3_xml": ToolFormat(qwen3_coder.parse, qwen3_coder.MARKERS),
}


@dataclass(frozen=True)
class ReplyPlan:
    """How to constrain and read the replies to one request."""

    grammar: str | None
    """For `Sampling.grammar`."""
    markers: frozenset[str]
    """Special tokens that the parser must see, even under `skip_special_tokens`."""
    new_parser: Callable[[], ReplyParser]
    """Makes the parser of one choice."""
    call_id: Callable[[bytes], str]
    """Hashes what sets a call apart into an id, of a form that the chat template takes back."""


def plan_reply(
    config: FrontendConfig,
    compiler: GrammarCompiler,
    *,
    prompt: str,
    tools: Sequence[Mapping[str, Any]] = (),
    tool_choice: ToolChoice | None = None,
    parallel_tool_calls: bool = True,
    constraint: Constraint | None = None,
    described_tools: bool = False,
    continued: str | None = None,
) -> ReplyPlan:
    """Check a chat request's tools and constraint, or raise `InvalidRequest`.

    `prompt` is the rendered chat template, and `tools` have OpenAI's shape. `described_tools` says
    that the prompt asks for calls in Hermes's format, because the template has none of its own.
    `continued` is the end of the prompt from the start of an assistant's turn that is left open.

    With a constraint or a forced call, this blocks while the grammar compiles.
    """
    offered = read_tools(tools)
    thinking = None
    if config.reasoning_parser is not None:
        thinking = reasoning.thinking_after(prompt, continued or "", config.reasoning_parser)

    grammar: str | None = None
    calls: ToolFormat | None = None
    if tool_choice == "required" or isinstance(tool_choice, NamedTool):
        allowed = _forced_tools(offered, tool_choice, constraint)
        several = parallel_tool_calls and tool_choice == "required"
        grammar = forced.grammar(compiler, allowed, several, thinking)
        calls = ToolFormat(forced.parse)
    elif offered and tool_choice != "none":
        calls = _FORMATS["hermes"] if described_tools else _auto_format(config)
    if constraint is not None:
        # The grammar leaves no room for a call, so whatever resembles one is part of the answer.
        grammar, calls = compiler.compile(constraint, thinking), None

    new_parser: Callable[[], ReplyParser] = PlainParser
    if thinking or calls:
        new_parser = functools.partial(FormatParser, thinking, calls, offered, parallel_tool_calls)
    return ReplyPlan(
        grammar=grammar,
        markers=frozenset(
            (calls.markers if calls else ()) + (reasoning.MARKERS if thinking else ())
        ),
        new_parser=new_parser,
        call_id=_mistral_call_id if config.tool_call_parser == "mistral" else _call_id,
    )


def _forced_tools(offered: Tools, choice: ToolChoice, constraint: Constraint | None) -> Tools:
    if not offered:
        raise InvalidRequest("tool_choice", "tool_choice demands a call, but there are no tools.")
    if constraint is not None:
        raise InvalidRequest(
            constraint.field,
            f"{constraint.field} cannot be combined with a tool_choice that demands a call.",
        )
    if not isinstance(choice, NamedTool):
        return offered
    if choice.name not in offered:
        raise InvalidRequest(
            "tool_choice", f"tool_choice names {choice.name!r}, which is not among the tools."
        )
    return {choice.name: offered[choice.name]}


def _auto_format(config: FrontendConfig) -> ToolFormat:
    if not config.enable_auto_tool_choice or config.tool_call_parser is None:
        raise InvalidRequest(
            "tool_choice",
            'tool_choice "auto", the default with tools, needs a server started with '
            '--enable-auto-tool-choice and --tool-call-parser. "required" and a named tool do not.',
        )
    return _FORMATS[config.tool_call_parser]


def _call_id(identity: bytes) -> str:
    return f"chatcmpl-tool-{hashlib.shake_128(identity).hexdigest(16)}"


def _mistral_call_id(identity: bytes) -> str:
    # Mistral's templates refuse an id of any other length.
    letters = string.ascii_letters + string.digits
    return "".join(letters[byte % len(letters)] for byte in hashlib.shake_128(identity).digest(9))
