"""Reads the tokens that were added in an adapter's training, and checks the server has them."""

from collections.abc import Callable, Mapping

import msgspec

from tokenmill_protocol.adapters import InvalidAdapter


class _Token(msgspec.Struct):
    content: str
    id: int = -1


class _Tokenizer(msgspec.Struct):
    added_tokens: list[_Token] = []


class _TokenizerConfig(msgspec.Struct):
    pad_token: _Token | str | None = None


def read_added_tokens(tokenizer: bytes, tokenizer_config: bytes) -> dict[str, int]:
    """Parse the two JSON files. The padding token is left out, since it never appears in text."""
    try:
        added = msgspec.json.decode(tokenizer, type=_Tokenizer).added_tokens
        pad = msgspec.json.decode(tokenizer_config, type=_TokenizerConfig).pad_token
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidAdapter(f"its tokenizer's files are malformed: {error}") from None
    padding = pad.content if isinstance(pad, _Token) else pad
    return {token.content: token.id for token in added if token.content != padding}


def check_added_tokens(added: Mapping[str, int], token_to_id: Callable[[str], int | None]) -> None:
    """Refuse tokens that the server's tokenizer lacks: it could neither encode nor decode them."""
    for text, token in added.items():
        if token_to_id(text) != token:
            raise InvalidAdapter(
                f"it was trained with {text!r} as the token {token}, which the server's tokenizer "
                "lacks. Give --tokenizer the adapter's folder"
            )
