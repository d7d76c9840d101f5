"""Measure what a 3,000-token prompt does to running streams, and to a short request behind it.

python -m tools.bench.fairness [flags of tokenmill serve]
"""

import argparse
import asyncio
import itertools
import random
import shlex
import statistics
import time

from tokenmill.client.api import Client, Server
from tools.bench.workloads import OURS, started

STREAMS = 4


async def arrivals(client: Client, prompt: int, output: int, times: list[float]) -> None:
    body = {"prompt": random.choices(range(1000, 30000), k=prompt), "max_tokens": output}
    async for _ in client.stream("/v1/completions", body | {"ignore_eos": True}):
        times.append(time.perf_counter())


async def first_token_seconds(client: Client, prompt: int) -> float:
    start, times = time.perf_counter(), []
    await arrivals(client, prompt, 1, times)
    return times[0] - start


async def measure(url: str) -> None:
    async with Server(url, None).connect() as client:
        alone = await first_token_seconds(client, 3000)
        streams = [[] for _ in range(STREAMS)]
        running = [asyncio.create_task(arrivals(client, 32, 4000, times)) for times in streams]
        while min(map(len, streams)) < 30 and not any(task.done() for task in running):
            await asyncio.sleep(0.1)
        start = time.perf_counter()
        long = asyncio.create_task(first_token_seconds(client, 3000))
        await asyncio.sleep(alone / 10)
        short, end = await first_token_seconds(client, 32), start + await long
        for task in running:
            task.cancel()
        await asyncio.wait(running)

    pairs = [pair for times in streams for pair in itertools.pairwise(times)]
    before = [late - early for early, late in pairs if late < start]
    during = [late - early for early, late in pairs if late > start and early < end]
    figures = {
        "gap between a stream's tokens before, median": statistics.median(before),
        "during the prefill, median": statistics.median(during),
        "during the prefill, longest": max(during),
        "first token of a 32-token prompt behind it": short,
        "first token of the long prompt": end - start,
        "the same with nothing else running": alone,
    }
    for name, seconds in figures.items():
        print(f"| {name} | {seconds:.2f} |")


if __name__ == "__main__":
    _, flags = argparse.ArgumentParser(description=__doc__, allow_abbrev=False).parse_known_args()
    with started(f"{OURS} {shlex.join(flags)}") as server:
        asyncio.run(measure(server.url))
