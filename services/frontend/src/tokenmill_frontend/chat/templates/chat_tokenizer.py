"""Tokenizes a rendered chat. An escaped control token is tokenized as ordinary text."""

import secrets
from functools import cached_property
from typing import NamedTuple

import tokenizers

from tokenmill_frontend.chat.templates.escaping import ESCAPE, TokenPatterns, unescape
from tokenmill_frontend.text.tokenizer import Tokenizer, utf8_size


class _AliasTokenizer(NamedTuple):
    """A copy of the tokenizer in which each control token has a secret alias for its name."""

    backend: tokenizers.Tokenizer
    aliases: dict[str, str]
    real_ids: dict[int, list[int]]
    """The model's ids for each of the copy's ids that differs."""


class ChatTokenizer:
    def __init__(self, tokenizer: Tokenizer, controls: TokenPatterns) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._ids = frozenset(map(tokenizer.backend.token_to_id, controls.tokens))

    def encode(self, text: str, *, add_special_tokens: bool, field: str = "messages") -> list[int]:
        utf8_size(text, field)
        ids = None if ESCAPE in text else _ids(self._tokenizer.backend, text)
        # A normalizer can make a token of text that only resembles it.
        if ids is None or self._count(ids) > len(self._controls.find(text)):
            ids = self._encode_with_aliases(text)
        if add_special_tokens:
            before, after = self._frame
            return before + ids + after
        return ids

    def _count(self, ids: list[int]) -> int:
        return sum(map(self._ids.__contains__, ids))

    def _encode_with_aliases(self, text: str) -> list[int]:
        """Encode the text in one call, since a word's tokens can depend on its position."""
        backend, aliases, real_ids = self._alias_tokenizer
        renamed = unescape(self._controls.whole.sub(lambda found: aliases[found[0]], text))
        return [real for id in _ids(backend, renamed) for real in real_ids.get(id) or (id,)]

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """What `add_special_tokens` puts before and after a text."""
        encoding = self._tokenizer.backend.encode("a")
        own = [place for place, text in enumerate(encoding.sequence_ids) if text is not None]
        return encoding.ids[: min(own, default=0)], encoding.ids[max(own, default=-1) + 1 :]

    @cached_property
    def _alias_tokenizer(self) -> _AliasTokenizer:
        original = self._tokenizer.backend
        model = original.model  # Shared, not copied.
        backend = tokenizers.Tokenizer(model)
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        backend.encode_special_tokens = original.encode_special_tokens
        secret = secrets.token_hex(8)
        added = original.get_added_tokens_decoder()
        aliases, real_ids = {}, {}
        for id, token in added.items():
            if token.content not in self._controls.tokens:
                continue
            # A model may have a control token among its ordinary pieces too. It is spelled out.
            if model.id_to_token(id) and token.content != self._tokenizer.named_tokens.get(
                "unk_token"
            ):
                real_ids[id] = [piece.id for c in token.content for piece in model.tokenize(c)]
            aliases[token.content] = alias = f"<{secret}.{id}>"
            added[id] = tokenizers.AddedToken(
                alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
        backend.add_tokens(list(added.values()))
        by_name = {token.content: id for id, token in added.items()}
        for id, token in backend.get_added_tokens_decoder().items():
            real_ids[id] = [by_name[token.content]]
        return _AliasTokenizer(backend, aliases, real_ids)


def _ids(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    # The batch call releases the GIL.
    ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids
