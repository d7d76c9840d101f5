"""Writes random text under a schema's grammar, and has the `jsonschema` package judge it."""

import json
import random
from collections.abc import Iterator
from datetime import date, datetime, time
from fractions import Fraction
from functools import partial
from typing import Any

import jsonschema
import referencing
import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenmill_frontend.constraints.byte_vocabulary import ByteVocabulary, describe_vocabulary
from tokenmill_frontend.constraints.compiler import Constraint, GrammarCompiler
from tokenmill_protocol.grammars import MASK_LIMITS

_END = 256
_LONGEST_WALK = 2000
_CLOSERS = (_END, *b'"]}')
_LIKELY = (*b'"]},0019.-e{[', _END)


class Stuck(Exception):
    """A grammar let a reply begin that it cannot finish."""


class NoVerdict(Exception):
    """The validator fails on a schema, as on a pattern that Python does not know."""


class ByteModel:
    """Compiles schemas as a server does, for a vocabulary in which a token is its byte."""

    def __init__(self) -> None:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        self._compiler = GrammarCompiler(tokenizer)
        vocabulary = ByteVocabulary(describe_vocabulary(tokenizer))
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), slices=[])

    def compile(self, schema: object) -> "Grammar":
        text = self._compiler.compile(Constraint("schema", "json", json.dumps(schema)))
        return Grammar(self._tokenizer, text)


class Grammar:
    def __init__(self, tokenizer: LLTokenizer, text: str) -> None:
        limits = LLParserLimits(**MASK_LIMITS)
        self._start = partial(LLMatcher, tokenizer, text, log_level=0, limits=limits)
        self._shared = self._start()

    def allows(self, text: str) -> bool:
        return self.rejects_at(text) is None

    def rejects_at(self, text: str) -> int | None:
        """Return how many characters it takes to be rejected, or None if the text is allowed."""
        matcher, data = self._shared.deep_copy(), text.encode(errors="surrogatepass")
        taken = matcher.try_consume_tokens(list(data))
        if taken == len(data) and matcher.is_accepting():
            return None
        return len(data[:taken].decode(errors="ignore")) + 1

    def walk(self, rng: random.Random) -> str | None:
        """Return a random text, or None if it goes on too long.

        It favours a few bytes, so that it meets bounds and repeats values.
        """
        matcher, text = self._start(), bytearray()
        patience, favourites = rng.choice((30, 100, 400)), rng.sample(b"abAZ 019_-", 2)
        while len(text) < _LONGEST_WALK:
            mask = matcher.compute_logit_bias()
            if matcher.is_error():
                reason = matcher.get_error().partition("\n")[0]
                raise Stuck(f"{reason} after {bytes(text[-80:])!r}")
            chance = rng.random()
            if len(text) > patience and chance < 0.9:
                pool = [token for token in (*_CLOSERS, ord(",")) if mask[token]][:1]
            else:
                likely = _LIKELY if chance < 0.4 else favourites if chance < 0.7 else range(128)
                pool = [token for token in likely if mask[token]] if chance < 0.97 else []
            token = rng.choice(pool or [token for token in range(_END + 1) if mask[token]])
            if token == _END:
                return text.decode()
            text.append(token)
            matcher.consume_token(token)
        return None


class Oracle:
    """The validator of a schema's own draft, with formats, and with `multipleOf` in decimal."""

    def __init__(self, schema: Any) -> None:
        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        formats = jsonschema.FormatChecker(["email", "ipv4", "ipv6", "uuid"])
        for name, kind in (("date", date), ("time", time), ("date-time", datetime)):
            formats.checks(name, ValueError)(
                lambda value, kind=kind: (
                    not isinstance(value, str) or bool(kind.fromisoformat(value.upper()))
                )
            )
        draft = jsonschema.validators.extend(draft, {"multipleOf": _multiple_of})
        # With a registry of its own, it fetches no other document.
        self._validator = draft(schema, format_checker=formats, registry=referencing.Registry())

    def fault(self, text: str) -> str | None:
        try:
            value = json.loads(text)
        except ValueError as error:
            return f"not JSON: {error}"
        try:
            error = next(self._validator.iter_errors(value), None)
        except Exception as failure:
            raise NoVerdict(repr(failure)) from failure
        return error and f"{error.validator} at {error.json_path}: {error.message}"


def _multiple_of(validator: Any, step: Any, value: Any, schema: Any) -> Iterator[Exception]:
    """The package divides doubles, by which 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")
