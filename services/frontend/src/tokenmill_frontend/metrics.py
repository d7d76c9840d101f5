"""Counts and timings, under the names that vLLM's dashboards and autoscalers read.

A frontend counts only what is its own, so sums over frontends are the fleet's.
"""

import asyncio
import bisect
import itertools
import logging
import math
import re
import time
from collections.abc import Iterator, Sequence
from urllib.parse import quote

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tokenmill_config import CacheConfig, metric_labels
from tokenmill_frontend.fleet.pool import Pool
from tokenmill_frontend.lora.catalog import Catalog
from tokenmill_protocol.messages import ModelFacts, Output

_log = logging.getLogger(__name__)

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
# Routers split a list of adapters at commas and strip spaces, and some readers split lines widely.
_UNSAFE_IN_LIST = re.compile(r"[,%\s\x00-\x1f\x7f-\x9f]")


class _Histogram:
    """The library's own takes two locks for each value, and here every token is one."""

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


class Metrics(Collector):
    """Totals are plain integers, read at scrape time, so that a token takes no lock for them."""

    def __init__(
        self, model_name: str, cache: CacheConfig, model: ModelFacts, pool: Pool, adapters: Catalog
    ) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generation_tokens = 0
        self.drafts = self.drafted_tokens = self.accepted_tokens = 0
        self.finished = dict.fromkeys(("stop", "length", "repetition", "abort", "error"), 0)
        self._model_name = model_name
        self._pool = pool
        self._adapters = adapters
        self._cache_labels = metric_labels(cache) | {
            "model_name": model_name,
            "block_size": str(model.block_size),
            "num_gpu_blocks": str(model.num_blocks),
        }
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._histograms: list[_Histogram] = []

        def histogram(name: str, text: str, edges: Sequence[float]) -> _Histogram:
            self._histograms.append(_Histogram(f"vllm:{name}", text, edges))
            return self._histograms[-1]

        steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
        lengths = [length for length in steps if length <= model.max_model_len]
        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN_SECONDS
        )
        self.between_tokens = histogram(
            "inter_token_latency_seconds", "Between outputs.", _BETWEEN_TOKENS_SECONDS
        )
        self.end_to_end = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST_SECONDS
        )
        self.queue = histogram(
            "request_queue_time_seconds", "Waiting in the engine's queue.", _REQUEST_SECONDS
        )
        self.prefill = histogram(
            "request_prefill_time_seconds", "From the queue to the first token.", _REQUEST_SECONDS
        )
        self.decode = histogram(
            "request_decode_time_seconds", "From the first token to the last.", _REQUEST_SECONDS
        )
        self.prompt_length = histogram("request_prompt_tokens", "Tokens in a prompt.", lengths)
        self.answer_length = histogram("request_generation_tokens", "Tokens in an answer.", lengths)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        pool = self._pool
        running, waiting, kv_usage = self._load()
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, text, value in (
            (gauge, "vllm:num_requests_running", "Requests that run.", running),
            (gauge, "vllm:num_requests_waiting", "Requests that wait to run.", waiting),
            (gauge, "vllm:kv_cache_usage_perc", "The share of KV blocks held, to 1.", kv_usage),
            (counter, "vllm:prompt_tokens", "Prompt tokens read.", self.prompt_tokens),
            (counter, "vllm:generation_tokens", "Tokens generated.", self.generation_tokens),
            (counter, "vllm:num_preemptions", "Requests put back in the queue.", pool.preemptions),
            (counter, "vllm:prefix_cache_queries", "Tokens looked up.", self.prompt_tokens),
            (counter, "vllm:prefix_cache_hits", "Tokens found in the cache.", self.cached_tokens),
            (counter, "vllm:spec_decode_num_drafts", "Guesses checked.", self.drafts),
            (counter, "vllm:spec_decode_num_draft_tokens", "Tokens in them.", self.drafted_tokens),
            (counter, "vllm:spec_decode_num_accepted_tokens", "Right ones.", self.accepted_tokens),
            (gauge, "tokenmill:engines", "Engines that take requests.", len(pool.serving)),
            (counter, "tokenmill:resumes", "Requests moved off an engine.", pool.resumes),
            (
                counter,
                "tokenmill:dropped",
                "Messages and peers that engines refused.",
                pool.dropped,
            ),
        ):
            family = kind(name, text, labels=["model_name"])
            family.add_metric([self._model_name], value)
            yield family
        finished = counter(
            "vllm:request_success", "Requests that ended.", labels=["model_name", "finished_reason"]
        )
        for reason, count in self.finished.items():
            finished.add_metric([self._model_name, reason], count)
        yield finished
        info = gauge("vllm:cache_config_info", "The KV cache.", labels=list(self._cache_labels))
        info.add_metric(list(self._cache_labels.values()), 1)
        yield info
        for histogram in self._histograms:
            yield histogram.family(self._model_name)
        if slots := [link.model.lora.slots for link in pool.links.values() if link.model.lora]:
            yield self._adapters_in_use(min(slots))

    def _adapters_in_use(self, slots: int) -> Metric:
        """A request counts as waiting until its first token."""
        sent = [flight for link in self._pool.links.values() for flight in link.flights.values()]
        running = {flight.adapter for flight in sent if flight.delivered}
        waiting = {flight.adapter for flight in sent if not flight.delivered}
        waiting.update(flight.adapter for flight in self._pool.waiting)
        labels = {"model_name": self._model_name, "max_lora": str(slots)}
        for state, used in (("running", running), ("waiting", waiting)):
            labels[f"{state}_lora_adapters"] = ",".join(
                _UNSAFE_IN_LIST.sub(lambda unsafe: quote(unsafe[0]), name)
                for name, entry in self._adapters.entries.items()
                if entry.adapter in used
            )
        info = GaugeMetricFamily("vllm:lora_requests_info", "Adapters in use.", labels=list(labels))
        info.add_metric(list(labels.values()), time.time())  # Routers take the newest sample.
        return info

    def _load(self) -> tuple[int, int, float]:
        """This frontend's running and waiting requests, and the engines' mean KV usage."""
        beats = [link.beat for link in self._pool.links.values()]
        return (
            sum(beat.your_running for beat in beats),
            sum(beat.your_waiting for beat in beats) + len(self._pool.waiting),
            sum(beat.kv_usage for beat in beats) / max(len(beats), 1),
        )

    async def log_periodically(self, seconds: float = 10.0) -> None:
        """One line for each period in which there was work, until cancelled."""
        while True:
            began, read, written = time.monotonic(), self.prompt_tokens, self.generation_tokens
            await asyncio.sleep(seconds)
            read, written = self.prompt_tokens - read, self.generation_tokens - written
            (running, waiting, kv_usage), elapsed = self._load(), time.monotonic() - began
            beats = [link.beat for link in self._pool.links.values()]
            hits, queries = sum(b.prefix_hits for b in beats), sum(b.prefix_queries for b in beats)
            if read or written or running or waiting:
                _log.info(
                    "Prompt %.1f tokens/s, generation %.1f tokens/s, %d running, %d waiting, "
                    "KV cache %.1f%% used, prefix cache %.1f%% hits",
                    read / elapsed,
                    written / elapsed,
                    running,
                    waiting,
                    100 * kv_usage,
                    100 * hits / max(queries, 1),
                )


