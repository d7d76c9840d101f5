"""Incremental detokenization: tokens to text, one at a time."""

import codecs
from collections.abc import Container, Sequence

from tokenmill_frontend.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of a character until it is complete, so one cut off at the end is lost.

    Tokens in `hidden` add no text. `after` is the prompt that the tokens follow.
    """

    def __init__(
        self, tokenizer: Tokenizer, *, hidden: Container[int] = (), after: Sequence[int] = ()
    ) -> None:
        self._bytes = tokenizer.token_bytes
        self._hidden = hidden
        self._partial = b""
        # A prompt of token ids can end inside a character, which has at most four bytes.
        for token in after[-3:]:
            self.feed(token)

    def feed(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self._partial + self._bytes[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text
