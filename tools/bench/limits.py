"""Measure what large requests cost a frontend, how fast it refuses, and how they delay others.

A real frontend and engine run over a simulated worker, with a context of 131,072 tokens and a step
of 10 ms. Another client streams throughout. Memory is read from /proc, so this needs Linux.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from tests.support import ROOT
from tests.support.fleet import Fleet, Service, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 131_072
HELLO = [{"role": "user", "content": "Hello"}]
# With `slow` its time is quadratic in the messages, and with `spin` it all but never ends.
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n"
    "{% if slow %}{% for other in messages %}{{ other['role'] }}{% endfor %}{% endif %}{% endfor %}"
    "{% for a in range(spin | default(0)) %}{% for b in range(spin) %}{% endfor %}{% endfor %}"
)
_REPEAT_SECONDS = 0.2

Body = dict[str, Any]


def words(count: int) -> list[str]:
    return [f"w{place * 7919 % 1_000_003}x" for place in range(count)]


def prose(tokens: int) -> str:
    return " The river runs past the old mill every day." * (tokens // 10)


def schema(keys: int) -> Body:
    properties = {key: {"type": "string"} for key in words(keys)}
    return {"type": "object", "properties": properties, "required": list(properties)}


def forced_tools(count: int) -> Body:
    tools = [{"function": {"name": name, "parameters": schema(5)}} for name in words(count)]
    return {"messages": HELLO, "tools": tools, "tool_choice": "required"}


SIZED: dict[str, tuple[int, Callable[[int], Body]]] = {
    "tokens of text": (12_000, lambda size: {"prompt": prose(size)}),
    "token ids": (12_000, lambda size: {"prompt": [1000] * size}),
    "messages": (200, lambda size: {"messages": HELLO * size}),
    "`n`": (64, lambda size: {"n": size}),
    "prompts": (64, lambda size: {"prompt": [prose(100)] * size}),
    "stop strings": (12, lambda size: {"stop": words(size), "max_tokens": 8}),
    "bias entries": (1000, lambda size: {"logit_bias": dict.fromkeys(range(size), 1)}),
    "allowed token ids": (4000, lambda size: {"allowed_token_ids": list(range(size))}),
    "bad words": (200, lambda size: {"bad_words": words(size)}),
    "keys of a schema": (200, lambda size: {"guided_json": schema(size)}),
    "choices of a constraint": (1000, lambda size: {"guided_choice": words(size)}),
    "words of a regex": (1000, lambda size: {"guided_regex": "|".join(words(size))}),
    "forced tools": (30, forced_tools),
    "prompt logprobs, with 20 top logprobs": (
        13_000,
        lambda size: {"prompt": [1000] * size, "prompt_logprobs": 20},
    ),
}
REFUSED: dict[str, Callable[[], Body]] = {
    "a body of 17 MiB": lambda: {"prompt": "a" * (17 << 20)},
    "14 MB of token ids": lambda: {"prompt": [10_000] * 2_000_000},
    "a million token ids": lambda: {"prompt": [10_000] * 1_000_000},
    "15 MB of text": lambda: {"prompt": prose(3_400_000)},
    "15 MB of text, to count": lambda: {"prompt": prose(3_400_000), "route": "/tokenize"},
    "JSON 500 levels deep": lambda: {"extra": json.loads("[" * 500 + "]" * 500)},
    "`n` of a million": lambda: {"n": 1_000_000},
    "100,000 prompts": lambda: {"prompt": ["a"] * 100_000},
    "2,048 copies of 100,000 tokens": lambda: {"prompt": [1000] * 100_000, "n": 2048},
    "50,000 messages": lambda: {"messages": HELLO * 50_000},
    "5,000 tools": lambda: forced_tools(5000),
    "100,000 stop strings": lambda: {"stop": words(100_000)},
    "100,000 bad words": lambda: {"bad_words": words(100_000)},
    "200,000 bias entries": lambda: {"logit_bias": dict.fromkeys(range(200_000), 1)},
    "a schema of 50,000 keys": lambda: {"guided_json": schema(50_000)},
    "a schema 110 levels deep": lambda: {"guided_json": '{"items":' * 110 + "{}" + "}" * 110},
    "500,000 choices of a constraint": lambda: {"guided_choice": words(500_000)},
    "a regex of 10 MB": lambda: {"guided_regex": "a" * 10_000_000},
    "8 million prompt logprobs": lambda: {"prompt": [1] * 100_000, "n": 4, "prompt_logprobs": 20},
    "a regex that is slow to compile": lambda: {"guided_regex": "(a|)" * 20_000},
    "a template in an endless loop": lambda: {
        "messages": HELLO,
        "chat_template_kwargs": {"spin": 100_000},
    },
    "a quadratic template, 16,000 messages": lambda: {
        "messages": HELLO * 16_000,
        "chat_template_kwargs": {"slow": True},
    },
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    added_bytes: int
    longest_gap: float


class Bench:
    def __init__(self, frontend: Service) -> None:
        self._port = frontend.port
        self._process = psutil.Process(frontend.process.pid)
        self._arrivals: list[float] = []
        threading.Thread(target=self._stream_throughout, daemon=True).start()

    def cost(self, fields: Body, *, served: bool, clients: int = 1) -> Cost:
        """Measure one request, or `clients` at once. Quick ones are repeated and averaged."""
        route = fields.get("route", f"/v1/{'chat/' * ('messages' in fields)}completions")
        body = json.dumps({"prompt": "a", "max_tokens": 1} | fields).encode()

        def ask(_: int) -> None:
            with self._post(route, body) as reply:
                start = reply.read(300)
                while reply.read(1 << 20):  # One large read would stall the streaming thread.
                    pass
            if reply.status not in ((200,) if served else (400, 413)):
                raise SystemExit(f"Unexpected status {reply.status}: {start!r}")

        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")  # Resets the peak.
        first, memory, cpu = self._next_token(), self._peak(), self._cpu()
        rounds, began = 0, time.monotonic()
        with ThreadPoolExecutor(clients) as pool:
            while (elapsed := time.monotonic() - began) < _REPEAT_SECONDS or not rounds:
                list(pool.map(ask, range(clients)))
                rounds += 1
        cpu = self._cpu() - cpu
        times = self._arrivals[first : self._next_token() + 1]
        gap = max(later - earlier for earlier, later in itertools.pairwise(times))
        return Cost(elapsed / rounds, cpu / rounds, max(0, self._peak() - memory), gap)

    @contextlib.contextmanager
    def _post(self, route: str, body: bytes) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", route, body)
            yield connection.getresponse()

    def _stream_throughout(self) -> None:
        body = json.dumps({"prompt": "a", "max_tokens": CONTEXT - 1, "stream": True}).encode()
        ending = contextlib.suppress(OSError, http.client.HTTPException)  # When the fleet stops.
        with ending, self._post("/v1/completions", body) as reply:
            while reply.read1():
                self._arrivals.append(time.monotonic())

    def _next_token(self) -> int:
        """Wait for the stream's next token, and return its index."""
        seen = len(self._arrivals)
        return wait_until(lambda: len(self._arrivals) > seen and len(self._arrivals)) - 1

    def _cpu(self) -> float:
        """The frontend's CPU seconds, with those of its running and ended child processes."""
        family = [self._process, *self._process.children()]
        return float(sum(sum(process.cpu_times()[:4]) for process in family))

    def _peak(self) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) << 10


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def table(*heads: str) -> None:
    print()
    row(*heads)
    row(*["---"] * len(heads))


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f}"


