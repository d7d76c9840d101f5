"""The cost model: how long a step takes on this machine, and so what a draft token costs."""

import bisect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenmill_worker.models.runnable import RunnableModel
from tokenmill_worker.ops.arrays import Ints, Tensor
from tokenmill_worker.ops.batch import Batch


@dataclass(frozen=True)
class StepTimes:
    """The measured seconds of a step, at a few numbers of rows."""

    rows: list[int]
    seconds: list[float]
    row_block: int = 1

    def __call__(self, rows: int) -> float:
        """Estimate a step's seconds, from the line through the nearest two measurements."""
        if len(self.rows) == 1:
            return self.seconds[0] * rows
        upper = bisect.bisect_left(self.rows, rows, 1, len(self.rows) - 1)
        (few, many), (short, long) = (x[upper - 1 : upper + 1] for x in (self.rows, self.seconds))
        return short + (long - short) * (rows - few) / (many - few)


class CostModel:
    """What draft tokens cost in a step that has a given number of decodes."""

    def __init__(self, times: StepTimes, decodes: int) -> None:
        self._times, self._decodes = times, decodes
        self.step_seconds = times(decodes)
        """How long the step takes without draft tokens."""

    def draft_token(self, drafted: int) -> float:
        """Return the cost of one more draft token for each decode, after `drafted` of them.

        It is a fraction of `step_seconds`.
        """
        times, decodes = self._times, self._decodes
        return (times(decodes * (drafted + 2)) - times(decodes * (drafted + 1))) / self.step_seconds


def time_steps(model: RunnableModel[Tensor], forward: Callable[[Batch[Ints]], Tensor]) -> StepTimes:
    """Time a few steps, which overwrite the first blocks of the KV cache.

    Ranks that share a model must call this together.
    """
    ops, max_rows = model.ops, min(model.max_rows, model.max_len)

    def run(rows: int) -> float:
        batch = model.trial_batch(np.arange(rows, dtype=np.int32))
        start = time.perf_counter()
        ops.download(ops.take(forward(batch), [0]))  # A GPU returns before it has finished.
        return time.perf_counter() - start

    block, most = ops.row_block, ops.step_tokens
    sizes = (1, 2, 3, 6, *((block, 2 * block) if block > 1 else (most // 40, most // 10)))
    rows = sorted({min(size, max_rows) for size in sizes if size})
    rounds = [[run(count) for count in rows] for _ in range(3)]
    return StepTimes(rows, _smoothed(rows, list(map(min, *rounds))), block)


def _smoothed(rows: list[int], seconds: list[float]) -> list[float]:
    """Remove noise, by making the times rise with the rows and convex from two rows on.

    A single row may have kernels of its own, so the second row can cost more than the third.
    """
    seconds = [min(seconds[first:]) for first in range(len(rows))]
    for low, middle, high in itertools.combinations(range(1, len(rows)), 3):
        line = StepTimes([rows[low], rows[high]], [seconds[low], seconds[high]])
        seconds[middle] = min(seconds[middle], line(rows[middle]))
    return seconds
