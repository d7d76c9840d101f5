"""Runs a prepared request for a client: with its tenant's cache, its stream interval and usage."""

import dataclasses
import hmac
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple, TypeVar

import msgspec

from tokenmill_frontend.generation.generator import Generator, PreparedRequest
from tokenmill_frontend.generation.output_processor import Delta
from tokenmill_protocol.adapters import Adapter

_Update = TypeVar("_Update")


class RunOptions(NamedTuple):
    arrived: float
    """When the request came, by `time.monotonic`."""
    adapter: Adapter | None = None
    tenant: bytes | None = None
    """A secret. A request shares cached prefixes only with requests that have the same one."""


class Usage(msgspec.Struct, gc=False):
    """Counts of tokens. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    output_tokens: int


async def stream(
    generator: Generator,
    prepared: PreparedRequest,
    options: RunOptions,
    convert: Callable[[Delta, Usage], _Update],
) -> AsyncGenerator[list[_Update], None]:
    """Run a request, and yield the deltas that are ready, in batches. Closing it aborts it.

    Each delta goes through `convert`, with the usage of the whole request up to that delta.
    """
    if options.tenant is not None:
        prepared = _salted(prepared, options.tenant)
    n, interval = prepared.params.n, prepared.params.stream_interval
    throttle = _Throttle(interval) if interval else None
    prompt_tokens = sum(len(request.prompt) for request in prepared.requests[::n])
    cached_tokens = output_tokens = 0
    with generator.start(prepared, options.arrived, options.adapter) as running:
        async for deltas in running:
            updates = []
            for delta in throttle.due(deltas) if throttle else deltas:
                if delta.first and delta.index % n == 0:
                    cached_tokens += delta.cached_tokens
                output_tokens += len(delta.tokens)
                updates.append(convert(delta, Usage(prompt_tokens, cached_tokens, output_tokens)))
            if updates:
                yield updates


def _salted(prepared: PreparedRequest, tenant: bytes) -> PreparedRequest:
    """Mix the tenant's secret into the salt, so that no other tenant's `cache_salt` can match."""
    salt = hmac.digest(tenant, prepared.requests[0].cache_salt.encode(), "sha256").hex()
    requests = [msgspec.structs.replace(request, cache_salt=salt) for request in prepared.requests]
    return dataclasses.replace(prepared, requests=requests)


class _Throttle:
    """Joins a choice's deltas until they have enough tokens. Its first and last never wait."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._held: dict[int, Delta] = {}

    def due(self, deltas: list[Delta]) -> list[Delta]:
        due = []
        for delta in deltas:
            if earlier := self._held.pop(delta.index, None):
                delta = earlier.followed_by(delta)
            if delta.first or delta.finish_reason or len(delta.tokens) >= self._tokens:
                due.append(delta)
            else:
                self._held[delta.index] = delta
        return due