def report(bench: Bench, only: str) -> None:
    bench.cost({"guided_regex": "a"}, served=True)  # The first constraint starts a process.
    table("request", "size", "CPU ms", "at 10x", "added MiB", "at 10x", "gap at 10x, ms")
    for name, (size, make) in SIZED.items():
        if re.search(only, name):
            costs = [bench.cost(make(size * factor), served=True) for factor in (1, 10)]
            cpu = (ms(cost.cpu_seconds) for cost in costs)
            memory = (f"{cost.added_bytes / 2**20:.0f}" for cost in costs)
            row(name, f"{size:,}", *cpu, *memory, ms(costs[1].longest_gap))
    table("refused request", "ms", "CPU ms", "added MiB", "gap, ms")
    crowd = "8 clients at once, with 15 MB of text each"
    for name, build in (REFUSED | {crowd: REFUSED["15 MB of text"]}).items():
        if re.search(only, name):
            cost = bench.cost(build(), served=False, clients=8 if name == crowd else 1)
            memory_added = f"{cost.added_bytes / 2**20:.0f}"
            row(name, ms(cost.seconds), ms(cost.cpu_seconds), memory_added, ms(cost.longest_gap))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regex for the rows to measure")
    only = parser.parse_args().only
    os.environ["PYTHONPATH"] = str(ROOT)
    # Or glibc would keep what one request freed, and hide the next one's memory in it.
    os.environ["MALLOC_TRIM_THRESHOLD_"] = str(128 << 10)
    with Fleet(MODEL, "--load-format", "dummy", "--max-model-len", CONTEXT) as fleet:
        engine = fleet.engine(
            *("--distributed-executor-backend", "tools.bench.simulated_worker.SimulatedExecutor"),
            *("--hf-overrides", json.dumps({"step_seconds": 0.01})),
        )
        flags = ("--chat-template", TEMPLATE, "--shutdown-timeout", 0)
        report(Bench(fleet.frontend([engine.port], *flags).sees(1)), only)


if __name__ == "__main__":
    main()
