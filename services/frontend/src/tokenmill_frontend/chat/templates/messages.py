"""Chat messages and tools as clients send them, and as chat templates expect them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import msgspec

from tokenmill_protocol.validation import InvalidRequest

Json: TypeAlias = dict[str, Any]

INSTRUCTION_ROLES = ("system", "developer")
RESULT_ROLES = ("tool", "function", "ipython")
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
"""Templates differ in the one that they read, so each holds the same text."""

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text")


class NullContent(str):
    """Content that was null: empty text, which some templates tell from an empty string."""


class TextPart(msgspec.Struct):
    text: str


class ContentPart(msgspec.Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: str | list[TextPart] | None = None


class CalledFunction(msgspec.Struct):
    name: str
    arguments: Any = None


class PastToolCall(msgspec.Struct):
    function: CalledFunction
    id: str | None = None


class Message(msgspec.Struct):
    role: str
    content: str | list[str | ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    tool_calls: list[PastToolCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    tools: Any = None
    audio: Any = None


@dataclass(frozen=True)
class Chat:
    """What a template is given.

    A message's `content` is a string, or a list of parts of the types `text` and `thinking`.
    """

    messages: list[Json]
    tools: list[Json] | None = None
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool = True
    continued: str | None = None
    """The field of the last message that the answer goes on from: `content` or `reasoning`."""


def for_template(message: Message) -> Json:
    """Absent fields are left out, since templates test for keys rather than for values."""
    if message.tools or message.audio:
        way_out = "Give them in the request's tools" if message.tools else "Send its transcript"
        key = "tools" if message.tools else "audio"
        raise InvalidRequest("messages", f"A message cannot have {key}. {way_out}.")
    content: str | list[Json] = message.refusal or (
        NullContent() if message.content is None else ""
    )
    thoughts = [message.reasoning, message.reasoning_content, message.thinking]
    if isinstance(message.content, str):
        content = message.content or content
    elif message.content:
        content = list(map(_part, message.content))
        if in_parts := [part["thinking"] for part in content if "thinking" in part]:
            thoughts.append("\n".join(in_parts) if message.role == "assistant" else None)
    given = [thought for thought in thoughts if thought is not None]
    calls = message.tool_calls or []
    if message.function_call and not calls:
        calls = [PastToolCall(message.function_call)]
    fields = {
        "role": message.role,
        "content": content,
        "name": message.name,
        **dict.fromkeys(REASONING_FIELDS, next(filter(None, given), "") if given else None),
        "tool_calls": list(map(_call, calls)) or None,
        "tool_call_id": message.tool_call_id,
    }
    return {key: value for key, value in fields.items() if value is not None}


def tool_for_template(tool: Json) -> Json:
    """As the client wrote it, with a type and an empty schema if it left those out."""
    if not isinstance(function := tool.get("function"), dict):
        return tool
    if function.get("parameters") is None:
        tool = tool | {"function": function | {"parameters": {"type": "object", "properties": {}}}}
    return tool if "type" in tool else {"type": "function"} | tool


def open_field(message: Message) -> str:
    """Where the message stopped: in its reasoning if no content has begun, not even empty."""
    if isinstance(message.content, list) and message.content:
        in_thought = "thinking" in _part(message.content[-1])
    else:
        in_thought = message.content is None and "reasoning" in for_template(message)
    return "reasoning" if in_thought and message.role == "assistant" else "content"


def text_of(message: Json) -> str:
    """The content as one string. An assistant's thinking parts are its reasoning instead."""
    content: str | list[Json] = message["content"]
    if isinstance(content, str):
        return content
    shown = ("text",) if message["role"] == "assistant" else ("text", "thinking")
    return "\n".join(part[part["type"]] for part in content if part["type"] in shown)


def with_results(messages: list[Json]) -> Iterator[tuple[Json, list[Json]]]:
    """Each message, with the tools' results that follow it."""
    turn, results = messages[0], list[Json]()
    for message in messages[1:]:
        if message["role"] in RESULT_ROLES:
            results.append(message)
        else:
            yield turn, results
            turn, results = message, []
    yield turn, results


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def thinking_part(text: str) -> Json:
    return {"type": "thinking", "thinking": text}


def _part(part: str | ContentPart) -> Json:
    if isinstance(part, str):
        return text_part(part)
    if part.type not in _TEXT_PARTS + _THINKING_PARTS:
        raise InvalidRequest(
            "messages",
            f"A message has a part of type {part.type[:40]!r}, but this model takes only text. "
            "Image, audio, video and file parts are not supported.",
        )
    text = part.refusal if part.type == "refusal" else part.text
    if part.type in _THINKING_PARTS and (thinking := part.thinking) is not None:
        text = thinking if isinstance(thinking, str) else "".join(piece.text for piece in thinking)
    if text is None:
        raise InvalidRequest("messages", f"A message has a {part.type} part with no text.")
    return thinking_part(text) if part.type in _THINKING_PARTS else text_part(text)


def _call(call: PastToolCall) -> Json:
    # OpenAI's arguments are JSON text, while templates iterate over them or apply `tojson`.
    arguments = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments, strict=False)  # Models write raw line breaks.
            msgspec.json.encode(arguments)  # Raises for half of a surrogate pair.
        except (ValueError, RecursionError):
            # A call that was cut off stays in the history, so a refusal would end the conversation.
            arguments = None
    function = {
        "name": call.function.name,
        "arguments": arguments if isinstance(arguments, dict) else {},
    }
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}
