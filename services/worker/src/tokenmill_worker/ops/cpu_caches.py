"""The KV caches of the CPU backend, whose memory is claimed as the load reaches it."""

import numpy as np

from tokenmill_kernels.cpu import Cpu
from tokenmill_worker.ops.arena import Arena
from tokenmill_worker.ops.interface import Ints


class Caches:
    """One for each layer. Blocks are the first axis, and the engine uses the lowest first."""

    def __init__(self, cpu: Cpu, arena: Arena, layers: int, shape: tuple[int, ...]) -> None:
        self.layers = [arena.zeros(shape, np.uint32) for _ in range(layers)]
        self._cpu = cpu
        self._claimed = 0

    def claim(self, blocks: Ints) -> None:
        """On all threads. In a step, one would wait for each layer's page and the rest for it."""
        if (end := int(blocks.max()) + 1) > self._claimed:
            self._cpu.touch([layer[self._claimed : end] for layer in self.layers])
            self._claimed = end
