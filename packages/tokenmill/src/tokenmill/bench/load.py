"""Sending requests on a schedule, and timing their replies."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

from tokenmill.client.api import ApiError, Client, choices, reasoning_of, text_of


@dataclass(frozen=True)
class Reply:
    """Times are in seconds since the request was sent."""

    arrivals: Sequence[float]
    """When each chunk with output arrived."""
    end: float
    usage: Mapping[str, int] | None

    @property
    def output_tokens(self) -> int:
        return self.usage["completion_tokens"] if self.usage else len(self.arrivals)


@dataclass(frozen=True)
class Run:
    seconds: float
    replies: Sequence[Reply]
    errors: Sequence[str]


async def send(client: Client, path: str, body: Mapping[str, Any]) -> Reply:
    start = time.perf_counter()
    arrivals, usage = [], None
    async for chunk in client.stream(path, body):
        usage = chunk.get("usage") or usage
        if any(map(_has_output, choices(chunk))):
            arrivals.append(time.perf_counter() - start)
    return Reply(arrivals, time.perf_counter() - start, usage)


async def run_load(
    client: Client,
    path: str,
    schedule: Sequence[tuple[float, Mapping[str, Any]]],
    concurrency: int | None,
    *,
    progress: bool,
) -> Run:
    """Send each request at its time, or as soon after it as fewer than `concurrency` are open."""
    slots = asyncio.Semaphore(concurrency or len(schedule))
    replies, errors = [], []

    async def attempt(body: Mapping[str, Any]) -> None:
        async with slots:
            try:
                replies.append(await send(client, path, body))
            except ApiError as error:
                errors.append(str(error))
        bar.update()

    with tqdm(
        total=len(schedule), unit="req", leave=False, disable=None if progress else True
    ) as bar:
        start = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for due, body in schedule:
                await asyncio.sleep(start + due - time.perf_counter())
                tasks.create_task(attempt(body))
        return Run(time.perf_counter() - start, replies, errors)


def _has_output(choice: Mapping[str, Any]) -> bool:
    """A chat's opening chunk names only the role, and is sent before any token exists."""
    calls = (choice.get("delta") or {}).get("tool_calls")
    return bool(text_of(choice) or reasoning_of(choice) or calls)
