"""An event loop on a thread of its own, for callers that block or already run a loop."""

import asyncio
import contextlib
import copy
import queue
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar

_T = TypeVar("_T")


class LoopThread:
    """Owns an event loop and the thread that runs it. Any thread may call any method.

    After `end` or `close`, every caller that waits for work, or submits more, gets the reason.
    """

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._unfinished: set[Future[Any]] = set()
        self._end_reasons: list[Exception] = []
        # Reentrant, since a signal handler can call `close` in the middle of anything.
        self._lock = threading.RLock()
        # A daemon, since Python joins other threads before it runs the exit hook that stops this.
        self._thread = threading.Thread(target=self._run, name="tokenmill", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Start the work on the loop. Cancelling the future cancels the work."""
        with self._lock:
            if not self._thread.is_alive():
                self._end_reasons.append(RuntimeError("An LLM cannot be used across a fork."))
            if self._end_reasons:
                work.close()
                raise self._end_reason()
            future = asyncio.run_coroutine_threadsafe(work, self.loop)
            self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def cancel(self, work: Coroutine[Any, Any, Any]) -> None:
        """Cancel work whose future was lost, because Ctrl-C interrupted `submit`."""

        def find_and_cancel() -> None:
            for task in asyncio.all_tasks():
                if task.get_coro() is work:
                    task.cancel()

        with contextlib.suppress(RuntimeError):  # The loop has closed, and cancelled everything.
            self.loop.call_soon_threadsafe(find_and_cancel)

    def result(self, future: Future[_T]) -> _T:
        """Wait for the future's result. If `end` interrupted the work, raise the reason."""
        try:
            return future.result()
        except Exception:
            # Work can also fail before it is cancelled, because work that it needs was cancelled.
            if self._end_reasons:
                raise self._end_reason() from None
            raise

    def end(self, reason: Exception) -> None:
        """Cancel all work and accept no more. Callers get the first reason that was given."""
        with self._lock:
            self._end_reasons.append(reason)
            for future in self._unfinished.copy():
                future.cancel()

    def close(self) -> None:
        self.end(RuntimeError("This LLM is closed."))
        self.loop.call_soon_threadsafe(self.loop.stop)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _end_reason(self) -> Exception:
        # A copy, since raising the stored one would give it a traceback that keeps callers alive.
        return copy.copy(self._end_reasons[0])

    def _run(self) -> None:
        # Leaving the runner waits for the cancelled work to clean up.
        with asyncio.Runner(loop_factory=lambda: self.loop):
            self.loop.run_forever()


class Tasks(Generic[_T]):
    """One caller's tasks on a loop thread. Leaving the `with`, as on Ctrl-C, cancels them."""

    def __init__(self, thread: LoopThread) -> None:
        self._thread = thread
        self._running: dict[Future[_T], int] = {}
        self._finished: queue.SimpleQueue[Future[_T]] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for future in self._running:
            future.cancel()

    def __len__(self) -> int:
        return len(self._running)

    def start(self, key: int, work: Coroutine[Any, Any, _T]) -> None:
        try:
            future = self._thread.submit(work)
            self._running[future] = key
        except BaseException:
            self._thread.cancel(work)
            raise
        future.add_done_callback(self._finished.put)

    def take(self) -> tuple[int, _T]:
        """Wait for any task to finish, and return its key and its result."""
        future = self._finished.get()
        return self._running.pop(future), self._thread.result(future)
