"""Turns what a request demands of its output into a checked llguidance grammar."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import tokenizers

from tokenmill_frontend import gbnf, lark
from tokenmill_frontend.byte_vocabulary import ByteVocabulary
from tokenmill_frontend.json_schema import schema_rule
from tokenmill_frontend.limits import check_constraint_size
from tokenmill_protocol.validation import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_CAUSE_END_CHARS = 200
# After the cause, llguidance quotes the source and dumps its state.
_AFTER_CAUSE = re.compile(r"\n(?: *\d+ \| |<state>)")
_POSITION = re.compile(r"^(?:at )?(\d+)\((\d+)\): ")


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

    def __init__(self, tokenizer: tokenizers.Tokenizer | None) -> None:
        """None for a model without a tokenizer.json, from which workers build their masks."""
        self._vocabulary = None if tokenizer is None else ByteVocabulary(tokenizer)
        self._lock = threading.Lock()
        self._loaded: LLTokenizer | None = None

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
        if self._vocabulary is None:
            raise InvalidRequest(
                field,
                f"{field} needs a tokenizer.json, and this model has none. Save one with "
                "transformers' `save_pretrained`, and start the server with that --tokenizer.",
            )
        # Checked alone, so that an answer that nothing satisfies does not hide behind the thought.
        grammar = json.dumps({"grammars": [{"lark_grammar": answer}]})
        problem = self._problem(grammar)
        if (thinking or calls) and not problem:
            parts = [{"name": "answer", "lark_grammar": answer}]
            reply = "@answer"
            if calls:
                parts.append({"name": "calls", "lark_grammar": calls})
                reply = "(@answer | @calls)"
            start = self._think_first(thinking, reply) if thinking else f"start: {reply}"
            grammar = json.dumps({"grammars": [{"lark_grammar": start}, *parts]})
            problem = self._problem(grammar)
        if problem:
            raise InvalidRequest(field, f"{field} cannot be enforced: {_cause(problem, by_client)}")
        return grammar

    def _tokenizer(self) -> "LLTokenizer":
        with self._lock:
            if self._loaded is None:
                from llguidance import LLTokenizer, TokenizerWrapper

                # Slices speed up a long run of masks, and a check computes only one.
                self._loaded = LLTokenizer(TokenizerWrapper(self._vocabulary), slices=[])
            return self._loaded

    def _problem(self, grammar: str) -> str:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer(), grammar, log_level=0)
        # A warning means that a part of the grammar is ignored.
        if problem := matcher.get_error() or "\n".join(matcher.get_grammar_warnings()):
            return problem
        matcher.compute_bitmask()
        return matcher.get_error()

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
        token = self._vocabulary and self._vocabulary.specials.get(marker)
        return None if token is None else f"<[{token}]>"


def _cause(problem: str, by_client: bool) -> str:
    cause = _AFTER_CAUSE.split(problem, maxsplit=1)[0].strip()
    if cause == "NoExtensionBias":
        return "no text satisfies it"
    if "coerce_one_of" in cause:  # It advises an option that would let invalid output through.
        return "the branches of a oneOf may overlap; use anyOf, or require a distinct const in each"
    # A position helps only in text that the client wrote.
    cause = _POSITION.sub(r"line \1, column \2: " if by_client else "", cause)
    if len(cause) > 2 * _CAUSE_END_CHARS:
        return f"{cause[:_CAUSE_END_CHARS]} ... {cause[-_CAUSE_END_CHARS:]}"
    return cause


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
