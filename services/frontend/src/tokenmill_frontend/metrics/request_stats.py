"""The counters and histograms that requests update as they run."""

import bisect
import itertools
import math
import time
from collections.abc import Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from tokenmill_protocol.messages import Output

# vLLM's bucket edges, since alerts select buckets by their `le` label.
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80, 160, 640, 2560),
)
_BETWEEN_TOKENS_SECONDS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10),
    *(20, 40, 80),
)
_REQUEST_SECONDS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960),
    *(1920, 7680),
)


class _Histogram:
    """A histogram without locks. prometheus_client's takes two per value, and so per token."""

    def __init__(self, name: str, text: str, edges: Sequence[float]) -> None:
        self._name, self._text = name, text
        self._edges = [*map(float, edges), math.inf]
        self._counts = [0] * len(self._edges)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._edges, value)] += 1
        self._sum += value

    def family(self, model_name: str) -> Metric:
        family = HistogramMetricFamily(self._name, self._text, labels=["model_name"])
        edges, counts = map(floatToGoString, self._edges), itertools.accumulate(self._counts)
        family.add_metric([model_name], list(zip(edges, counts, strict=True)), self._sum)
        return family


class RequestStats:
    """Totals since start-up. They are plain numbers, so that counting a token takes no lock."""

    def __init__(self, max_model_len: int) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generation_tokens = 0
        self.drafts = self.drafted_tokens = self.accepted_tokens = 0
        self.finished = dict.fromkeys(("stop", "length", "repetition", "abort", "error"), 0)
        self.histograms: list[_Histogram] = []

        def histogram(name: str, text: str, edges: Sequence[float]) -> _Histogram:
            self.histograms.append(_Histogram(f"vllm:{name}", text, edges))
            return self.histograms[-1]

        steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
        lengths = [length for length in steps if length <= max_model_len]
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_SECONDS
        )
        self.between_tokens = histogram(
            "inter_token_latency_seconds", "From one output to the next.", _BETWEEN_TOKENS_SECONDS
        )
        self.end_to_end = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_SECONDS
        )
        self.queue = histogram(
            "request_queue_time_seconds", "Waiting in the engine's queue.", _REQUEST_SECONDS
        )
        self.prefill = histogram(
            "request_prefill_time_seconds",
            "From leaving the queue to the first token.",
            _REQUEST_SECONDS,
        )
        self.decode = histogram(
            "request_decode_time_seconds", "From the first token to the last.", _REQUEST_SECONDS
        )
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", lengths)
        self.answer_length = histogram("request_generation_tokens", "Tokens in an answer.", lengths)


class RequestTimer:
    """Records the token counts and latencies of one engine request, which is one choice."""

    def __init__(self, stats: RequestStats, prompt_tokens: int, arrived: float) -> None:
        self._stats = stats
        self._prompt_tokens = prompt_tokens
        self._arrived = arrived
        self._submitted = self._first = self._latest = time.monotonic()
        self._started = False
        self._tokens = 0

    def record_output(self, tokens: int, output: Output) -> None:
        stats, now = self._stats, time.monotonic()
        if self._started:
            stats.between_tokens.observe(now - self._latest)
        else:
            self._started, self._first = True, now
            stats.prompt_tokens += self._prompt_tokens
            stats.cached_tokens += output.cached_tokens
            stats.first_token.observe(now - self._arrived)
            stats.queue.observe(output.queued_seconds)
            stats.prefill.observe(max(0.0, now - self._submitted - output.queued_seconds))
        self._latest = now
        self._tokens += tokens
        stats.generation_tokens += tokens
        if output.drafted:
            stats.drafts += 1
            stats.drafted_tokens += output.drafted
            stats.accepted_tokens += len(output.tokens) - 1

    def record_finish(self, reason: str) -> None:
        stats = self._stats
        stats.finished[reason] += 1
        if reason not in ("abort", "error"):
            stats.end_to_end.observe(self._latest - self._arrived)
            stats.decode.observe(self._latest - self._first)
            stats.prompt_length.observe(self._prompt_tokens)
            stats.answer_length.observe(self._tokens)
