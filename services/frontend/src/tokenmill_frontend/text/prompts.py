"""Texts, token lists and chats as prompts. These calls can be slow, so they belong in a thread."""

import operator
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tokenmill_frontend.chat.templates.chat_tokenizer import ChatTokenizer
from tokenmill_frontend.chat.templates.escaping import without_breaks
from tokenmill_frontend.chat.templates.messages import (
    Chat,
    Message,
    for_template,
    open_field,
    tool_for_template,
)
from tokenmill_frontend.chat.templates.renderer import ChatRenderer
from tokenmill_frontend.chat.templates.template import ChatTemplate
from tokenmill_frontend.limits import MAX_COUNTED_CHARS, MAX_MESSAGES, MAX_TOOLS, check_limit
from tokenmill_frontend.text.tokenizer import Tokenizer, utf8_size
from tokenmill_protocol.validation import InvalidRequest

# More than prose and code have, so that a prompt which fits is seldom tokenized twice.
_BYTES_PER_TOKEN = 6
_PIECE_CHARS = 16_384
# Far more than a cut through a word or a special token adds.
_TOKENS_PER_CUT = 16
# Tokens near a cut can differ from those of the whole text.
_MARGIN_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    text: str | None = None
    """What was tokenized, unless the prompt came as tokens or was truncated."""
    described_tools: bool = False
    """Whether the system turn describes the tools, because the template cannot."""
    continued: str | None = None
    """The turn that the answer goes on from, as far as it is written."""


class ChatOptions(msgspec.Struct, kw_only=True):
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    """By default, unless the final message is continued."""
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class Prompts:
    """`keep_last`, where it is taken, truncates a prompt from the left to that many tokens, or
    from the right with `cut_end`. The special tokens that the tokenizer adds, such as BOS, stay.

    Text that is far too long for the context is refused, unless `must_fit` is false.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        max_model_len: int,
        eos_ids: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._chats = ChatRenderer(tokenizer, template, eos_ids)
        self._max_model_len = max_model_len

    def from_tokens(
        self, tokens: list[int], *, keep_last: int | None = None, cut_end: bool = False
    ) -> Prompt:
        return self._truncated(Prompt(tokens), keep_last, cut_end, framed=False)

    def from_text(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        keep_last: int | None = None,
        cut_end: bool = False,
        must_fit: bool = True,
    ) -> Prompt:
        tokens = self._encode(
            self._tokenizer, text, add_special_tokens, keep_last, cut_end, must_fit, "prompt"
        )
        return self._truncated(Prompt(tokens, text), keep_last, cut_end, add_special_tokens)

    def from_chat(
        self,
        messages: list[Message],
        options: ChatOptions,
        *,
        keep_last: int | None = None,
        cut_end: bool = False,
        must_fit: bool = True,
    ) -> Prompt:
        if not messages:
            raise InvalidRequest("messages", "messages is empty.")
        check_limit("messages", len(messages), "entries", MAX_MESSAGES, "Drop or join some.")
        check_limit("tools", len(options.tools or ()), "entries", MAX_TOOLS, "Offer fewer.")
        if options.continue_final_message and options.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message",
                "continue_final_message and add_generation_prompt cannot both be true.",
            )
        continues = options.continue_final_message
        chat = Chat(
            messages=list(map(for_template, messages)),
            tools=list(map(tool_for_template, options.tools or ())) or None,
            variables=options.chat_template_kwargs,
            add_generation_prompt=options.add_generation_prompt is not False and not continues,
            continued=open_field(messages[-1]) if continues else None,
        )
        rendered = self._chats.render(chat)
        tokens = self._encode(
            self._chats.tokenizer,
            rendered.text,
            options.add_special_tokens,
            keep_last,
            cut_end,
            must_fit,
            "messages",
        )
        if options.add_special_tokens and tokens[:2] == [self._tokenizer.named_id("bos_token")] * 2:
            del tokens[0]
        text = without_breaks(rendered.text)
        prompt = Prompt(tokens, text, rendered.described_tools, rendered.continued)
        return self._truncated(prompt, keep_last, cut_end, options.add_special_tokens)

    def _encode(
        self,
        tokenizer: Tokenizer | ChatTokenizer,
        text: str,
        add_special_tokens: bool,
        keep_last: int | None,
        cut_end: bool,
        must_fit: bool,
        field: str,
    ) -> list[int]:
        # Tokenizing takes a second and a hundred megabytes for each megabyte of text, so no more
        # is tokenized than the context could use.
        limit = self._max_model_len
        if not must_fit:
            most = max(MAX_COUNTED_CHARS, _BYTES_PER_TOKEN * limit)
            check_limit(field, len(text), "characters", most, "Tokenize it in parts.")
        elif enough := _chars_over(
            tokenizer, (keep_last or limit) + _MARGIN_TOKENS, text, cut_end, field
        ):
            if keep_last is None:
                raise InvalidRequest(
                    field,
                    f"This model's maximum context length is {limit} tokens. However, the prompt "
                    f"has {len(text)} characters, and {enough} of them are already more tokens "
                    "than that. Shorten the prompt, or set truncate_prompt_tokens.",
                )
            text = text[:enough] if cut_end else text[-enough:]
        return tokenizer.encode(text, add_special_tokens=add_special_tokens, field=field)

    def _truncated(self, prompt: Prompt, keep: int | None, cut_end: bool, framed: bool) -> Prompt:
        tokens = prompt.tokens
        if keep is None or len(tokens) <= keep:
            return prompt
        added = self._tokenizer.encode("", add_special_tokens=framed)
        if len(added) >= keep:
            added = []
        before = sum(map(operator.eq, added, tokens))
        head = keep - (len(added) - before) if cut_end else before
        kept = tokens[:head] + tokens[len(tokens) - (keep - head) :]
        return replace(prompt, tokens=kept, text=None)


def _chars_over(
    tokenizer: Tokenizer | ChatTokenizer, tokens: int, text: str, first: bool, field: str
) -> int | None:
    """How many of a long text's last (or first) characters surely make more than so many tokens."""
    if utf8_size(text, field) <= _BYTES_PER_TOKEN * tokens:
        return None
    found = 0
    for taken in range(_PIECE_CHARS, len(text), _PIECE_CHARS):
        start = taken - _PIECE_CHARS if first else len(text) - taken
        piece = text[start : start + _PIECE_CHARS]
        found += len(tokenizer.encode(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
        if found > tokens:
            return taken
    return None
