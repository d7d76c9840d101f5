"""A long chat without its repetitions, to which a template mostly objects in the same ways."""

from collections.abc import Hashable
from dataclasses import replace

from tokenmill_frontend.chat.conversation import Json
from tokenmill_frontend.chat.templates.messages import TemplateInput, with_results

LONG = 32
"""More messages or tools than this are worth abridging."""


def abridged(chat: TemplateInput) -> TemplateInput:
    """Each kind of turn still follows each kind that it follows in the chat, and no other."""
    kept: list[Json] = []
    seen: set[Hashable] = set()
    previous: Hashable = None
    # The turns since the last new pair, less any stretch that leads back to a kind among them.
    path: list[tuple[Hashable, list[Json]]] = [(None, [])]
    for turn, results in with_results(chat.messages):
        kind = (_shape(turn), frozenset(map(_shape, results)))
        kinds = [earlier for earlier, _ in path]
        if (previous, kind) not in seen:
            seen.add((previous, kind))
            kept += [*(m for _, messages in path for m in messages), turn, *results]
            path = [(kind, [])]
        elif kind in kinds:
            del path[kinds.index(kind) + 1 :]
        else:
            path.append((kind, [turn, *results]))
        previous = kind
    kept += [m for _, messages in path for m in messages]
    return replace(chat, messages=kept, tools=chat.tools and chat.tools[:LONG])


def _shape(message: Json) -> tuple[object, ...]:
    content, several_calls = message["content"], len(message.get("tool_calls", ())) > 1
    return message["role"], frozenset(message), type(content), bool(content), several_calls
