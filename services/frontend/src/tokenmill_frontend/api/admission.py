"""Admission control: limits what requests in progress hold, so that overload leaves memory flat."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Protocol, TypeVar

from tokenmill_config import FrontendConfig
from tokenmill_frontend.api.errors import Refusal

# Tokenizing takes a hundred megabytes for each megabyte of text.
_LARGE_REQUESTS_AT_ONCE = 3


class _Sized(Protocol):
    @property
    def size(self) -> int:
        """About the bytes that the request takes on its way to an engine."""


_Result = TypeVar("_Result")
_Prepared = TypeVar("_Prepared", bound=_Sized)


class Admission:
    """Owns the frontend's queue, which all APIs share. It belongs to the event loop.

    A request that does not fit is refused with status 503. Requests that are marked `large` take
    turns at being prepared, so they delay only each other.
    """

    def __init__(self, config: FrontendConfig) -> None:
        self._choices = Quota(config.max_num_queued_reqs, "choices", "--max-num-queued-reqs")
        self._bytes = Quota(config.max_queued_bytes, "bytes for engines", "--max-queued-bytes")
        self._large = Lane(_LARGE_REQUESTS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def admit(
        self, prepare: Callable[[], _Prepared], choices: int, large: bool
    ) -> AsyncIterator[_Prepared]:
        """Prepare a request in a thread, and hold its place in the queue until the block ends."""
        with self._choices.share() as take_choices, self._bytes.share() as take_bytes:
            take_choices(choices)
            prepared = await self.in_thread(prepare, large)
            take_bytes(prepared.size)
            yield prepared

    async def in_thread(self, call: Callable[[], _Result], large: bool) -> _Result:
        return await (self._large.run(call) if large else asyncio.to_thread(call))


class Lane:
    """Runs a limited number of blocking calls at a time, which leaves threads for everyone else."""

    def __init__(self, width: int) -> None:
        self._turns = asyncio.Semaphore(width)

    async def run(self, call: Callable[[], _Result]) -> _Result:
        async with self._turns:
            work = asyncio.get_running_loop().run_in_executor(None, call)
            try:
                return await asyncio.shield(work)
            except asyncio.CancelledError:
                # A thread cannot be stopped, so the request keeps its place until the thread ends.
                with contextlib.suppress(Exception):
                    await work
                raise
            finally:
                del work  # An error's traceback would tie the request into a cycle through it.


class Quota:
    """An amount of something that requests in progress share. It belongs to the event loop."""

    def __init__(self, most: int, unit: str, flag: str) -> None:
        self._most = most
        self._unit = unit
        self._flag = flag
        self._used = 0

    @contextlib.contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes an amount or refuses. The block's end returns all of it."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            # An idle server takes even a request that is over the limit, or no retry could succeed.
            if self._used > taken and self._used + amount > self._most:
                raise Refusal(
                    503,
                    f"The queue is full: it holds {self._used} {self._unit}, and the limit is "
                    f"{self._most} ({self._flag}). Try again shortly.",
                )
            taken += amount
            self._used += amount

        try:
            yield take
        finally:
            self._used -= taken
