"""Measure what a fleet loses to killed engines, and to having more than one prefix cache."""

import argparse
import asyncio
import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import psutil
import uvloop

from tests.support.fleet import Fleet, Service, allow_many_connections
from tokenmill.client.api import ApiError, Client, Server, choices

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Real kernels and sampling over random weights, so small that two cores run 1,000 streams.
TINY = (
    *("--load-format", "dummy", "--cpu-threads", 1, "--hf-overrides"),
    '{"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, '
    '"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 4096}',
)


@dataclass
class Stream:
    prompt: list[int]
    length: int
    seed: int = 0
    events: list[dict[str, Any]] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    error: str | None = None

    async def read(self, client: Client) -> None:
        body = {"prompt": self.prompt, "max_tokens": self.length, "seed": self.seed}
        body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True}
        try:
            async for chunk in client.stream("/v1/completions", body):
                self.events += choices(chunk)
                self.arrivals.append(time.monotonic())
        except ApiError as error:
            self.error = str(error)


def random_tokens(seed: object, count: int) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 4000), k=count)


def drive(
    frontend: Service,
    conversations: Sequence[Sequence[Stream]],
    meanwhile: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Conversations run at once, and the streams of each in turn."""

    async def converse(client: Client, streams: Sequence[Stream]) -> None:
        for stream in streams:
            await stream.read(client)

    async def main() -> None:
        async with Server(frontend.url, None).connect() as client:
            beside = asyncio.ensure_future(meanwhile() if meanwhile else asyncio.sleep(0))
            await asyncio.gather(*(converse(client, streams) for streams in conversations))
            beside.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await beside

    uvloop.run(main())


def kills(arguments: argparse.Namespace) -> None:
    unharmed, interrupted = (
        [Stream(random_tokens(n, 8), arguments.tokens, n) for n in range(arguments.streams)]
        for _ in range(2)
    )
    total = arguments.streams * arguments.tokens

    def kill_in_step_with_progress() -> int:
        """Spread the kills over the first half of the tokens, since each comes a little late."""
        for kill in range(arguments.kills):
            due, victim = total / 2 * (kill + 1) / arguments.kills, None
            while victim is None:
                time.sleep(0.03)
                written = frontend.metric("vllm:generation_tokens_total") - total
                if written >= total or all(
                    s.error or len(s.events) == s.length for s in interrupted
                ):
                    return kill
                # Kill even the last engine, or it would finish the work while the other starts.
                if written >= due:
                    victim = next((each for each in engines if "Serving" in each.log()), None)
            victim.kill()
            victim.start()
            engines.append(engines.pop(engines.index(victim)))
        return int(arguments.kills)

    with Fleet(MODEL, *TINY, "--max-num-seqs", arguments.streams) as fleet:
        engines = [fleet.engine(), fleet.engine()]
        frontend = fleet.frontend([engine.port for engine in engines]).sees(2)
        drive(frontend, [[stream] for stream in unharmed])
        with ThreadPoolExecutor(1) as thread:
            killing = thread.submit(kill_in_step_with_progress)
            drive(frontend, [[stream] for stream in interrupted])
        kills_done = killing.result()
        resumes = frontend.metric("tokenmill:resumes_total")
    errors = [stream.error for stream in unharmed + interrupted if stream.error]
    changed = sum(
        a.events != b.events for a, b in zip(unharmed, interrupted, strict=True) if not b.error
    )
    print(
        f"| {len(interrupted):,} streams through {kills_done} engine kills "
        f"| {len(errors)} lost, {changed} changed, {resumes:,.0f} resumes |"
    )
    if errors or changed or kills_done < arguments.kills:
        raise SystemExit(errors[0] if errors else "An answer changed, or the kills came too late.")


def pause(arguments: argparse.Namespace) -> None:
    with Fleet(arguments.model) as fleet:
        engines = [fleet.engine(), fleet.engine()]
        frontend = fleet.frontend([engine.port for engine in engines])
        rounds = [_one_pause(frontend.sees(2), engines, n) for n in range(arguments.rounds)]
    pauses, recomputes = zip(*rounds, strict=True)
    print(
        f"| the pause after a kill, with a second engine up | {statistics.median(pauses):.2f} s "
        f"(longest {max(pauses):.2f} s), where a prefill of its 232 tokens takes "
        f"{statistics.median(recomputes):.2f} s |"
    )


def _one_pause(frontend: Service, engines: list[Service], round: int) -> tuple[float, float]:
    """Return the longest gap in a stream, and the time to first token of a prompt as long."""
    stream, fresh = Stream(random_tokens(round, 200), 64), Stream(random_tokens(~round, 232), 1)
    workers = [psutil.Process(engine.process.pid).children()[0] for engine in engines]
    before = [worker.cpu_times().user for worker in workers]

    async def kill_the_busy_one() -> None:
        while len(stream.events) < 32:
            await asyncio.sleep(0.005)
        spent = [w.cpu_times().user - then for w, then in zip(workers, before, strict=True)]
        engines[spent.index(max(spent))].process.kill()

    resumes = frontend.metric("tokenmill:resumes_total")
    drive(frontend, [[stream]], kill_the_busy_one)
    if stream.error or frontend.metric("tokenmill:resumes_total") != resumes + 1:
        raise SystemExit(stream.error or "The kill missed the stream.")
    sent = time.monotonic()
    drive(frontend, [[fresh]])
    for engine in engines:
        if engine.process.poll() is not None:
            engine.start()
    return max(b - a for a, b in itertools.pairwise(stream.arrivals)), fresh.arrivals[0] - sent


def cache(arguments: argparse.Namespace) -> None:
    one, two = (_hit_rate(engines, arguments.prefixes) for engines in (1, 2))
    print(
        f"| prefix cache hits on shared-prefix traffic | {one:.1%} with one engine, {two:.1%} with "
        f"two: {two / one:.1%} kept |"
    )


def _hit_rate(engines: int, prefixes: int) -> float:
    """Each prefix is used only five times, so random routing would keep about 77%."""
    streams = [
        Stream(random_tokens(prefix, 512) + random_tokens((prefix, use), 32), 16)
        for prefix in range(prefixes)
        for use in range(5)
    ]
    random.Random(0).shuffle(streams)
    with Fleet(MODEL, *TINY) as fleet:
        frontend = fleet.frontend([fleet.engine().port for _ in range(engines)]).sees(engines)
        drive(frontend, [streams[client::16] for client in range(16)])
        if errors := [stream.error for stream in streams if stream.error]:
            raise SystemExit(errors[0])
        hits = frontend.metric("vllm:prefix_cache_hits_total")
        return hits / frontend.metric("vllm:prefix_cache_queries_total")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run, text, defaults in (
        (
            kills,
            "Count the streams that kills lose or change.",
            {"streams": 1000, "kills": 50, "tokens": 100},
        ),
        (pause, "Time a stream's pause after a kill.", {"model": MODEL, "rounds": 5}),
        (cache, "Compare the hit rates of two engines and one.", {"prefixes": 200}),
    ):
        command = commands.add_parser(run.__name__, help=text)
        command.set_defaults(run=run)
        for name, default in defaults.items():
            command.add_argument(f"--{name}", type=type(default), default=default)
    allow_many_connections()
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
