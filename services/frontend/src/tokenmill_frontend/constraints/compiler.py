"""Compiles a request's constraint on its output to a checked llguidance grammar."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import tokenizers

from tokenmill_frontend.constraints import gbnf, lark
from tokenmill_frontend.constraints.byte_vocabulary import describe_vocabulary
from tokenmill_frontend.constraints.json_schema import schema_rule
from tokenmill_frontend.constraints.messages import CompileRequest, VocabularyInfo
from tokenmill_frontend.constraints.process_pool import GrammarProcessPool
from tokenmill_frontend.limits import check_constraint_size
from tokenmill_protocol.validation import InvalidRequest

_CACHE_CHARS = 16 << 20


@dataclass(frozen=True)
class Constraint:
    """The form that the answer must have. It does not apply to the reasoning before the answer."""

    field: str
    """The request field that it came from, for errors."""
    kind: Literal["json", "json_object", "regex", "choice", "grammar"]
    value: Mapping[str, Any] | Sequence[str] | str | None = None
    """By kind: a schema or its text, None, a regex, a list of strings, or Lark or GBNF text."""
    compact: bool = False
    """Whether JSON has no space after `:` and `,`."""
    closed: bool = False
    """Whether `additionalProperties` defaults to false in objects that describe their keys."""


@dataclass(frozen=True)
class Thinking:
    """The markers of the reasoning that a model may write, unconstrained, before its answer."""

    opener: str
    closer: str
    gap: str
    """The text between the closer and the answer."""
    begun: bool
    """Whether the reply starts inside the reasoning, with or without the opener."""


class GrammarCompiler:
    """Owns the grammar processes, and a cache of the grammars that they compiled.

    Every grammar that it returns has been loaded by llguidance within the limits that workers use.
    It starts no process until it is used. Threads can share it, and its calls block, so keep them
    off the event loop.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._processes: GrammarProcessPool | None = None
        self._cache: dict[CompileRequest, str] = {}
        """Least recently used first."""
        self._cached_chars = 0

    @cached_property
    def _vocabulary(self) -> VocabularyInfo:
        return describe_vocabulary(self._tokenizer)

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
        start = (
            self._start_with_reasoning(thinking, reply) if thinking else calls and f"start: {reply}"
        )
        request = CompileRequest(answer, start, calls, by_client)
        with self._lock:
            if request in self._cache:
                self._cache[request] = self._cache.pop(request)
                return self._cache[request]
            processes = self._processes = self._processes or GrammarProcessPool(self._vocabulary)
        result = processes.compile(request)
        if result.problem:
            cause = lark.cause(result.problem, with_position=by_client)
            raise InvalidRequest(field, f"{field} cannot be enforced: {cause}")
        self._add_to_cache(request, result.grammar)
        return result.grammar

    def preload(self) -> None:
        """Start a process ahead of the first constraint, which would wait 0.2 s for one."""
        self.compile(Constraint("preload", "json_object"))

    def close(self) -> None:
        if self._processes:
            self._processes.close()

    def _add_to_cache(self, request: CompileRequest, grammar: str) -> None:
        def chars(request: CompileRequest) -> int:
            return len(request.answer) + len(request.calls or "") + len(self._cache[request])

        with self._lock:
            if request not in self._cache:
                self._cache[request] = grammar
                self._cached_chars += chars(request)
            while self._cached_chars > _CACHE_CHARS:
                oldest = next(iter(self._cache))
                self._cached_chars -= chars(oldest)
                del self._cache[oldest]

    def _start_with_reasoning(self, thinking: Thinking, reply: str) -> str:
        opener, closer = self.special(thinking.opener), self.special(thinking.closer)
        spelled = lark.quote(thinking.closer)
        if closer is None:
            thought = f"thought[lazy]: ANY {spelled}"
        else:
            # Forbid the closer as plain text: it would end the reasoning only for the parser.
            thought = f"thought: UNCLOSED {closer}\nUNCLOSED: ANY & ~(ANY {spelled} ANY)"
        rest = f"thought {lark.quote(thinking.gap)}"
        if not thinking.begun:
            start = f"({opener or lark.quote(thinking.opener)} {rest})?"
        else:
            start = f"{opener}? {rest}" if opener else rest
        return f"start: {start} {reply}\n{thought}\nANY: /(?s:.*)/"

    def special(self, marker: str) -> str | None:
        """Return Lark for the marker if it is a special token, which quoted text never matches."""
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
