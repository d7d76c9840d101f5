"""A forward pass as a CUDA graph for each bucket of row counts. A step is padded to its bucket."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from tokenmill_config import InclusiveRange
from tokenmill_kernels.cuda.gpu import Event, Gpu
from tokenmill_worker.ops.arrays import Ints
from tokenmill_worker.ops.batch import Batch, BatchLimits

# Kernels neither store nor attend for a row at a negative position.
_PADDING_POSITION = -1


def row_buckets(most: int) -> Iterator[InclusiveRange]:
    """Split the row counts up to `most` into buckets.

    From 64 rows on, under a fifth of a bucket is padding. Below that, padding costs very little.
    """
    last = 0
    while last < most:
        width = max(1, min(last, 16), (1 << last.bit_length()) // 8)
        first, last = last + 1, min(last + width, most)
        yield InclusiveRange(first, last)


class StepGraphs:
    """Runs a forward pass by replaying a graph, or kernel by kernel above `graph_rows` rows."""

    def __init__(
        self,
        gpu: Gpu,
        forward: Callable[[Batch[Tensor]], Tensor],
        limits: BatchLimits,
        graph_rows: int,
    ) -> None:
        self._gpu = gpu
        self._forward = forward
        max_rows, self._columns = limits.max_rows, 2 + limits.tables
        # A step's tokens, positions, tables and blocks lie end to end, and arrive in one copy.
        self._inputs = gpu.empty(self._columns * max_rows + limits.max_blocks, dtype=torch.int32)
        # One is filled while the other waits for its copy.
        self._staging = [gpu.pinned(len(self._inputs), dtype=torch.int32) for _ in range(2)]
        self._copied: list[Event] = [gpu.event(), gpu.event()]
        self._turns = itertools.cycle(range(2))
        pool = gpu.graph_pool()
        # The largest goes first, so that the others fit in the memory that it leaves.
        buckets = reversed(list(row_buckets(min(max_rows, graph_rows))))
        self._graphs = {bucket: self._capture(bucket.last, pool) for bucket in buckets}

    def __call__(self, batch: Batch[Ints]) -> Tensor:
        rows = len(batch.tokens)
        for bucket, replay in self._graphs.items():
            if rows in bucket:
                self._send(batch, bucket.last)
                return replay()[:rows]
        self._send(batch, rows)
        return self._forward(self._batch(rows))

    def _capture(self, rows: int, pool: object) -> Callable[[], Tensor]:
        batch = self._batch(rows)
        self._inputs[: self._columns * rows].zero_()
        batch.positions.fill_(_PADDING_POSITION)
        return self._gpu.capture(partial(self._forward, batch), pool)

    def _batch(self, rows: int) -> Batch[Tensor]:
        columns = self._inputs[: self._columns * rows].view(self._columns, rows)
        return Batch(columns[0], columns[1], columns[2:], self._inputs[columns.numel() :])

    def _send(self, batch: Batch[Ints], rows: int) -> None:
        turn = next(self._turns)
        # It waits only while a long prompt is read, and keeps new requests from queueing behind it.
        self._copied[turn].synchronize()
        used, size = len(batch.tokens), self._columns * rows
        staged = self._staging[turn][: size + len(batch.blocks)]
        words = staged.numpy()
        columns = words[:size].reshape(self._columns, rows)
        columns[0, :used], columns[1, :used], columns[2:, :used] = batch[:3]
        columns[:, used:] = 0
        columns[1, used:] = _PADDING_POSITION
        words[size:] = batch.blocks
        self._inputs[: len(staged)].copy_(staged, non_blocking=True)
        self._copied[turn] = self._gpu.event()
