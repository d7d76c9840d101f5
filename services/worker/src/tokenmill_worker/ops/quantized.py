"""The one form in which every backend takes a quantised matrix."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

GROUP_SIZES = (256, 128, 64, 32, 16)
_FP4_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


def fp8_values(exponent_bits: int) -> NDArray[np.float32]:
    """Return the value of each FP8 level. E4M3 has no NaN here: its all-ones level is 480."""
    dtype = ml_dtypes.float8_e4m3fn if exponent_bits == 4 else ml_dtypes.float8_e5m2
    values = np.array(np.arange(256, dtype=np.uint8).view(dtype), np.float32)
    if exponent_bits == 4:
        values[[0x7F, 0xFF]] = 480, -480
    return values


def level_values(levels: NDArray[np.uint8], exponent_bits: int) -> NDArray[np.float32]:
    if exponent_bits == 2:
        return np.concatenate([_FP4_SIZES, -_FP4_SIZES])[levels]
    return fp8_values(exponent_bits)[levels] if exponent_bits else levels.astype(np.float32)


def row_bytes(depth: int, bits: int, group: int) -> int:
    """Return a packed row's size: its levels, and 4 bytes for each group's scale and zero."""
    return -(-depth // group) * (group * bits // 8 + 4)


@dataclass(frozen=True)
class Quantized:
    """weight[row, input] = (level - zero) * scale, with a scale and a zero for each group."""

    levels: NDArray[np.uint8]
    """[outputs, depth]. The last group may be short."""
    scales: NDArray[np.float32]
    """[outputs, groups]. With integer levels, backends may keep only 16 significant bits."""
    zeros: NDArray[np.uint8]
    bits: int
    """4 or 8."""
    group: int
    """One of `GROUP_SIZES`."""
    inputs: int
    order: NDArray[np.int32] | None = None
    """The input that each column of `levels` multiplies, where they are not in order.

    A column that only pads a group has the group's zero as its level.
    """
    exponent_bits: int = 0
    """2 if the levels are FP4 numbers, and 4 or 5 if FP8 (`fp8_values`). The zeros are then 0."""

    def __len__(self) -> int:
        return len(self.levels)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.levels), self.inputs

    @property
    def format(self) -> str:
        exponent = self.exponent_bits
        return f"e{exponent}m{self.bits - 1 - exponent}" if exponent else f"int{self.bits}"

    def dequantized(self) -> NDArray[np.float32]:
        weights, depth = level_values(self.levels, self.exponent_bits), self.levels.shape[1]
        weights -= self.zeros.repeat(self.group, axis=1)[:, :depth]
        weights *= self.scales.repeat(self.group, axis=1)[:, :depth]
        if self.order is None:
            return weights
        in_order = np.zeros(self.shape, np.float32)
        np.add.at(in_order.T, self.order, weights.T)
        return in_order
