"""An engine that has welcomed this frontend, and the requests that it runs for it."""

from collections.abc import Iterable

from tokenmill_frontend.fleet.connection import Connection
from tokenmill_frontend.fleet.flight import Flight
from tokenmill_frontend.fleet.shipping import Shipping
from tokenmill_protocol.messages import Abort, Beat, Output, Welcome


class Link:
    def __init__(self, address: str, connection: Connection, welcome: Welcome) -> None:
        self.address = address
        self.name = welcome.name or welcome.boot_id
        self.model = welcome.model
        self.beat = Beat(welcome.boot_id, 0, 0, 0, 0.0, 0, 0, 0)
        """The engine's latest report."""
        self.flights: dict[int, Flight] = {}
        """By attempt, so the stale tokens of an earlier one match nothing."""
        self.adapters = Shipping(connection, welcome.model.lora)
        self._connection = connection

    @property
    def load(self) -> int:
        """Our own requests are counted here, since a burst is routed before any report of it."""
        beat = self.beat
        others = beat.running + beat.waiting - beat.your_running - beat.your_waiting
        return others + len(self.flights)

    def continues(self, flight: Flight) -> bool:
        """Whether it would give the rest of the answer that the flight has begun."""
        if flight.adapter and not self.adapters.fits(flight.adapter):
            return False
        return not flight.delivered or (
            flight.fingerprint == self.model.fingerprint and self.fits(flight)
        )

    def fits(self, flight: Flight) -> bool:
        return len(flight.request.prompt) + flight.request.max_tokens <= self.model.max_model_len

    def start(self, flight: Flight, attempt: int) -> None:
        flight.attempt, flight.fingerprint = attempt, self.model.fingerprint
        self.flights[attempt] = flight
        if flight.adapter:
            self.adapters.send(flight.adapter)
        self._connection.send(flight.message())

    def abort(self, flights: Iterable[Flight]) -> None:
        """Those of them that run here."""
        if ids := [f.attempt for f in flights if self.flights.pop(f.attempt, None)]:
            self._connection.send(Abort(ids))

    def deliver(self, outputs: list[Output]) -> None:
        flights = self.flights
        for output in outputs:
            if flight := flights.get(output.id):
                flight.delivered += output.tokens
                if output.finish:
                    del flights[output.id]
                flight.deliver(output)
