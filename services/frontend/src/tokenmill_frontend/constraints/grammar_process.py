"""The body of a grammar process: translates schemas, and tries each grammar in llguidance.

llguidance cannot be interrupted, and its own limits bound neither its time nor its stack. So the
work runs here, where a timer or an overflow ends nothing but this process.
"""

import gc
import resource
import signal
import sys
import threading

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenmill_frontend.constraints import lark
from tokenmill_frontend.constraints.json_schema.embedding import OPTIONS
from tokenmill_frontend.constraints.json_schema.errors import SchemaError
from tokenmill_frontend.constraints.json_schema.writer import Translator
from tokenmill_frontend.constraints.process_pool import Order, Outcome, Vocabulary
from tokenmill_frontend.constraints.timers import COMPILING, TRANSLATING
from tokenmill_protocol.grammars import MASK_LIMITS

_STACK_BYTES = 32 << 20
"""Half of what a worker compiles on, so a grammar that passes here fits there."""
_RECURSION_LIMIT = 6000


class _Spelling:
    """A vocabulary in the shape that llguidance's `TokenizerWrapper` takes."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = vocabulary.eos
        self.special_token_ids = vocabulary.specials
        self.tokens = [vocabulary.tokens.get(token, b"") for token in range(vocabulary.size)]
        plain = vocabulary.tokens.keys() - set(vocabulary.specials)
        self._ids = {vocabulary.tokens[token][0]: token for token in plain}

    def __call__(self, text: bytes) -> list[int]:
        return [self._ids[byte] for byte in text]


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for timer in (COMPILING, TRANSLATING):
        signal.signal(timer.signal, signal.SIG_DFL)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()


def _serve() -> None:
    lines, out = sys.stdin.buffer, sys.stdout.buffer
    if not (first := lines.readline()):
        return
    spelling = _Spelling(msgspec.json.decode(first, type=Vocabulary))
    # Slices speed up a long run of masks, and a check computes only one.
    tokenizer = LLTokenizer(TokenizerWrapper(spelling), slices=[])
    gc.freeze()
    for line in lines:
        outcome = _carry_out(msgspec.json.decode(line, type=Order), tokenizer)
        out.write(msgspec.json.encode(outcome) + b"\n")
        out.flush()


def _carry_out(order: Order, tokenizer: LLTokenizer) -> Outcome:
    if lark.has_long_optional_run(f"{order.answer}\n{order.calls}"):
        run = f"more than {lark.MAX_OPTIONAL_RUN} optional items in a row"
        return Outcome(problem=f"it has {run}; give a count instead, as in a{{0,9}}")
    schemas: list[dict[str, str]] = []

    def apart(schema: object) -> str:
        """Keep a client's own names and its `%ignore` away from the schema's rules."""
        translator = Translator()
        grammar = f"start: {_add(translator, schema)}\n{translator.definitions()}"
        schemas.append({"name": f"schema{len(schemas)}", "lark_grammar": grammar})
        return f"@{schemas[-1]['name']} "

    def check(*parts: dict[str, str]) -> Outcome:
        grammar = msgspec.json.encode({"grammars": [*parts, *schemas]})
        with COMPILING.running(len(grammar)):
            problem = _problem(tokenizer, grammar.decode())
        return Outcome(problem=problem) if problem else Outcome(grammar.decode())

    try:
        with TRANSLATING.running(len(order.answer) + len(order.calls or "")):
            if order.by_client:
                answer = lark.replace_schemas(order.answer, apart)
            else:
                answer = _inline_schemas(order.answer)
            calls = _inline_schemas(order.calls or "")
        # Checked alone, so that an answer that nothing satisfies does not hide behind the thought.
        outcome = check({"lark_grammar": answer})
        if outcome.problem or order.start is None:
            return outcome
        parts = [{"lark_grammar": order.start}, {"name": "answer", "lark_grammar": answer}]
        if calls:
            parts.append({"name": "calls", "lark_grammar": calls})
        return check(*parts)
    except SchemaError as error:
        return Outcome(problem=str(error).encode(errors="replace").decode())
    except UnicodeEncodeError:
        return Outcome(problem="it has an unpaired surrogate")
    except RecursionError:
        return Outcome(problem="its groups or references lead too deep; flatten it")


def _inline_schemas(grammar: str) -> str:
    """llguidance takes a millisecond over each separate grammar, and there may be many tools."""
    translator = Translator()
    rules = lark.replace_schemas(grammar, lambda schema: f"{_add(translator, schema)} ")
    return "\n".join(filter(None, [rules, translator.definitions()]))


def _add(translator: Translator, schema: object) -> str:
    options = schema.get(OPTIONS) if isinstance(schema, dict) else None
    chosen = options if isinstance(options, dict) else {}
    return translator.add(schema, bool(chosen.get("compact")), bool(chosen.get("closed")))


def _problem(tokenizer: LLTokenizer, grammar: str) -> str:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(**MASK_LIMITS))
    # A warning means that a part of the grammar is ignored.
    if problem := matcher.get_error() or "\n".join(matcher.get_grammar_warnings()):
        return problem
    matcher.compute_bitmask()
    return matcher.get_error()
