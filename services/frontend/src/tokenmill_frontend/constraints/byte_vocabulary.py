"""A stand-in for a model's vocabulary, against which grammars are checked.

Indexing a real vocabulary takes llguidance tenths of a second. A check needs only the vocabulary's
size, its special tokens, and a way to tokenize any text.
"""

import itertools
from typing import TYPE_CHECKING

from tokenmill_frontend.constraints.messages import VocabularyInfo

if TYPE_CHECKING:  # A grammar process starts sooner without it.
    import tokenizers


def describe_vocabulary(tokenizer: "tokenizers.Tokenizer") -> VocabularyInfo:
    added_tokens = tokenizer.get_added_tokens_decoder()
    # This is llguidance's rule for what is special, which the workers follow too.
    specials = {
        added.content: token
        for token, added in added_tokens.items()
        if added.special or (added.content.startswith("<") and added.content.endswith(">"))
    }
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    return VocabularyInfo(max(size, max(added_tokens, default=0) + 1), specials)


class ByteVocabulary:
    """Has the model's special tokens and a token for each byte. It suits `TokenizerWrapper`."""

    bos_token_id = None

    def __init__(self, vocabulary: VocabularyInfo) -> None:
        taken = set(vocabulary.specials.values())
        free = (token for token in itertools.count() if token not in taken)
        *self._byte_ids, self.eos_token_id = itertools.islice(free, 257)
        self.special_token_ids = [*taken, self.eos_token_id]
        texts = {token: text.encode() for text, token in vocabulary.specials.items()}
        texts |= {token: bytes([byte]) for byte, token in enumerate(self._byte_ids)}
        texts[self.eos_token_id] = b"<end of text>"
        size = max(vocabulary.size, self.eos_token_id + 1)
        self.tokens = [texts.get(token, b"") for token in range(size)]

    def __call__(self, text: bytes) -> list[int]:
        return [self._byte_ids[byte] for byte in text]
