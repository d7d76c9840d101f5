"""A model's tokenizer, in the form that llguidance needs."""

import json
from pathlib import Path
from typing import NamedTuple

import msgspec
from llguidance import LLTokenizer, TokenizerWrapper

_SPECIAL = b"\xff"
_NO_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


class Vocabulary(NamedTuple):
    tokenizer: LLTokenizer
    known_bytes: bytes
    """Those that are in some token. SmolLM2, for one, lacks a few."""


def read_vocabulary(file: Path, eos_token: int | None) -> Vocabulary:
    lossless = _Lossless(LLTokenizer(_as_served(file), eos_token=eos_token, slices=[]))
    known_bytes = bytes(set(b"".join([_SPECIAL, *lossless.tokens])))
    return Vocabulary(LLTokenizer(TokenizerWrapper(lossless)), known_bytes)


class _Lossless:
    """Of text that a grammar dictates, llguidance allows only the tokenizer's encoding.

    That would be other text if the tokenizer normalised it, or found a special token's name in it.
    """

    bos_token_id = None

    def __init__(self, plain: LLTokenizer) -> None:
        self._plain = plain
        self.eos_token_id = plain.eos_token
        self.tokens = list(map(self._spell, range(plain.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._plain.tokenize_bytes(text)
        if b"".join([self.tokens[token] for token in tokens]) == text:
            return tokens
        return self._plain.greedy_tokenize(text.decode())

    def _spell(self, token: int) -> bytes:
        spelling = self._plain.decode_bytes([token])
        if self._plain.is_special_token(token):
            return _SPECIAL + spelling
        return b"" if spelling == b"<[%d]>" % token else spelling  # An id that has no token.


def _as_served(file: Path) -> str:
    """As the frontend has it: with no padding or truncation, and with the declared tokens."""
    parts = msgspec.json.decode(file.read_bytes(), type=dict[str, msgspec.Raw])
    added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
    if (settings := file.with_name("tokenizer_config.json")).exists():
        declared = json.loads(settings.read_bytes()).get("added_tokens_decoder") or {}
        known = {token["content"] for token in added}
        for id in sorted(declared, key=int):
            if declared[id]["content"] not in known:
                added.append(_NO_FLAGS | declared[id] | {"id": int(id)})
    changes = {"added_tokens": added, "padding": None, "truncation": None}
    return msgspec.json.encode(parts | changes).decode()
