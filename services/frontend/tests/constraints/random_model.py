"""A model that writes at random whatever a grammar allows, and two schemas to try it on."""

import functools
import random

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tokenmill_frontend.constraints.compiler import Constraint, GrammarCompiler
from tokenmill_protocol.grammars import MASK_LIMITS

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 130},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/Pet"}, "maxItems": 2},
        "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{5}$"}, {"type": "null"}]},
    },
    "required": ["name", "age"],
    "$defs": {"Pet": {"enum": ["cat", "dög", 3]}},
}
ORDER = {
    "properties": {"pet": {"$ref": "#/$defs/Pet"}},
    "required": ["pet"],
    "$defs": {"Pet": {"type": "boolean"}},
}


class Model:
    """Enforces grammars with llguidance over a real tokenizer, as the worker does."""

    def __init__(self, path):
        self.compiler = GrammarCompiler(tokenizers.Tokenizer.from_file(str(path)))
        self.tokenizer = LLTokenizer(path.read_text(encoding="utf-8"))
        self.ending = self.tokenizer.eos_token
        self.likely = [self.ending, *(self.tokenizer.tokenize_str(c)[0] for c in '"]},: \n')]
        self._new_matcher = functools.cache(
            functools.partial(LLMatcher, self.tokenizer, log_level=0)
        )

    def compile(self, kind, value=None):
        return self.compiler.compile(Constraint("format", kind, value))

    def allows(self, grammar, *pieces):
        matcher = self._new_matcher(grammar).deep_copy()
        tokens = [token for piece in pieces for token in self.tokenizer.tokenize_str(piece)]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def write(self, grammar, seed, start=""):
        rng = random.Random(seed)
        matcher = LLMatcher(self.tokenizer, grammar, limits=LLParserLimits(**MASK_LIMITS))
        tokens = self.tokenizer.tokenize_str(start)
        assert matcher.consume_tokens(tokens)
        for _ in range(1000):
            mask = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
            assert not matcher.is_error(), matcher.get_error()
            likely = [token for token in self.likely if mask[token]]
            token = int(rng.choice(likely if likely and rng.random() < 0.5 else mask.nonzero()[0]))
            if token == self.ending:
                return self.tokenizer.decode_bytes(tokens).decode()
            tokens.append(token)
            assert matcher.consume_token(token)
        raise AssertionError(f"It does not end: {self.tokenizer.decode_str(tokens)}")
