"""One request's traffic with its client, straight over ASGI."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Sequence
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from tokenmill_frontend.api.errors import Refusal
from tokenmill_frontend.api.openai.errors import error_reply
from tokenmill_frontend.failures import CrashesEngines
from tokenmill_frontend.http._slices import in_slices, json_parts

_log = logging.getLogger(__name__)

_encode = msgspec.json.Encoder().encode

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_ERROR_HEADERS = {
    401: ((b"www-authenticate", b"Bearer"),),
    503: ((b"retry-after", b"1"),),
}


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.large = False
        """Whether the body is, once it has been read."""
        self.key = b""
        """The API key, once it has been checked."""
        self._request = Request(scope, receive)
        self._receive = receive
        self._send = send
        self._writes = 0
        """Counts the start and the end of each write, so it is odd during one."""

    @property
    def headers(self) -> Headers:
        return self._request.headers

    async def read_body(
        self, most: int, on_part: Callable[[int], None], patience_seconds: float = 300.0
    ) -> bytes:
        """`on_part` is told each part's size. Raises `ClientDisconnect` if the client leaves."""
        size, parts = int(self.headers.get("content-length", 0)), []
        if size <= most:
            size = 0
            try:
                async with asyncio.timeout(patience_seconds):
                    async for part in self._request.stream():
                        if (size := size + len(part)) > most:
                            break
                        if part:
                            on_part(len(part))
                            parts.append(part)
            except TimeoutError:
                late = f"The body did not arrive within {patience_seconds:g} s. Send it again."
                raise Refusal(408, late) from None
        if size > most:
            raise Refusal(
                413,
                f"The body has at least {size} bytes, and the limit is {most}. "
                "Split the request, or raise --max-body-bytes.",
            )
        return b"".join(parts)

    async def while_attended(
        self, work: Coroutine[Any, Any, None], patience_seconds: float = 60.0
    ) -> None:
        """Do the work, but cancel it if the client leaves or leaves a write waiting too long."""
        working = asyncio.create_task(work)
        leaving = asyncio.create_task(self._departure())
        try:
            while True:
                writes = self._writes
                await asyncio.wait(
                    (working, leaving), timeout=patience_seconds, return_when="FIRST_COMPLETED"
                )
                if working.done() or leaving.done():
                    break
                if writes == self._writes and writes % 2:
                    _log.warning("A client stopped reading, so its request is aborted.")
                    break
        finally:
            leaving.cancel()
            working.cancel()
            await asyncio.wait((working,))
        try:
            if not working.cancelled():
                working.result()
        finally:
            del working  # Or a refused request would stay, in a cycle, until the next collection.

    async def send_bytes(
        self,
        body: bytes,
        content_type: str,
        status: int = 200,
        headers: Sequence[tuple[bytes, bytes]] = (),
    ) -> None:
        await self._write(_start(status, (*_described(content_type, len(body)), *headers)))
        await self._write({"type": "http.response.body", "body": body})

    async def send_json(self, reply: object, *, sliced: bool = False) -> None:
        """`sliced` is slower, but lets other streams flow while a huge reply is sent."""
        if not sliced:
            await self.send_bytes(_encode(reply), "application/json")
            return
        slices = deque([piece async for piece in in_slices(json_parts(reply))])
        await self._write(_start(200, _described("application/json", sum(map(len, slices)))))
        while slices:
            await self._write(_more(slices.popleft()))
            await asyncio.sleep(0)
        await self._write({"type": "http.response.body", "body": b""})

    async def send_error(
        self, error: Exception, headers: Sequence[tuple[bytes, bytes]] = ()
    ) -> None:
        reply = error_reply(error)
        status = reply.error.code
        headers = (*_ERROR_HEADERS.get(status, ()), *headers)
        if isinstance(error, CrashesEngines):  # OpenAI's clients retry a 500 unless told not to.
            headers += ((b"x-should-retry", b"false"),)
        await self.send_bytes(_encode(reply), "application/json", status, headers)

    async def send_events(
        self, batches: AsyncGenerator[Sequence[object], None], *, sliced: bool = False
    ) -> None:
        """The status waits for the first batch, so that a refusal can still be one."""

        def send(batch: Sequence[object]) -> Coroutine[Any, Any, None]:
            return self._write_sliced(batch) if sliced else self._write(_more(_events(batch)))

        async with contextlib.aclosing(batches):
            batch = await anext(batches)
            await self._write(_start(200, _STREAM_HEADERS))
            last = b"data: [DONE]\n\n"
            try:
                await send(batch)
                async for batch in batches:
                    await send(batch)
            except Exception as error:
                last = _events([error_reply(error)]) + last
        await self._write({"type": "http.response.body", "body": last})

    async def _write_sliced(self, batch: Sequence[object]) -> None:
        async for piece in in_slices(_event_parts(batch)):
            await self._write(_more(_on_one_line(piece)))

    async def _write(self, message: Message) -> None:
        self._writes += 1
        await self._send(message)
        self._writes += 1

    async def _departure(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass


def _start(status: int, headers: Sequence[tuple[bytes, bytes]]) -> Message:
    return {"type": "http.response.start", "status": status, "headers": list(headers)}


def _described(content_type: str, length: int) -> list[tuple[bytes, bytes]]:
    return [(b"content-type", content_type.encode()), (b"content-length", b"%d" % length)]


def _more(body: bytes) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": True}


def _events(batch: Sequence[object]) -> bytes:
    return _on_one_line(b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in batch]))


def _event_parts(batch: Sequence[object]) -> Iterator[bytes]:
    for chunk in batch:
        yield b"data: "
        yield from json_parts(chunk)
        yield b"\n\n"


def _on_one_line(events: bytes) -> bytes:
    if events.isascii():
        return events
    # JSON lets these stand unescaped, but some clients take them for the end of a line.
    for separator in "\x85\u2028\u2029":
        events = events.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return events