class Stopwatch:
    """Records one choice's progress."""

    def __init__(self, metrics: Metrics, prompt_tokens: int, arrived: float) -> None:
        self._metrics = metrics
        self._prompt_tokens = prompt_tokens
        self._arrived = arrived
        self._submitted = self._first = self._latest = time.monotonic()
        self._started = False
        self._tokens = 0

    def output(self, tokens: int, output: Output) -> None:
        metrics, now = self._metrics, time.monotonic()
        if self._started:
            metrics.between_tokens.observe(now - self._latest)
        else:
            self._started, self._first = True, now
            metrics.prompt_tokens += self._prompt_tokens
            metrics.cached_tokens += output.cached_tokens
            metrics.first_token.observe(now - self._arrived)
            metrics.queue.observe(output.queued_seconds)
            metrics.prefill.observe(max(0.0, now - self._submitted - output.queued_seconds))
        self._latest = now
        self._tokens += tokens
        metrics.generation_tokens += tokens
        if output.drafted:
            metrics.drafts += 1
            metrics.drafted_tokens += output.drafted
            metrics.accepted_tokens += len(output.tokens) - 1

    def finish(self, reason: str) -> None:
        metrics = self._metrics
        metrics.finished[reason] += 1
        if reason not in ("abort", "error"):
            metrics.end_to_end.observe(self._latest - self._arrived)
            metrics.decode.observe(self._latest - self._first)
            metrics.prompt_length.observe(self._prompt_tokens)
            metrics.answer_length.observe(self._tokens)
