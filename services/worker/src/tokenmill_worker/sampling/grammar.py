"""Grammars, compiled and advanced on other threads so that a slow one holds up only its own."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokenmill_config import ConfigError
from tokenmill_protocol.grammars import MASK_LIMITS
from tokenmill_worker.ops.interface import Bitmask

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from tokenmill_worker.sampling.grammar_vocabulary import Vocabulary

_COMPILER_THREADS = 8
_THREADS_PER_GRAMMAR = 2
# Long enough that it seldom falls between start-up and a first request.
_IDLE_MILLISECONDS = 5000
_DEAD_END = "no token of this model can write what must follow"
_NO_END = "the model names no end-of-sequence token to end it with; give stop_token_ids"


class GrammarError(Exception):
    pass


class GrammarState(NamedTuple):
    matcher: "LLMatcher"
    stop_tokens: Sequence[int]
    allowed: Bitmask | None
    """None once the text has ended, which a request that ignores its stop tokens outlives."""


@dataclass
class _Line:
    waiting: deque[tuple[Future[GrammarState], Callable[[], GrammarState]]] = field(
        default_factory=deque
    )
    threads: int = 0


class _Compilers:
    """Equal grammars wait in one line, so the choices of one request never take every thread.

    Each is compiled anew. A matcher's `deep_copy` would share its lexer, with the lexer's limits
    and a lock for which `consume_token` waits while it holds the GIL.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS, "grammar-start")
        self._lock = threading.Lock()
        self._lines: dict[str, _Line] = {}

    def submit(self, grammar: str, work: Callable[[], GrammarState]) -> Future[GrammarState]:
        future: Future[GrammarState] = Future()
        with self._lock:
            line = self._lines.setdefault(grammar, _Line())
            if line.threads < _THREADS_PER_GRAMMAR:
                line.threads += 1
                self._threads.submit(self._run, grammar, future, work)
            else:
                line.waiting.append((future, work))
        return future

    def _run(
        self, grammar: str, future: Future[GrammarState], work: Callable[[], GrammarState]
    ) -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # A panic in Rust is no `Exception`.
            future.set_exception(error)
        with self._lock:
            line = self._lines[grammar]
            if line.waiting:
                with contextlib.suppress(RuntimeError):  # The process is exiting.
                    self._threads.submit(self._run, grammar, *line.waiting.popleft())
            elif line.threads > 1:
                line.threads -= 1
            else:
                del self._lines[grammar]


class Grammars:
    def __init__(self, tokenizer: str | ConfigError, vocab_size: int) -> None:
        """`tokenizer` is the backend's JSON, or the reason why there is none."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        # llguidance recurses through a grammar's rules. Frontends try each on half this stack.
        threading.stack_size(64 << 20)
        # Apart, so that grammars which are slow to compile hold up none that runs.
        self._compilers = _Compilers()
        self._threads = ThreadPoolExecutor(8, "grammar")
        self._loading = threading.Lock()
        self._loaded: Vocabulary | None = None
        self._indexing: Future[Vocabulary] | None = None

    def preload(self) -> None:
        """llguidance holds the GIL while it indexes, which later would pause every stream."""
        try:
            self._vocabulary()
        except GrammarError as error:
            raise ConfigError(f"--preload-grammars cannot be used: {error}.") from None

    def index_if_idle(self, wait_for_work: Callable[[int], object]) -> None:
        """Does what `preload` does, at the first time when there is no stream to pause.

        `wait_for_work` takes milliseconds, and says whether any came. A failure is left for the
        first grammar to meet again.
        """
        if not (self._indexing or self._loaded or wait_for_work(_IDLE_MILLISECONDS)):
            self._indexing = self._threads.submit(self._vocabulary)

    def start(
        self, grammar: str, output: Sequence[int], stop_tokens: Sequence[int]
    ) -> Future[GrammarState]:
        def compile_and_replay() -> GrammarState:
            from llguidance import LLMatcher, LLParserLimits

            limits = LLParserLimits(**MASK_LIMITS)
            matcher = LLMatcher(self._vocabulary().tokenizer, grammar, log_level=0, limits=limits)
            return self._consume(matcher, stop_tokens, output)

        return self._compilers.submit(grammar, compile_and_replay)

    def advance(self, state: GrammarState, token: int) -> Future[GrammarState]:
        return self._threads.submit(self._consume, state.matcher, state.stop_tokens, [token])

    def _consume(
        self, matcher: "LLMatcher", stop_tokens: Sequence[int], tokens: Sequence[int]
    ) -> GrammarState:
        tokenizer, known_bytes = self._vocabulary()
        for token in tokens:
            if token in stop_tokens:
                return GrammarState(matcher, stop_tokens, None)
            matcher.consume_token(token)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        if matcher.is_error():
            reason = matcher.get_error().partition("\n")[0]
            raise GrammarError(_DEAD_END if reason == "NoExtensionBias" else reason)
        # The mask would skip such a byte, and allow the text after it.
        if unknown := matcher.compute_ff_bytes().translate(None, known_bytes):
            raise GrammarError(f"{_DEAD_END}, for none has the byte {unknown[0]:#04x}")
        # The tokenizer can know more tokens than the model has logits for.
        allowed = bits[: (self._vocab_size + 31) // 32].copy()
        if bits[tokenizer.eos_token // 32] >> tokenizer.eos_token % 32 & 1:
            for token in stop_tokens:
                allowed[token // 32] |= np.uint32(1 << token % 32)
            if not stop_tokens and not allowed.any():
                raise GrammarError(_NO_END)
        return GrammarState(matcher, stop_tokens, allowed)

    def _vocabulary(self) -> "Vocabulary":
        """Built late, since it would add half again to the time that start-up takes."""
        with self._loading:
            if self._loaded is None:
                from tokenmill_worker.sampling.grammar_vocabulary import index_vocabulary

                if isinstance(self._tokenizer, ConfigError):
                    raise GrammarError(str(self._tokenizer).rstrip("."))
                try:
                    self._loaded = index_vocabulary(self._tokenizer, self._vocab_size)
                except ValueError as error:
                    raise GrammarError(f"the model's tokenizer is unusable: {error}") from None
                self._tokenizer = ""  # Megabytes that are not needed again.
            return self._loaded
