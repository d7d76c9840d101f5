"""Fixed workloads for any OpenAI-compatible server, and starting a server to run them.

Prompts are token ids and the end-of-sequence token is ignored, so every server does the same work.
"""

import contextlib
import math
import os
import random
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tests.support import ROOT
from tests.support.fleet import Service, free_port, wait_until
from tokenmill.bench.load import Run, run_load
from tokenmill.client.api import Server
from tools.bench import kernel_clock

OURS = f"{shlex.quote(sys.executable)} -m tokenmill serve --port {{port}}"
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 50, "min_p": 0}


@dataclass(frozen=True)
class Workload:
    requests: int
    at_once: int
    prompt: tuple[int, int]
    output: tuple[int, int]
    shared_prefix: int = 0
    fields: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})
    counted: str = "completion_tokens"


WORKLOADS = {
    "single": Workload(3, 1, (32, 32), (128, 128)),
    "chat": Workload(48, 16, (32, 224), (64, 192), fields=SAMPLED),
    "rag": Workload(32, 16, (32, 64), (48, 80), shared_prefix=1536),
    "long": Workload(2, 1, (3000, 3000), (8, 8), counted="prompt_tokens"),
}
WARM_UP = Workload(4, 4, (24, 48), (8, 8), fields=SAMPLED)


@dataclass(frozen=True)
class Running:
    url: str
    ready_seconds: float
    process: psutil.Process

    def memory_gib(self) -> float:
        """The proportional set size of all its processes."""
        family = [self.process, *self.process.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in family) / 2**30


@contextlib.contextmanager
def started(command: str, variables: dict[str, str] | None = None) -> Iterator[Running]:
    port, environment = free_port(), os.environ | (variables or {})
    words = shlex.split(command.replace("{port}", str(port)))
    with tempfile.NamedTemporaryFile() as log:
        start = time.perf_counter()
        server = Service(words, Path(log.name), port, start_new_session=True, env=environment)
        process = server.process
        try:
            wait_until(lambda: server.health() == 200 or process.poll() is not None, math.inf)
            if process.returncode is not None:
                sys.exit(f"{command} did not start:\n{server.log()[-2000:]}")
            yield Running(server.url, time.perf_counter() - start, psutil.Process(process.pid))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.wait()


@contextlib.contextmanager
def clocked(flags: str) -> Iterator[tuple[Running, Any]]:
    """Start tokenmill. Yield it, and the running totals of its kernel clock."""
    executor = "tools.bench.kernel_clock.ClockedExecutor"
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(4096)
        variables = {kernel_clock.VARIABLE: file.name, "PYTHONPATH": str(ROOT)}
        with started(
            f"{OURS} {flags} --distributed-executor-backend {executor}", variables
        ) as server:
            yield server, kernel_clock.open_totals(file.name)


async def drive(url: str, work: Workload) -> Run:
    # The same lengths for every server, but new tokens, so that no run hits an earlier one's cache.
    lengths, vocabulary = random.Random(0), range(1000, 30000)
    prefix = random.choices(vocabulary, k=work.shared_prefix)
    async with Server(url, None).connect() as client:
        model = await client.first_model()
        bodies = [
            {
                "model": model,
                "prompt": prefix + random.choices(vocabulary, k=lengths.randint(*work.prompt)),
                "max_tokens": lengths.randint(*work.output),
                "ignore_eos": True,
                "stream_options": {"include_usage": True},
                **work.fields,
            }
            for _ in range(work.requests)
        ]
        schedule = [(0.0, body) for body in bodies]
        run = await run_load(client, "/v1/completions", schedule, work.at_once, progress=False)
    asked, got = sum(b["max_tokens"] for b in bodies), sum(r.output_tokens for r in run.replies)
    if got != asked:
        sys.exit(f"{url} gave {got} of {asked} tokens. {' '.join(set(run.errors))}")
    return run
