"""Scales that each cover a tile of a matrix: all of it, a row, a part of a row, or a block."""

from collections.abc import Collection
from operator import index
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill_worker.weights.formats.stored import FLOATS, Module, runs_of


class Tile(NamedTuple):
    """The outputs and inputs that one scale covers. None means all of them."""

    outputs: int | None
    inputs: int | None


TENSOR, CHANNEL = Tile(None, None), Tile(1, None)


def declared_tile(outputs: Any, inputs: Any) -> Tile:
    if min(index(outputs), index(inputs)) < 1:
        raise ValueError(f"a scale cannot cover {outputs} by {inputs} weights")
    return Tile(outputs, inputs)


class Tiling(NamedTuple):
    """A `Tile` fitted to one matrix."""

    outputs: int
    inputs: int
    shape: tuple[int, int]
    """The number of tiles along each axis."""

    def by_row(self, by_tile: NDArray[Any], rows: slice) -> NDArray[Any]:
        return by_tile.reshape(self.shape)[runs_of(self.outputs, rows.stop)[rows]]


def fit(tile: Tile, module: Module) -> Tiling:
    height = min(tile.outputs or module.outputs, module.outputs)
    width = min(tile.inputs or module.inputs, module.inputs)
    return Tiling(height, width, (-(-module.outputs // height), -(-module.inputs // width)))


def tiled_scales(module: Module, part: str, tiles: Collection[Tile]) -> tuple[Tiling, NDArray[Any]]:
    """Read the scales, and work out from their shape which of the allowed `tiles` they cover."""
    scales = module.tensor(part, (*FLOATS, "float8_e8m0fnu"))
    shape = scales.shape + (1,) * (2 - scales.ndim)
    if shape[1::2] == (1, 1):  # ModelOpt keeps the two axes that run within a block.
        shape = shape[::2]
    fitting = {tiling for tile in tiles if (tiling := fit(tile, module)).shape == shape}
    if len(fitting) != 1:
        which = "several" if fitting else "none"
        module.refuse(f"its {part} has the shape {scales.shape}, which fits {which} of the schemes")
    return fitting.pop(), np.asarray(scales)
