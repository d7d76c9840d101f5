"""Turns what a request demands of its output into a checked llguidance grammar."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import tokenizers

from tokenmill_frontend.constraints import gbnf, lark
from tokenmill_frontend.constraints.byte_vocabulary import ByteVocabulary
from tokenmill_frontend.constraints.json_schema import schema_rule
from tokenmill_frontend.constraints.process_pool import GrammarProcesses, Order, Vocabulary
from tokenmill_frontend.limits import check_constraint_size
from tokenmill_protocol.validation import InvalidRequest

_REMEMBERED_CHARS = 16 << 20


@dataclass(frozen=True)
class Constraint:
    """What a reply's answer must be."""

    field: str
    """The request field that it came from, for errors."""
    kind: Literal["json", "json_object", "regex", "choice", "grammar"]
    value: Mapping[str, Any] | Sequence[str] | str | None = None
    """A schema or its text, nothing, a regex, a list of strings, or a Lark or GBNF grammar."""
    compact: bool = False
    """Whether JSON has no space after `:` and `,`."""
    closed: bool = False
    """Whether every object that describes its keys has no others, unless its schema says so."""


@dataclass(frozen=True)
class Thinking:
    """Free text that a model may write before its answer."""

    opener: str
    closer: str
    gap: str
    """What stands between the closer and the answer."""
    begun: bool
    """Whether the reply is a thought from its start, with or without the opener."""


class GrammarCompiler:
    """Cheap to make and safe to share. Compiling blocks, so keep it off an event loop."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._processes: GrammarProcesses | None = None
        self._remembered: dict[Order, str] = {}
        """The latest grammars, oldest first."""
        self._remembered_chars = 0

    @cached_property
    def _vocabulary(self) -> ByteVocabulary:
        return ByteVocabulary(self._tokenizer)

    def compile(
        self, constraint: Constraint, thinking: Thinking | None = None, calls: str | None = None
    ) -> str:
        """Return a grammar for `Sampling.grammar`, or raise `InvalidRequest`.

        `calls` is Lark for the tool calls that may stand in place of the answer.
        """
        answer = _to_lark(constraint)
        by_client = answer == constraint.value
        return self.compile_lark(answer, constraint.field, thinking, by_client, calls)

    def compile_lark(
        self,
        answer: str,
        field: str,
        thinking: Thinking | None,
        by_client: bool = False,
        calls: str | None = None,
    ) -> str:
        """Like `compile`, for Lark that is already within the limits."""
        reply = "(@answer | @calls)" if calls else "@answer"
        start = self._think_first(thinking, reply) if thinking else calls and f"start: {reply}"
        order = Order(answer, start, calls, by_client)
        with self._lock:
            if order in self._remembered:
                self._remembered[order] = self._remembered.pop(order)
                return self._remembered[order]
            processes = self._processes = self._processes or self._open_processes()
        outcome = processes.carry_out(order)
        if outcome.problem:
            cause = lark.cause(outcome.problem, with_position=by_client)
            raise InvalidRequest(field, f"{field} cannot be enforced: {cause}")
        self._remember(order, outcome.grammar)
        return outcome.grammar

    def preload(self) -> None:
        """Start a process ahead of the first constraint, which would wait 0.2 s for one."""
        self.compile(Constraint("preload", "json_object"))

    def close(self) -> None:
        if self._processes:
            self._processes.close()

    def _open_processes(self) -> GrammarProcesses:
        vocabulary = self._vocabulary
        tokens = {token: text for token, text in enumerate(vocabulary.tokens) if text}
        specials, eos = vocabulary.special_token_ids, vocabulary.eos_token_id
        return GrammarProcesses(Vocabulary(len(vocabulary.tokens), tokens, specials, eos))

    def _remember(self, order: Order, grammar: str) -> None:
        def chars(order: Order) -> int:
            return len(order.answer) + len(order.calls or "") + len(self._remembered[order])

        with self._lock:
            if order not in self._remembered:
                self._remembered[order] = grammar
                self._remembered_chars += chars(order)
            while self._remembered_chars > _REMEMBERED_CHARS:
                oldest = next(iter(self._remembered))
                self._remembered_chars -= chars(oldest)
                del self._remembered[oldest]

    def _think_first(self, thinking: Thinking, reply: str) -> str:
        opener, closer = self.special(thinking.opener), self.special(thinking.closer)
        spelled = lark.quote(thinking.closer)
        if closer is None:
            thought = f"thought[lazy]: ANY {spelled}"
        else:
            # Spelled out in plain tokens, the closer would end the thought for the parser alone.
            thought = f"thought: UNCLOSED {closer}\nUNCLOSED: ANY & ~(ANY {spelled} ANY)"
        rest = f"thought {lark.quote(thinking.gap)}"
        if not thinking.begun:
            start = f"({opener or lark.quote(thinking.opener)} {rest})?"
        else:
            start = f"{opener}? {rest}" if opener else rest
        return f"start: {start} {reply}\n{thought}\nANY: /(?s:.*)/"

    def special(self, marker: str) -> str | None:
        """Name the marker's token, if it has one that text in a grammar never matches."""
        token = self._vocabulary.specials.get(marker)
        return None if token is None else f"<[{token}]>"


def _to_lark(constraint: Constraint) -> str:
    from llguidance import regex_to_lark

    field, value = constraint.field, constraint.value
    if constraint.kind in ("json", "json_object"):
        schema = value if constraint.kind == "json" else {"type": "object"}
        return f"start: {schema_rule(schema, field, constraint.compact, constraint.closed)}"
    if constraint.kind == "choice":
        if not (isinstance(value, list | tuple) and {type(choice) for choice in value} == {str}):
            raise InvalidRequest(field, f"{field} must be a list of one or more strings.")
        check_constraint_size(field, sum(map(len, value)) + len('"" | ') * (len(value) - 1))
        choices = " | ".join(map(lark.quote, value))
        # As one terminal, the choices do not count against the parser's limit on alternatives.
        return f"start: CHOICE\nCHOICE: {_checked_text(choices, field)}"
    text = _checked_text(value, field)
    if constraint.kind == "regex":
        return f"start: /{regex_to_lark(text, 'dw')}/"
    if gbnf.is_gbnf(text):
        try:
            text = gbnf.to_lark(text)
        except ValueError as error:
            raise InvalidRequest(field, f"{field} is not valid GBNF: {error}.") from None
    lark.check_nesting(text, field)
    return text


def _checked_text(text: object, field: str) -> str:
    if not isinstance(text, str) or not text:
        raise InvalidRequest(field, f"{field} must be a string that is not empty.")
    check_constraint_size(field, len(text))
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(field, f"{field} has an unpaired surrogate.") from None
    return text
