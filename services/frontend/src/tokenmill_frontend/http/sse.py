"""Encodes server-sent events."""

from collections.abc import AsyncIterator, Iterator, Sequence

import msgspec

from tokenmill_frontend.api.dialect import Dialect
from tokenmill_frontend.http.json_slices import in_slices, json_parts

HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)

_encode = msgspec.json.Encoder().encode


def encode_events(events: Sequence[object], dialect: Dialect) -> bytes:
    parts: list[bytes] = []
    for event in events:
        parts += dialect.event_prefix(event), _encode(event), b"\n\n"
    return _escape_line_separators(b"".join(parts))


async def encode_in_slices(events: Sequence[object], dialect: Dialect) -> AsyncIterator[bytes]:
    """Yield the bytes of `encode_events`, and let the event loop run between the slices."""
    async for piece in in_slices(_parts(events, dialect)):
        yield _escape_line_separators(piece)


def closing_events(dialect: Dialect) -> bytes:
    return b"".join(b"data: %b\n\n" % text.encode() for text in dialect.closing_data)


def _parts(events: Sequence[object], dialect: Dialect) -> Iterator[bytes]:
    for event in events:
        yield dialect.event_prefix(event)
        yield from json_parts(event)
        yield b"\n\n"


def _escape_line_separators(events: bytes) -> bytes:
    """JSON allows Unicode's line separators unescaped, but some clients split lines at them."""
    if events.isascii():
        return events
    for separator in "\x85\u2028\u2029":
        events = events.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return events
