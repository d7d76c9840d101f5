"""What a recurrent kernel is told of its layer's states. csrc/states.cuh reads it."""

from typing import NamedTuple

from torch import Tensor


class States(NamedTuple):
    memory: Tensor
    page_bytes: int
    pieces: Tensor
    """[piece, 2] of int64: an entry in a state's list of pages, and an offset in bytes."""
    tables: Tensor
    """[3, row]: the state that a row reads, and the two that it writes."""
    blocks: Tensor
    positions: Tensor

    @property
    def arguments(self) -> tuple[Tensor | int, ...]:
        """The values of a kernel's `TM_STATE_PARAMETERS`."""
        return (*self, len(self.positions))
