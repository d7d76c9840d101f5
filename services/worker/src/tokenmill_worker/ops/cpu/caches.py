"""The KV caches of the CPU backend, whose memory is claimed when it is first written."""

import numpy as np

from tokenmill_kernels.cpu import PAGE, Cpu
from tokenmill_worker.ops.cpu.arena import Arena
from tokenmill_worker.ops.interface import Batch, Ints


class Caches:
    """A KV cache for each layer, laid out as [block, page, KV head, keys and values]."""

    def __init__(self, cpu: Cpu, arena: Arena, layers: int, shape: tuple[int, ...]) -> None:
        self.layers = [arena.zeros(shape, np.uint32) for _ in range(layers)]
        self._cpu = cpu
        self._block_size = shape[1] * PAGE
        self._claimed = np.zeros(shape[0], bool)

    def claim(self, batch: Batch[Ints]) -> None:
        """Have all threads fault in the new blocks that a step writes, a layer to each.

        Within the step, they would all wait for one layer's page after another.
        """
        # A wrong index is clipped here, so that attention can name it.
        entries = batch.tables + batch.positions // self._block_size
        written = batch.blocks.take(entries, mode="clip")
        new = written[~self._claimed.take(written, mode="clip")]
        if len(new):
            new = np.unique(new.clip(0, len(self._claimed) - 1))
            self._cpu.touch(self.layers, new)
            self._claimed[new] = True
