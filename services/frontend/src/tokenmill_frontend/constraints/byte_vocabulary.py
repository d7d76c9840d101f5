"""A stand-in for a model's vocabulary, against which grammars are checked.

llguidance holds the GIL while it indexes a real one, which would stop every stream for tenths of a
second. A check needs only the vocabulary's size, its special tokens and a way to spell any text.
"""

import itertools
from functools import cached_property

import tokenizers


class ByteVocabulary:
    """In the shape that llguidance's `TokenizerWrapper` takes."""

    bos_token_id = None

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        # llguidance's own rule, by which workers read tokenizer.json.
        self.specials = {
            added.content: token
            for token, added in tokenizer.get_added_tokens_decoder().items()
            if added.special or (added.content.startswith("<") and added.content.endswith(">"))
        }
        taken = set(self.specials.values())
        free = (token for token in itertools.count() if token not in taken)
        *self._byte_ids, self.eos_token_id = itertools.islice(free, 257)
        self.special_token_ids = [*taken, self.eos_token_id]

    @cached_property
    def tokens(self) -> list[bytes]:
        spellings = {token: name.encode() for name, token in self.specials.items()}
        spellings |= {token: bytes([byte]) for byte, token in enumerate(self._byte_ids)}
        spellings[self.eos_token_id] = b"<end of text>"
        size = max(self._tokenizer.get_vocab_size(with_added_tokens=False), max(spellings) + 1)
        size = max(size, max(self._tokenizer.get_added_tokens_decoder(), default=0) + 1)
        return [spellings.get(token, b"") for token in range(size)]

    def __call__(self, text: bytes) -> list[int]:
        return [self._byte_ids[byte] for byte in text]
