"""Which of a tokenizer's tokens give a chat its structure, and so are the template's to write."""

from collections.abc import Collection
from typing import NamedTuple

from tokenizers import AddedToken

from tokenmill_frontend.text.breaks import Spellings
from tokenmill_frontend.text.probes import (
    ANSWER,
    ANSWERS,
    ASKS,
    CALLS,
    FOLLOW_UP,
    FOLLOWS,
    QUESTION,
    RESULT,
    RETURNS,
    SYSTEM,
    THINKS,
    THOUGHT,
    Probes,
    says,
)
from tokenmill_frontend.text.rewrites import GENERIC_MARKERS
from tokenmill_frontend.text.tokenizer import Tokenizer

# Models write these whether or not their templates do.
_THINK_MARKERS = ("<think>", "</think>")


class ControlTokens(NamedTuple):
    all: Spellings
    between_turns: Spellings
    """The rest is markup, such as that of a thought or a call, which the assistant writes too."""


def find_control_tokens(
    tokenizer: Tokenizer, source: str, plain: Probes, with_tools: Probes
) -> ControlTokens:
    """The special tokens, and the added ones that the template writes.

    Other added tokens, such as Gemma's for HTML, are how the model learned to read ordinary text.
    """
    chats = (
        plain.rendered(says("system", SYSTEM), ASKS, ANSWERS | THINKS),
        plain.rendered(ASKS, ANSWERS, FOLLOWS, add_generation_prompt=True),
        with_tools.rendered(ASKS, CALLS, RETURNS, add_generation_prompt=True),
    )
    written = "\n".join([source, *chats, *GENERIC_MARKERS, *_THINK_MARKERS])

    def is_control(token: AddedToken) -> bool:
        if len(token.content) < 2 or token.content.isspace():
            return False
        if token.special:
            return not tokenizer.backend.encode_special_tokens  # Or they are always text.
        return not token.content.strip().isalnum() and token.content in written

    added = tokenizer.backend.get_added_tokens_decoder().values()
    every = Spellings(token.content for token in added if is_control(token))
    named = every.tokens.intersection(tokenizer.named_tokens.values())
    return ControlTokens(every, Spellings(named | _between_turns(every, plain, with_tools)))


def _between_turns(every: Spellings, plain: Probes, with_tools: Probes) -> set[str]:
    def between(text: str, start: str, end: str) -> list[str]:
        return every.find(text.partition(start)[2].rpartition(end)[0])

    def beside(text: str, mark: str) -> list[str]:
        before, found, after = text.partition(mark)
        return every.find(before)[-1:] + every.find(after)[:1] if found else []

    def new_with(probes: Probes) -> Collection[str]:
        call, result = probes.rendered(ASKS, CALLS), probes.rendered(ASKS, CALLS, RETURNS)
        return set(every.find(result)).difference(every.find(call)) if RESULT in result else ()

    found = set[str]()
    for probes in plain, with_tools:
        chat = probes.rendered(ASKS, ANSWERS, FOLLOWS)
        found.update(between(chat, QUESTION, ANSWER))
        found.difference_update(beside(probes.rendered(ASKS, ANSWERS | THINKS), THOUGHT))
    found.difference_update(_THINK_MARKERS)
    for probes in plain, with_tools:
        found.update(between(probes.rendered(ASKS, ANSWERS, FOLLOWS), ANSWER, FOLLOW_UP))
        found.update(beside(probes.rendered(says("system", SYSTEM), ASKS), SYSTEM))
        found.update(new_with(probes))
    return found.union(every.tokens.intersection(GENERIC_MARKERS[2:]))
