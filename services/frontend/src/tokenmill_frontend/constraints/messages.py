"""What the frontend and a grammar process send each other, as one line of JSON each."""

import msgspec


class VocabularyInfo(msgspec.Struct):
    """The first message to a process: all that checking a grammar needs of a tokenizer."""

    size: int
    specials: dict[str, int]
    """The id of each special token, by its text."""


class CompileRequest(msgspec.Struct, frozen=True):
    answer: str
    """Lark for the answer, in which `%json` introduces a schema."""
    start: str | None
    """Lark for the whole reply, around `@answer` and `@calls`, if there is more than the answer."""
    calls: str | None
    """Lark for the tool calls that may take the answer's place."""
    by_client: bool
    """Whether the client wrote the answer's Lark."""


class CompileResult(msgspec.Struct):
    """Has either a grammar for llguidance, or the reason why there is none."""

    grammar: str = ""
    problem: str = ""
