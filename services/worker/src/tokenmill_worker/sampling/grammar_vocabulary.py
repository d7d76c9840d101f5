"""A model's tokenizer, in the form that llguidance needs."""

from typing import NamedTuple

import msgspec
from llguidance import LLTokenizer, TokenizerWrapper

_SPECIAL = b"\xff"
_END = _SPECIAL + b"<end of text>"
_SENTENCEPIECE_DECODER = {
    "type": "Sequence",
    "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
    ],
}


class Vocabulary(NamedTuple):
    tokenizer: LLTokenizer
    known_bytes: bytes
    """The bytes that appear in some token. Some vocabularies, such as SmolLM2's, lack a few."""


def index_vocabulary(tokenizer_json: str, vocab_size: int) -> Vocabulary:
    lossless = _Lossless(LLTokenizer(_with_known_decoder(tokenizer_json), slices=[]), vocab_size)
    known_bytes = bytes(set(b"".join([_SPECIAL, *lossless.tokens])))
    return Vocabulary(LLTokenizer(TokenizerWrapper(lossless)), known_bytes)


def _with_known_decoder(tokenizer_json: str) -> str:
    """Add byte fallback to a SentencePiece decoder, which llguidance does not recognise without.

    It changes no text, because it is added only if the vocabulary has no byte tokens.
    """
    if '"<0x' in tokenizer_json:
        return tokenizer_json
    parts = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    if "▁".encode() not in bytes(parts["decoder"]):
        return tokenizer_json
    return msgspec.json.encode(parts | {"decoder": _SENTENCEPIECE_DECODER}).decode()


class _Lossless:
    """A tokenizer whose tokens always spell exactly the text that it was given.

    Where a grammar forces some text, llguidance allows only the tokenizer's encoding of it. The
    model's own tokenizer might normalise that text, or find a special token's name in it.
    """

    bos_token_id = None

    def __init__(self, plain: LLTokenizer, vocab_size: int) -> None:
        self._plain = plain
        self.tokens = list(map(self._spell, range(plain.vocab_size)))
        # Each request chooses its own stop tokens. So llguidance's end token is an extra one, whose
        # id lies past the last 32-bit word of the model's masks.
        self.eos_token_id = max(len(self.tokens), vocab_size + -vocab_size % 32)
        self.tokens += [b""] * (self.eos_token_id - len(self.tokens)) + [_END]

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
