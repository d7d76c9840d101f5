"""Finds out what a chat template understands, by rendering small chats with it."""

import functools
from typing import Any

from tokenmill_frontend.chat.conversation import Json
from tokenmill_frontend.chat.templates.messages import (
    REASONING_FIELDS,
    TemplateInput,
    text_part,
    thinking_part,
)
from tokenmill_frontend.chat.templates.template import ChatTemplate, TemplateRefusal

# Each probe has these texts, and none of them is in a template's own prose.
SYSTEM, QUESTION, THOUGHT, ANSWER, RESULT, FOLLOW_UP, _ONE, _TWO = (f"zqp{n}pqz" for n in range(8))

_UNKNOWN_ROLE = "zqrole"
_CALL_ID = "a1b2c3d4e"
_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "The word."}},
            "required": ["word"],
        },
    },
}
_CALL: Json = {
    "id": _CALL_ID,
    "type": "function",
    "function": {"name": "look_up", "arguments": {"word": "mill"}},
}


def says(role: str, content: str | list[Json], **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


THINKS = dict.fromkeys(REASONING_FIELDS, THOUGHT)
ASKS, ANSWERS, FOLLOWS = says("user", QUESTION), says("assistant", ANSWER), says("user", FOLLOW_UP)
CALLS = says("assistant", "", tool_calls=[_CALL], **THINKS)
RETURNS = says("tool", RESULT, tool_call_id=_CALL_ID, name="look_up")


def _prints_parts(with_parts: str, without: str) -> bool:
    """Whether a part was written out whole, as JSON or as Python's dict, with its `type` key."""
    return with_parts.count("type") > without.count("type")


class Probes:
    """Probes chats either with tools or without, since a template may treat them differently.

    Each probe runs when a request first needs it, so none adds to start-up.
    """

    def __init__(self, template: ChatTemplate, with_tools: bool) -> None:
        self._template = template
        self._tools = [_TOOL] if with_tools else None
        self.knows_developer = functools.cache(self._knows_developer)
        self.keeps_in_place = functools.cache(self._keeps_in_place)
        self.takes_parts = functools.cache(self._takes_parts)

    def rendered(self, *messages: Json, add_generation_prompt: bool = False) -> str:
        """Return an empty string if the template refuses the messages."""
        chat = TemplateInput(
            list(messages), self._tools, add_generation_prompt=add_generation_prompt
        )
        try:
            return self._template.render(chat)
        except TemplateRefusal:
            return ""

    @functools.cached_property
    def needs_thinking_parts(self) -> bool:
        """Whether reasoning is shown only as a part of the content, as Mistral's templates do."""
        in_part = says("assistant", [thinking_part(THOUGHT), text_part(ANSWER)])
        as_part, as_field = self.rendered(ASKS, in_part), self.rendered(ASKS, ANSWERS | THINKS)
        return (
            self.takes_parts("assistant")
            and THOUGHT in as_part
            and THOUGHT not in as_field
            and not _prints_parts(as_part, as_field)
        )

    @functools.cached_property
    def tells_null_from_empty(self) -> bool:
        """Whether a call with no `content` key, as transformers gives it, has its own prompt."""
        bare = {key: CALLS[key] for key in ("role", "tool_calls")}
        without = self.rendered(ASKS, bare, RETURNS)
        return without not in ("", self.rendered(ASKS, bare | {"content": ""}, RETURNS))

    @functools.cached_property
    def user_can_follow_result(self) -> bool:
        """Whether that leaves the earlier text unchanged. Many templates drop its reasoning."""
        return self._extends([ASKS, CALLS, RETURNS], RESULT, [FOLLOWS], FOLLOW_UP)

    def _knows_developer(self, first: bool) -> bool:
        """Whether `developer` is treated unlike an unknown role, whose name is often printed."""

        def with_role(role: str) -> str:
            before = [] if first else [ASKS, ANSWERS]
            return self.rendered(*before, says(role, SYSTEM), FOLLOWS).lower()

        known, unknown = with_role("developer"), with_role(_UNKNOWN_ROLE)
        return SYSTEM in known and known != unknown.replace(_UNKNOWN_ROLE, "developer")

    def _keeps_in_place(self, role: str) -> bool:
        """Whether a late message of this role is shown where it stands, and changes no other."""
        before = [ASKS, ANSWERS, FOLLOWS]
        return self._extends(before, ANSWER, [says(role, SYSTEM)], SYSTEM, at=2)

    def _takes_parts(self, role: str) -> bool:
        """Whether the template goes through a list of parts, and neither prints nor refuses it."""

        def with_content(content: str | list[Json]) -> str:
            message = says(role, content)
            if role == "tool":
                return self.rendered(ASKS, CALLS, RETURNS | message)
            return self.rendered(
                *{"user": [message], "assistant": [ASKS, message]}.get(role, [message, ASKS])
            )

        listed, whole = with_content([text_part(_ONE), text_part(_TWO)]), with_content(_ONE)
        return _ONE in listed and _TWO in listed and not _prints_parts(listed, whole)

    def _extends(
        self, chat: list[Json], up_to: str, added: list[Json], shown: str, at: int | None = None
    ) -> bool:
        """Whether `added` shows after the text `up_to`, and leaves all before that unchanged."""
        at = len(chat) if at is None else at
        start, found, _ = self.rendered(*chat).partition(up_to)
        longer = self.rendered(*chat[:at], *added, *chat[at:])
        return bool(found) and longer.startswith(start + found) and shown in longer[len(start) :]
