"""Structured outputs: the mask of tokens that each sequence's grammar allows next."""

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
from tokenmill_worker.ops.arrays import Bitmask

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from tokenmill_worker.sampling.grammar_vocabulary import Vocabulary

_COMPILER_THREADS = 8
_THREADS_PER_GRAMMAR = 2
# The vocabulary is indexed after this much idle time, which a first request seldom takes to come.
_IDLE_MILLISECONDS = 5000
_DEAD_END = "no token of this model can write what must follow"
_NO_END = "the model names no end-of-sequence token to end it with; give stop_token_ids"


class GrammarError(Exception):
    """A grammar cannot be enforced. It fails one request, and the message goes to the client."""


class GrammarState(NamedTuple):
    matcher: "LLMatcher"
    stop_tokens: Sequence[int]
    allowed: Bitmask | None
    """None after a stop token. A request that ignores its stop tokens then goes on freely."""


@dataclass
class _Queue:
    """The compilations of one grammar that are waiting, and the number that are running."""

    waiting: deque[tuple[Future[GrammarState], Callable[[], GrammarState]]] = field(
        default_factory=deque
    )
    threads: int = 0


class _Compilers:
    """Threads that compile grammars. Equal grammars queue, so one request never takes them all.

    Each sequence's grammar is compiled anew. Matchers made by `deep_copy` would share a lexer, and
    so its limits and its lock, which `consume_token` waits for while holding the GIL.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS, "grammar-start")
        self._lock = threading.Lock()
        self._queues: dict[str, _Queue] = {}

    def submit(self, grammar: str, work: Callable[[], GrammarState]) -> Future[GrammarState]:
        future: Future[GrammarState] = Future()
        with self._lock:
            queue = self._queues.setdefault(grammar, _Queue())
            if queue.threads < _THREADS_PER_GRAMMAR:
                queue.threads += 1
                self._threads.submit(self._run, grammar, future, work)
            else:
                queue.waiting.append((future, work))
        return future

    def _run(
        self, grammar: str, future: Future[GrammarState], work: Callable[[], GrammarState]
    ) -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # A panic in Rust is no `Exception`.
            future.set_exception(error)
        with self._lock:
            queue = self._queues[grammar]
            if queue.waiting:
                with contextlib.suppress(RuntimeError):  # The process is exiting.
                    self._threads.submit(self._run, grammar, *queue.waiting.popleft())
            elif queue.threads > 1:
                queue.threads -= 1
            else:
                del self._queues[grammar]


class Grammars:
    """Owns the indexed vocabulary, and the threads that compile and advance grammars.

    No grammar runs on the step's thread, so a slow one delays only its own sequence.
    """

    def __init__(self, tokenizer: str | ConfigError, vocab_size: int) -> None:
        """`tokenizer` is the tokenizer's JSON, or the error that kept it from being read."""
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        # llguidance recurses through a grammar's rules. Frontends try each on half this stack.
        threading.stack_size(64 << 20)
        # Two pools, so that a slow compilation does not delay the grammars that are running.
        self._compilers = _Compilers()
        self._threads = ThreadPoolExecutor(8, "grammar")
        self._loading = threading.Lock()
        self._loaded: Vocabulary | None = None
        self._indexing: Future[Vocabulary] | None = None

    def preload(self) -> None:
        """Index the vocabulary now. Doing so holds the GIL, which later would pause all decodes."""
        try:
            self._vocabulary()
        except GrammarError as error:
            raise ConfigError(f"--preload-grammars cannot be used: {error}.") from None

    def index_if_idle(self, wait_for_work: Callable[[int], object]) -> None:
        """Index the vocabulary in the background, unless work arrives within a few seconds.

        `wait_for_work` waits for a number of milliseconds, and says whether any work came. If the
        indexing fails, the first grammar tries again and reports the error.
        """
        if not (self._indexing or self._loaded or wait_for_work(_IDLE_MILLISECONDS)):
            self._indexing = self._threads.submit(self._vocabulary)

    def start(
        self, grammar: str, output: Sequence[int], stop_tokens: Sequence[int]
    ) -> Future[GrammarState]:
        """Compile a grammar, and feed it the tokens that the sequence has already generated."""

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
        """Index the vocabulary on first use. Doing so at start-up would make that 50% longer."""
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
