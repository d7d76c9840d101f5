"""The tokens that were added for an adapter, by the tokenizer that was saved beside it."""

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
    """From the contents of those JSON files. Padding, which no text has, is left out."""
    try:
        added = msgspec.json.decode(tokenizer, type=_Tokenizer).added_tokens
        pad = msgspec.json.decode(tokenizer_config, type=_TokenizerConfig).pad_token
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidAdapter(f"its tokenizer's files are malformed: {error}") from None
    padding = pad.content if isinstance(pad, _Token) else pad
    return {token.content: token.id for token in added if token.content != padding}


def check_added_tokens(added: Mapping[str, int], token_to_id: Callable[[str], int | None]) -> None:
    """The server's tokenizer would split them up, and could not spell them in an answer."""
    for text, token in added.items():
        if token_to_id(text) != token:
            raise InvalidAdapter(
                f"it was trained with {text!r} as the token {token}, which the server's tokenizer "
                "lacks. Give --tokenizer the adapter's folder"
            )
