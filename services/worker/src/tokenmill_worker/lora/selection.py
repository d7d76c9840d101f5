"""Which of the rows that are being computed belong to which adapter."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from tokenmill_worker.ops.interface import Ints

_Own = TypeVar("_Own")


class Selection:
    def __init__(self) -> None:
        self.slots: Ints = np.empty(0, np.int32)
        """Each row's: in the forward pass, and then among the rows whose logits are taken."""

    def groups(self, by_slot: Mapping[int, _Own]) -> list[tuple[Ints, _Own]]:
        """The rows of each of these slots that has any, with what the slot holds."""
        found = ((np.flatnonzero(self.slots == slot), own) for slot, own in by_slot.items())
        return [(rows.astype(np.int32), own) for rows, own in found if len(rows)]
