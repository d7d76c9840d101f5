"""One connection to an engine. Reconnecting opens a new socket, so nothing stale is read."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator

import zmq
from zmq.utils.monitor import parse_monitor_message

from tokenmill_frontend.fleet.message_decoder import MessageDecoder
from tokenmill_protocol import sockets
from tokenmill_protocol.curve import Keys
from tokenmill_protocol.messages import ToEngine, ToFrontend

_TICK_SECONDS = 0.25
_MESSAGES_PER_TURN = 16


class Connection:
    """Owns the socket to one engine. Sending never blocks, and `messages` ends with the engine."""

    def __init__(self, socket: zmq.Socket[bytes], events: zmq.Socket[bytes]) -> None:
        self.end_reason = ""
        """Why `messages` ended, in words for the log."""
        self.handshake_failed = False
        """Whether it ended in the handshake, as it does when the fleet secrets differ."""
        self._socket = socket
        self._events = events
        self._woken = asyncio.Event()

    def send(self, message: ToEngine) -> None:
        with contextlib.suppress(zmq.Again):  # The peer is gone, and `messages` is about to end.
            self._socket.send(sockets.encode(message), zmq.NOBLOCK)
        # ZeroMQ's file descriptor is edge-triggered, and a send can consume a read event.
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    async def messages(self, hello: ToEngine, timeout: float) -> AsyncGenerator[ToFrontend, None]:
        """Send `hello`, then yield messages until the engine hangs up or `timeout` passes idle."""
        loop, decoder = asyncio.get_running_loop(), MessageDecoder()
        silent_ticks, next_tick = 0, loop.time()
        self.send(hello)
        while True:
            self._woken.clear()
            # Check for a hang-up first, so that all that was sent before it is still read.
            ended = self._has_ended()
            count = 0
            for frames in sockets.receive_waiting(self._socket, _MESSAGES_PER_TURN):
                count, silent_ticks = count + 1, 0
                if (message := decoder.decode(frames)) is not None:
                    yield message
            if count == _MESSAGES_PER_TURN:
                await asyncio.sleep(0)
                continue
            if ended:
                return
            # Silence is counted in ticks, so a stall of this process, however long, counts as one.
            if loop.time() >= next_tick:
                if silent_ticks * _TICK_SECONDS >= timeout:
                    self.end_reason = f"was silent for {timeout:g} s"
                    return
                silent_ticks, next_tick = silent_ticks + 1, loop.time() + _TICK_SECONDS
                loop.call_later(_TICK_SECONDS + 0.002, self.wake)
            await self._woken.wait()

    def _has_ended(self) -> bool:
        for frames in sockets.receive_waiting(self._events):
            self.end_reason = "hung up"
            self.handshake_failed |= (
                parse_monitor_message(frames)["event"] != zmq.EVENT_DISCONNECTED
            )
        return bool(self.end_reason)


@contextlib.contextmanager
def connect(
    context: zmq.Context[zmq.Socket[bytes]], address: str, keys: Keys | None
) -> Iterator[Connection]:
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        socket = stack.enter_context(sockets.open_dealer(context, address, keys))
        # With IMMEDIATE, a hang-up would discard the last unread tokens and the `Farewell`. Without
        # it, queued messages may reach a restarted engine, which ignores them until a `Hello`.
        socket.setsockopt(zmq.IMMEDIATE, 0)
        end_events = sockets.FAILED_HANDSHAKE | zmq.EVENT_DISCONNECTED
        events = stack.enter_context(sockets.monitor(socket, end_events))
        connection = Connection(socket, events)
        for source in (socket, events):
            loop.add_reader(source.fileno(), connection.wake)
            stack.callback(loop.remove_reader, source.fileno())
        socket.connect(address)
        yield connection
