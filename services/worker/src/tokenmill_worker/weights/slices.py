"""Naming a rectangle of a stored matrix."""

from typing import NamedTuple


class WeightSlice(NamedTuple):
    """Some rows and columns of a module's matrix.

    It is a rank's share of the matrix, or one of several projections that are stored together.
    """

    module: str
    shape: tuple[int, int]
    """The shape of the whole matrix, as (outputs, inputs)."""
    rows: range
    columns: range
    biased: bool = False
    transposed: bool = False
    """Whether the checkpoint stores the matrix as [inputs, outputs]."""
