"""Measure the tokens per second that one frontend and one engine can serve, with no model.

Both have one busy thread, so a second of CPU time is what each can spend in a second. The client
and the worker need cores too, so on a small machine the delivered rate stays below that limit.
"""

import argparse
import asyncio
import json
import math
import os
import time
from typing import NamedTuple

import psutil
import uvloop
import zmq

from tests.support import ROOT
from tests.support.fleet import Fleet, Service, allow_many_connections, wait_until
from tokenmill_protocol import sockets
from tokenmill_protocol.curve import Keys
from tokenmill_protocol.messages import Heartbeat, Ping

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFFERED = (10_000, 50_000, 100_000)
FLEET_RATES = (10_000, 50_000, 250_000)
HEADROOM = 0.7


class Result(NamedTuple):
    delivered: float
    tokens_per_read: float
    frontend: float
    engine: float
    """Like `frontend`, in tokens for each second of the process's CPU time."""


class Tally:
    tokens = reads = 0


class Reader(asyncio.Protocol):
    """It counts events and parses nothing, to leave the cores to the services."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def data_received(self, data: bytes) -> None:
        self._tally.tokens += data.count(b'"content":')
        self._tally.reads += 1


def steps_taken(engine: Service, secret: str) -> int:
    """Ask the engine itself, which can run ahead of what the frontend delivers."""
    address = f"tcp://127.0.0.1:{engine.port}"
    with zmq.Context() as context, sockets.connect_dealer(context, address, Keys(secret)) as socket:
        socket.send(sockets.encode(Ping()))
        heartbeat = sockets.to_frontend_decoder().decode(socket.recv_multipart())
    assert isinstance(heartbeat, Heartbeat)
    return heartbeat.steps


async def measure(
    frontend: Service, engine: Service, secret: str, streams: int, seconds: float
) -> Result:
    loop, tally = asyncio.get_running_loop(), Tally()
    address = ("127.0.0.1", frontend.port)
    connecting = (loop.create_connection(lambda: Reader(tally), *address) for _ in range(streams))
    connections = [connection for connection, _ in await asyncio.gather(*connecting)]
    for stream, connection in enumerate(connections):
        messages = [{"role": "user", "content": f"Tell story {stream}."}]
        body = json.dumps({"messages": messages, "stream": True, "ignore_eos": True}).encode()
        head = (
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        )
        connection.write(head % len(body) + body)

    def all_run() -> bool:
        return frontend.metric("vllm:time_to_first_token_seconds_count") == streams

    def counters() -> list[float]:
        planned = steps_taken(engine, secret) * streams
        cpu = [sum(psutil.Process(s.process.pid).cpu_times()[:2]) for s in (frontend, engine)]
        return [time.monotonic(), tally.tokens, tally.reads, planned, *cpu]

    await asyncio.to_thread(wait_until, all_run)
    await asyncio.sleep(2)
    before = counters()
    await asyncio.sleep(seconds)
    elapsed, tokens, reads, planned, *cpu = (b - a for a, b in zip(before, counters(), strict=True))
    if frontend.metric("vllm:num_requests_running") != streams:
        raise SystemExit("Some streams ended early. Lower --seconds.")
    for connection in connections:
        connection.close()
    return Result(tokens / elapsed, tokens / reads, tokens / cpu[0], planned / cpu[1])


def run(offered: int, streams: int, seconds: float) -> Result:
    with Fleet(MODEL, "--load-format", "dummy") as fleet:
        engine = fleet.engine(
            *("--distributed-executor-backend", "tools.bench.simulated_worker.SimulatedExecutor"),
            *("--hf-overrides", json.dumps({"step_seconds": streams / offered})),
            *("--max-num-seqs", streams),
        )
        frontend = fleet.frontend([engine.port]).sees(1)
        return uvloop.run(measure(frontend, engine, fleet.secret, streams, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=10)
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = str(ROOT)
    allow_many_connections()

    print(
        "| offered, tokens/s | delivered, tokens/s | tokens in each read by the client "
        "| frontend, tokens per CPU second | engine, tokens per CPU second |\n"
        "| --- | --- | --- | --- | --- |"
    )
    results = []
    for offered in OFFERED:
        results.append(r := run(offered, arguments.streams, arguments.seconds))
        print(
            f"| {offered:,} | {r.delivered:,.0f} | {r.tokens_per_read:.1f} "
            f"| {r.frontend:,.0f} | {r.engine:,.0f} |",
            flush=True,
        )
    frontends = [result.frontend for result in results]
    rates = min(frontends), max(frontends), min(result.engine for result in results)
    print(
        "\n| the fleet's tokens/s | frontends, token by token | frontends, with tokens grouped "
        "| engines, at least |\n| --- | --- | --- | --- |"
    )
    for fleet_rate in FLEET_RATES:
        counts = (math.ceil(fleet_rate / (HEADROOM * rate)) for rate in rates)
        print(f"| {fleet_rate:,} | {' | '.join(map(str, counts))} |")


if __name__ == "__main__":
    main()
