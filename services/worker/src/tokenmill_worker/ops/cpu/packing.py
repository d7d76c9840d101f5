"""Laying weights out as the CPU kernels stream them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill_kernels.cpu import PANEL, STRIP, Cpu
from tokenmill_worker.ops.arrays import Floats, Ints, Weight
from tokenmill_worker.ops.cpu.arena import Arena
from tokenmill_worker.ops.interface import Projection
from tokenmill_worker.ops.precision import exact_dtype
from tokenmill_worker.ops.quantized import Quantized, row_bytes


class PackedMatrix(NamedTuple):
    words: NDArray[np.uint32]
    format: str
    group: int
    order: Ints | None


class Packed(NamedTuple):
    matrix: PackedMatrix
    bias: Floats | None
    outputs: int


def pack_side_by_side(cpu: Cpu, arena: Arena, parts: Sequence[Projection]) -> Packed:
    """Pack the projections as one matrix, with each one's outputs after the last one's."""
    ends = np.cumsum([len(part.weight) for part in parts])
    columns = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
    return Packed(*_pack(cpu, arena, parts, columns), int(ends[-1]))


def pack_gated(cpu: Cpu, arena: Arena, gate: Projection, up: Projection) -> Packed:
    """Interleave strips of gate and up, so that a tile has both values for each output."""
    outputs = np.arange(len(gate.weight), dtype=np.int32)
    gates = outputs + outputs // STRIP * STRIP
    return Packed(*_pack(cpu, arena, [gate, up], [gates, gates + STRIP]), len(outputs))


def pack_by_head(cpu: Cpu, arena: Arena, weights: Weight) -> PackedMatrix:
    """Pack [head, outputs, inputs] as one matrix, in which each head starts a new panel."""
    outputs = np.arange(weights.shape[1], dtype=np.int32)
    padded = len(outputs) + -len(outputs) % PANEL
    columns = [outputs + head * padded for head in range(len(weights))]
    return _pack(cpu, arena, [Projection(own) for own in weights], columns)[0]


def _pack(
    cpu: Cpu, arena: Arena, parts: Sequence[Projection], columns: Sequence[Ints]
) -> tuple[PackedMatrix, Floats | None]:
    width = (int(columns[-1][-1]) // PANEL + 1) * PANEL
    if isinstance(first := parts[0].weight, Quantized):
        format, group, order = first.format, first.group, first.order
        depth = row_bytes(first.levels.shape[1], first.bits, group) // 4
    else:
        plain = [part.weight for part in parts if not isinstance(part.weight, Quantized)]
        format, group, order = exact_dtype(plain), 0, None
        depth = -(-first.shape[1] * np.dtype(format).itemsize // 4)
    words = arena.zeros((width // STRIP, depth, STRIP), np.uint32)
    bias = np.zeros(width, np.float32)
    for (weight, own_bias), where in zip(parts, columns, strict=True):
        if isinstance(weight, Quantized):
            levels, zeros = (
                np.require(x, np.uint8, ["C", "W"]) for x in (weight.levels, weight.zeros)
            )
            scales = np.require(weight.scales, np.float32, ["C", "W"])
            cpu.pack_levels(words, levels, scales, zeros, where, weight.format, weight.group)
        elif format == "bfloat16":
            cpu.pack(words, np.ascontiguousarray(weight, format).view(np.uint16), where)
        else:
            source = np.ascontiguousarray(weight, format).view(np.uint8)
            cpu.pack_floats(words, source, where, format)
        if own_bias is not None:
            bias[where] = own_bias
    if format == "bfloat16":
        cpu.pack_to_12_bits(words)
    return PackedMatrix(words, format, group, order), bias if bias.any() else None
