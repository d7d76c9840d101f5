"""Which of the rows that are being computed belong to which adapter."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from tokenmill_worker.ops.arrays import Ints

_Own = TypeVar("_Own")


class Selection:
    def __init__(self) -> None:
        self.slots: Ints = np.empty(0, np.int32)
        """The slot of each row: first of the forward pass, and then of the logits."""

    def groups(self, by_slot: Mapping[int, _Own]) -> list[tuple[Ints, _Own]]:
        """For each slot in `by_slot` that some rows use, return those rows and the slot's value."""
        found = ((np.flatnonzero(self.slots == slot), own) for slot, own in by_slot.items())
        return [(rows.astype(np.int32), own) for rows, own in found if len(rows)]
