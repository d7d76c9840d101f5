"""The engines that are up, and where each request runs. A request outlives any one of them."""

import asyncio
import itertools
import time
from collections.abc import Collection

from tokenmill_frontend.failures import CrashesEngines, GenerationFailed, NoEngine
from tokenmill_frontend.fleet.flight import Flight
from tokenmill_frontend.fleet.link import Link
from tokenmill_frontend.fleet.routing import choose
from tokenmill_protocol.messages import Beat, Farewell, ModelFacts

_EXPIRY_SECONDS = 0.25


class Pool:
    def __init__(self, wait_seconds: float) -> None:
        self.links: dict[str, Link] = {}
        """By the engine's boot id."""
        self.waiting: dict[Flight, None] = {}
        """Those that no engine can run just now, oldest first."""
        self.first_model: asyncio.Future[ModelFacts] = asyncio.get_running_loop().create_future()
        self.closed = asyncio.Event()
        self.preemptions = self.dropped = self.resumes = 0
        self._wait_seconds = wait_seconds
        self._refusal, self._refuses_begun = "", False
        self._attempts = itertools.count()

    @property
    def serving(self) -> list[Link]:
        links = () if self.closed.is_set() else self.links.values()
        return [link for link in links if not link.beat.draining]

    def submit(self, flight: Flight) -> None:
        if self.closed.is_set():
            raise GenerationFailed("The frontend has left its engines.")
        self._place(flight)

    def abort(self, flights: Collection[Flight]) -> None:
        """Stop those that still run. Nothing more is delivered for them."""
        for flight in flights:
            self.waiting.pop(flight, None)
        for link in self.links.values():
            link.abort(flights)

    def join(self, link: Link) -> None:
        self.links[link.beat.boot_id] = link
        if not self.first_model.done():
            self.first_model.set_result(link.model)
        for flight in list(self.waiting):
            self._place(flight)
        for other in self.links.values():
            if other.beat.draining:
                self._hand_over(other)

    def report(self, link: Link, beat: Beat) -> None:
        began_draining, link.beat = beat.draining and not link.beat.draining, beat
        self.preemptions += beat.new_preemptions
        self.dropped += beat.new_dropped
        link.adapters.drop_unused()
        if began_draining:
            self._hand_over(link)

    def leave(self, link: Link, farewell: Farewell | None, alone: int | None) -> None:
        """Move a lost engine's requests, but for one that is found to have killed it."""
        del self.links[link.beat.boot_id]
        suspects = set(farewell.suspects if farewell else ())
        guilty = []
        # The one that was alone goes last. Otherwise, in a run of kills from outside, whichever
        # request is first in line would be the one at work each time, and take the blame.
        for attempt, flight in sorted(link.flights.items(), key=lambda item: item[0] == alone):
            strikes, delivered = flight.strikes, len(flight.delivered)
            judge = strikes.crashed if farewell else strikes.vanished
            if (not farewell or attempt in suspects) and judge(delivered, alone=attempt == alone):
                guilty.append(flight)
            else:
                self.resumes += 1
                self._place(flight)
        # Last, because a failure aborts the request's other choices, wherever they now are.
        for flight in guilty:
            flight.fail(CrashesEngines("This request crashes the engines that run it."))

    def refuse(self, reason: str, *, begun_too: bool) -> None:
        """Say why no engine has the model, or "" once one may. Requests then need not wait.

        Answers that have begun do still wait, unless `begun_too`.
        """
        self._refusal, self._refuses_begun = reason, begun_too

    async def expire_waiting(self) -> None:
        """Until cancelled."""
        while True:
            await asyncio.sleep(_EXPIRY_SECONDS)
            now = time.monotonic()
            for flight in [flight for flight in self.waiting if self._is_due(flight, now)]:
                if flight not in self.waiting:  # Another choice of its request has just failed.
                    continue
                del self.waiting[flight]
                flight.fail(NoEngine(self._refusal or self._why_expired(flight)))

    def close(self) -> None:
        self.closed.set()
        flights = [*self.waiting, *(f for k in self.links.values() for f in k.flights.values())]
        self.abort(flights)
        for flight in flights:
            flight.fail(GenerationFailed("The frontend has left its engines."))

    def _is_due(self, flight: Flight, now: float) -> bool:
        refused = bool(self._refusal) and (self._refuses_begun or not flight.delivered)
        return refused or flight.deadline <= now

    def _why_expired(self, flight: Flight) -> str:
        which = "that gives the same answers " if self.serving else ""
        if self.serving and flight.adapter and not flight.delivered:
            which = "that can take the adapter "
        return f"No engine {which}came up within {self._wait_seconds:g} s (--engine-wait-timeout)."

    def _candidates(self, flight: Flight) -> list[Link]:
        links = [link for link in self.serving if link.continues(flight)]
        # If a new request fits none, any of them will tell the client its limit.
        return [link for link in links if link.fits(flight)] or links

    def _place(self, flight: Flight) -> None:
        if links := self._candidates(flight):
            self.waiting.pop(flight, None)
            choose(links, flight.request).start(flight, next(self._attempts))
        elif flight not in self.waiting:
            self.waiting[flight] = None
            flight.deadline = time.monotonic() + self._wait_seconds

    def _hand_over(self, link: Link) -> None:
        """What no other engine can continue stays, and has the engine's grace to finish."""
        moving = [flight for flight in link.flights.values() if self._candidates(flight)]
        link.abort(moving)
        self.resumes += len(moving)
        for flight in moving:
            self._place(flight)
