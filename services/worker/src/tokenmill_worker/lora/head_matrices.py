"""Adapters for a projection that a mixer applies head by head, such as latent attention's.

The adapter's rows are computed apart and overwrite the model's, as with a replaced module.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tokenmill_protocol.adapter_fit import Change
from tokenmill_protocol.messages import LoraFacts
from tokenmill_worker.lora.changes import in_model_type, update_of, values_of
from tokenmill_worker.lora.modules import Replaceable, Replacement
from tokenmill_worker.lora.selection import Selection
from tokenmill_worker.ops.arrays import Tensor, Weight
from tokenmill_worker.ops.interface import LoraUpdate, Ops
from tokenmill_worker.weights.slices import WeightSlice


class HeadMatrices(NamedTuple):
    """A matrix for each of a rank's heads, cut from a projection whose outputs lie head by head."""

    part: WeightSlice
    heads: int
    rows: slice
    """Which of a head's rows make up its matrix."""
    transposed: bool
    """Whether the matrix leads from the projection's outputs back to its inputs."""
    head_stride: int
    """As in `Ops.head_linear`."""

    def build(self, ops: Ops[Tensor], whole: Weight) -> Callable[[Tensor], Tensor]:
        """`whole` is the projection of all ranks."""
        return ops.head_linear(self._turned(self._by_head(whole)), self.head_stride)

    def build_update(self, ops: Ops[Tensor], update: LoraUpdate) -> Callable[[Tensor], Tensor]:
        """Multiply by an adapter's two factors in turn."""
        down = np.broadcast_to(update.down, (self.heads, *update.down.shape))
        down, up = self._turned(down), self._turned(self._by_head(update.up))
        first, second = (up, down) if self.transposed else (down, up)
        shrink = ops.head_linear(first, self.head_stride)
        expand = ops.head_linear(second, len(update.down))
        return lambda x: expand(shrink(x))

    def _by_head(self, whole: Weight) -> Weight:
        own = whole[self.part.rows.start : self.part.rows.stop]
        return own.reshape(self.heads, -1, whole.shape[1])[:, self.rows]

    def _turned(self, matrices: Weight) -> Weight:
        return matrices.swapaxes(1, 2) if self.transposed else matrices


class AdaptedHeads(Replaceable[Tensor]):
    """`HeadMatrices`, with each row's adapter applied."""

    def __init__(
        self,
        ops: Ops[Tensor],
        selection: Selection,
        base: Callable[[Tensor], Tensor],
        matrices: HeadMatrices,
    ) -> None:
        super().__init__(ops, selection, base, [matrices.part.module], lambda *_: ())
        self._matrices = matrices

    def holds(self, slot: int) -> bool:
        return slot in self._own

    def store(
        self, slot: int, changes: Mapping[str, Change], facts: LoraFacts, ops: Ops[Tensor]
    ) -> None:
        matrices, base = self._matrices, self._base
        change = changes.get(facts.target(matrices.part.module) or "")
        if change and change.weight:
            base = matrices.build(ops, in_model_type(values_of(change.weight), ops.dtype))
            self._own[slot] = [Replacement(base)]
        if change and change.factors:
            update = matrices.build_update(ops, update_of(change.factors))
            self._own[slot] = [Replacement(lambda x: ops.add(base(x), update(x)))]
