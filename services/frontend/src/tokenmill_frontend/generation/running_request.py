"""The choices of one request, while they run."""

import asyncio
from dataclasses import dataclass
from functools import partial
from typing import Self

from tokenmill_frontend.failures import GenerationFailed
from tokenmill_frontend.fleet.flight import Flight
from tokenmill_frontend.fleet.pool import Pool
from tokenmill_frontend.generation.output_processor import Choice, Delta
from tokenmill_frontend.metrics import Stopwatch
from tokenmill_protocol.adapters import Adapter
from tokenmill_protocol.messages import Generate, Output
from tokenmill_protocol.validation import InvalidRequest

_UNREAD_DELTAS_PER_CHOICE = 256


@dataclass(frozen=True, slots=True, eq=False)
class Strand:
    """One choice, from its engine request to its text."""

    request: Generate
    choice: Choice
    stopwatch: Stopwatch


class Generation:
    """Runs inside a `with`, whose end aborts what is left. Iterate over it for the deltas.

    Outputs are turned into text as they arrive, so stop strings and metrics never wait for a slow
    reader. The reader gets all that has gathered at once, so it catches up under load. If it
    falls far behind, the choices leave their engines, and resume when it reads again.
    """

    def __init__(self, pool: Pool, strands: list[Strand], adapter: Adapter | None) -> None:
        self._pool = pool
        self._strands = strands
        self._adapter = adapter
        self._running: dict[Strand, Flight] = {}
        self._deltas: list[Delta] = []
        self._most_unread = _UNREAD_DELTAS_PER_CHOICE * len(strands)
        self._failure: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        for strand in self._strands:
            flight = Flight(strand.request, partial(self._take, strand), self._fail, self._adapter)
            self._pool.submit(flight)
            self._running[strand] = flight
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_all("abort")
        # Its traceback leads back here, and that cycle would keep an unloaded adapter in memory.
        self._failure = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Delta]:
        """Raises `InvalidRequest` or `GenerationFailed` if any choice fails."""
        while not self._deltas:
            if self._failure:
                raise self._failure
            if not self._running:
                raise StopAsyncIteration
            self._news = self._loop.create_future()  # An Event would cost each token far more.
            await self._news
        deltas, self._deltas = self._deltas, []
        if len(deltas) >= self._most_unread:
            for flight in self._running.values():
                self._pool.submit(flight)
        return deltas

    def _take(self, strand: Strand, output: Output) -> None:
        self._wake()
        if output.finish in ("invalid", "error"):
            reason = output.error or "The engine gave no reason."
            own_fault = output.finish == "invalid"
            self._fail(InvalidRequest(None, reason) if own_fault else GenerationFailed(reason))
            return
        try:
            delta = strand.choice.advance(output)
        except Exception as error:  # It would end the connection that all requests share.
            self._fail(error)
            return
        self._deltas.append(delta)
        strand.stopwatch.output(len(delta.tokens), output)
        if delta.finish_reason:
            self._pool.abort([self._running.pop(strand)])  # After a stop string, it would go on.
            strand.stopwatch.finish(delta.finish_reason)
        if len(self._deltas) >= self._most_unread:
            self._pool.abort(self._running.values())

    def _wake(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    def _fail(self, failure: Exception) -> None:
        self._wake()
        self._failure = failure
        self._end_all("error")

    def _end_all(self, reason: str) -> None:
        self._pool.abort(self._running.values())
        for strand in self._running:
            strand.stopwatch.finish(reason)
        self._running.clear()
