"""Formats the engine's logprobs for chats, for completions and for prompts."""

from collections.abc import Sequence
from typing import TypeVar, cast

import msgspec

from tokenmill_frontend.api.openai.replies import (
    ChatLogprobs,
    ChosenTokenLogprob,
    CompletionLogprobs,
    PromptLogprobs,
    RankedLogprob,
    TokenLogprob,
)
from tokenmill_frontend.text.tokenizer import Tokenizer
from tokenmill_protocol.messages import Logprobs

_Shape = TypeVar("_Shape")

_FLOOR = -9999.0
"""Stands for minus infinity, which JSON lacks."""


class LogprobFormatter:
    """A method's `top` is how many of the engine's alternatives to keep."""

    def __init__(self, tokenizer: Tokenizer, *, tokens_as_ids: bool) -> None:
        self._bytes = tokenizer.token_bytes
        self._label = "token_id:{}".format if tokens_as_ids else tokenizer.label

    def chat(self, tokens: list[int], positions: list[Logprobs]) -> ChatLogprobs:
        def entry(token: int, logprob: float) -> tuple[str, float, list[int]]:
            return self._label(token), max(_FLOOR, logprob), list(self._bytes[token])

        return ChatLogprobs(
            [
                _encoded(
                    ChosenTokenLogprob(
                        *entry(token, position.logprob),
                        [TokenLogprob(*entry(*other)) for other in _alternatives(position)],
                    )
                )
                for token, position in zip(tokens, positions, strict=True)
            ]
        )

    def completion(
        self, tokens: list[int], positions: Sequence[Logprobs], offsets: list[int], top: int
    ) -> CompletionLogprobs:
        return CompletionLogprobs(
            text_offset=offsets,
            tokens=[self._label(token) for token in tokens],
            token_logprobs=[max(_FLOOR, position.logprob) for position in positions],
            top_logprobs=[
                _encoded(self._by_label(token, position, top))
                for token, position in zip(tokens, positions, strict=True)
            ],
        )

    def echo(
        self, prompt: list[int], positions: Sequence[Logprobs], offsets: list[int], top: int
    ) -> CompletionLogprobs:
        """Nothing comes before the first token, so it has no logprob."""
        shape = CompletionLogprobs(offsets[:1], [self._label(prompt[0])], [None], [None])
        shape.extend(self.completion(prompt[1:], positions, offsets[1:], top))
        return shape

    def prompt(self, prompt: list[int], positions: Sequence[Logprobs], top: int) -> PromptLogprobs:
        shape: PromptLogprobs = [None]
        for token, position in zip(prompt[1:], positions, strict=True):
            ranked = [(token, position.logprob, position.rank)]
            ranked += [
                (other, logprob, rank)
                for rank, (other, logprob) in enumerate(_alternatives(position)[:top], 1)
                if other != token
            ]
            shape.append(
                _encoded(
                    {
                        id: RankedLogprob(max(_FLOOR, logprob), rank, self._label(id))
                        for id, logprob, rank in ranked
                    }
                )
            )
        return shape

    def _by_label(self, token: int, position: Logprobs, top: int) -> dict[str, float]:
        """Tokens can share a label. Keep the likelier, as evaluations look for the maximum."""
        by_label: dict[str, float] = {}
        for id, logprob in (*_alternatives(position)[:top], (token, position.logprob)):
            by_label.setdefault(self._label(id), max(_FLOOR, logprob))
        return by_label


def _encoded(position: _Shape) -> _Shape:
    """Encode now. Otherwise a long reply would keep millions of objects and encode them at once."""
    return cast(_Shape, msgspec.Raw(msgspec.json.encode(position)))


def _alternatives(position: Logprobs) -> list[tuple[int, float]]:
    return list(zip(position.top_tokens, position.top_logprobs, strict=True))
