"""Telling a worker that hangs inside a step from a slow one, which still uses the CPU."""

import contextlib
from collections.abc import Sequence

from tokenmill_engine.executors.executor import Worker
from tokenmill_protocol.process import Child, ChildFailed

# A hang can also spin, as a wait for a GPU does.
_LONGEST_STEP_IN_TIMEOUTS = 10
# More than the odd wake-up of an idle process takes.
_BUSY_SHARE = 0.05


class Watchdog:
    """Measures time in the engine's ticks, so a stall of the whole machine counts as one tick."""

    def __init__(self, workers: Sequence[Worker], timeout: float, tick_seconds: float) -> None:
        self._workers = workers
        self._timeout = timeout
        self._tick_seconds = tick_seconds
        self._step: int | None = None
        self._age = self._idle = self._cpu_seconds = 0.0

    def tick(self, step: int | None) -> None:
        """Take the number of the step that is awaited, if any. Raise if that step hangs."""
        if step is None or step != self._step:
            self._step, self._age, self._idle = step, 0.0, 0.0
            return
        self._age += self._tick_seconds
        self._idle = 0.0 if self._computes() else self._idle + self._tick_seconds
        if self._idle >= self._timeout:
            raise ChildFailed(
                f"A worker made no progress for {self._timeout:g} s (--step-timeout)."
            )
        if self._age >= (longest := _LONGEST_STEP_IN_TIMEOUTS * self._timeout):
            raise ChildFailed(
                f"A step has not ended in {longest:g} s. If the model is that slow, raise "
                "--step-timeout or lower --max-num-batched-tokens."
            )

    def _computes(self) -> bool:
        import psutil  # Only a slow step needs it, and it would add to the start.

        before, self._cpu_seconds = self._cpu_seconds, 0.0
        for worker in self._workers:
            if not isinstance(worker, Child):  # It is on another machine, so assume that it does.
                return True
            with contextlib.suppress(psutil.NoSuchProcess):  # Its handle is about to say why.
                self._cpu_seconds += sum(psutil.Process(worker.pid).cpu_times()[:2])
        return self._cpu_seconds - before > _BUSY_SHARE * self._tick_seconds
