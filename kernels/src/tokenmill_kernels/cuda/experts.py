"""A mixture of experts: all of a layer's matmuls in two launches, planned on the GPU.

Each tile holds rows that chose the same expert. Whichever tile and lane a row gets, it is summed by
the same instruction in ascending order, as in `matmul`. So its bits do not depend on the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.matmul import epilogue
from tokenmill_kernels.cuda.ordering import await_previous_kernel
from tokenmill_kernels.cuda.packed import Packed, widen

_COLUMNS = 64
_MOST_GROUPS = 32
# A tile's rows and depth: when experts have few rows each, and when they have many.
_NARROW, _WIDE = (16, 128), (64, 64)


class _Format(NamedTuple):
    bits: int
    group: int
    depth: int
    reordered: bool
    exponent_bits: int = 0


class Routing(NamedTuple):
    """How a row's experts are chosen and weighted, as in the worker's `Routing`."""

    chosen: int
    normalized: bool
    scoring: str = "softmax"
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    epsilon: float = 0.0


class Experts:
    """A layer's experts. Each has an activated matrix and a down matrix.

    If `gated`, the first has alternating gate and up columns. `biases` are [expert, column].
    `scales` has a float32 for each expert, which multiplies its weight once it is chosen.
    """

    def __init__(
        self,
        gpu: Gpu,
        weights: Sequence[tuple[Tensor | Packed, Tensor | Packed]],
        routing: Routing,
        activation: str,
        gated: bool = True,
        biases: tuple[Tensor | None, Tensor | None] = (None, None),
        choice_bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        count, (chosen, _, scoring, groups, chosen_groups, scale, epsilon) = len(weights), routing
        if not 0 < chosen_groups <= groups <= _MOST_GROUPS or count % groups:
            raise ValueError("The groups do not fit the experts.")
        if not 0 < chosen <= count // groups * chosen_groups:
            raise ValueError("The number of chosen experts is out of range.")
        if scales is not None and scales.shape != (count,):
            raise ValueError("Each expert needs a scale.")
        self._scales = scales
        plain = (scoring, chosen_groups, scale, epsilon) == ("softmax", groups, 1, 0)
        if choice_bias is None and not plain:
            choice_bias = gpu.empty(count, dtype=torch.float32).zero_()
        self._gpu, self._routing, self._choice_bias = gpu, routing, choice_bias
        firsts, seconds = zip(*weights, strict=True)
        self._gate_up = _Grouped(gpu, firsts, biases[0], chosen, activation, gated)
        self._down = _Grouped(gpu, seconds, biases[1], chosen, None, False)
        self._sizes = count, seconds[0].shape[0]

    def __call__(
        self,
        x: Tensor,
        logits: Tensor,
        residual: Tensor | None = None,
        shared: Tensor | None = None,
    ) -> Tensor:
        """With `shared`, a row has one more logit, whose sigmoid is the weight of its `shared`."""
        gpu, chosen, rows, (count, width) = self._gpu, self._routing.chosen, len(x), self._sizes
        stride = count + (shared is not None)
        if x.shape != (rows, width) or logits.shape != (rows, stride) or not x.is_contiguous():
            raise ValueError("The rows or their logits do not fit these experts.")
        if any(own is not None and own.shape != x.shape for own in (residual, shared)):
            raise ValueError("The residual is not laid out as the result is.")
        experts, weights = self._choose(logits)
        members = gpu.empty(count, rows, dtype=torch.int32)
        counts = gpu.empty(count, dtype=torch.int32)
        gpu.launch("list_choices", count, rows, members, counts, experts, rows, chosen)

        results = self._down(self._gate_up(x, members, counts), members, counts)
        out, added = gpu.empty(rows, width), (x, 0) if residual is None else (residual, 1)
        gated = (x, logits, 0) if shared is None else (shared, logits, stride)
        gpu.launch("mix_results", rows, width, out, results, weights, *added, *gated, chosen, width)
        return out

    def _choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        gpu, own, (rows, stride), count = self._gpu, self._routing, logits.shape, self._sizes[0]
        experts = gpu.empty(rows, own.chosen, dtype=torch.int32)
        weights = gpu.empty(rows, own.chosen, dtype=torch.float32)
        arguments = experts, weights, logits, stride, count, own.chosen, int(own.normalized)
        if self._choice_bias is None:
            gpu.launch("choose_experts", rows, count, *arguments)
        else:
            gpu.launch(
                "choose_experts_by_score",
                rows,
                count,
                *arguments,
                *(self._choice_bias, int(own.scoring == "sigmoid"), own.groups, own.chosen_groups),
                *(float(own.scale), float(own.epsilon)),
            )
        if self._scales is not None:
            gpu.launch("scale_choices", rows, 32, weights, experts, self._scales, own.chosen)
        return experts, weights


class _Grouped:
    """A grouped matmul over one matrix of each expert. It finds each by address, with no copy."""

    def __init__(
        self,
        gpu: Gpu,
        weights: Sequence[Tensor | Packed],
        biases: Tensor | None,
        chosen: int,
        activation: str | None,
        gated: bool,
    ) -> None:
        self._gpu, self._weights, self._biases, self._chosen = gpu, weights, biases, chosen
        self._activation, self._gated = activation, gated
        # Experts nearly always share one format. Each format gets a launch, which skips the others.
        tables: dict[_Format, NDArray[np.int64]] = {}
        for expert, weight in enumerate(weights):
            form, tensors = _describe(weight)
            if form not in tables:
                tables[form] = np.zeros((len(weights), 4), np.int64)
            tables[form][expert] = [1, *(0 if own is None else own.data_ptr() for own in tensors)]
        self._tables = {form: gpu.upload(table) for form, table in tables.items()}

    def __call__(self, x: Tensor, members: Tensor, counts: Tensor) -> Tensor:
        """Return each choice's result. `x` has an input per row if activated, else per choice."""
        gpu, gated, (count, rows) = self._gpu, self._gated, members.shape
        choices, columns = rows * self._chosen, self._weights[0].shape[0]
        out = gpu.empty(choices, columns // 2 if gated else columns)
        tile_rows, tile_depth = _NARROW if choices <= _NARROW[0] * count else _WIDE
        # Only the GPU knows how many tiles there are. No expert has two that are partly filled.
        most_tiles = min(count, choices) + choices // tile_rows
        for form, table in self._tables.items():
            gpu.launch_triton(
                _grouped_matmul,
                (most_tiles, triton.cdiv(columns, _COLUMNS)),
                *(out, x, table, self._biases, members, counts),
                *(rows, choices, columns, x.shape[1], form.depth),
                SHARERS=self._chosen if self._activation else 1,
                EXPERTS=count,
                EXPERT_LANES=triton.next_power_of_2(count),
                GATED=gated,
                ACTIVATION=self._activation,
                BITS=form.bits,
                EXPONENT=form.exponent_bits,
                GROUP=form.group,
                REORDERED=form.reordered,
                ROWS=tile_rows,
                COLUMNS=_COLUMNS,
                DEPTH=tile_depth,
                EVEN=form.depth % tile_depth == 0,
                num_warps=4,
                num_stages=4,
            )
        return out


def _describe(weight: Tensor | Packed) -> tuple[_Format, list[Tensor | None]]:
    if not isinstance(weight, Packed):
        return _Format(16, 0, weight.shape[1], False), [weight, None, None]
    form = _Format(
        weight.bits, weight.group, weight.shape[1], weight.order is not None, weight.exponent_bits
    )
    return form, [weight.levels, weight.grids, weight.order]


@triton.jit(do_not_specialize=["rows", "choices"])
def _grouped_matmul(
    out: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    biases: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    choices: tl.tensor,
    columns: tl.tensor,
    inputs: tl.tensor,
    depth: tl.tensor,
    SHARERS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_LANES: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BITS: tl.constexpr,
    EXPONENT: tl.constexpr,
    GROUP: tl.constexpr,
    REORDERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    tile, lane = tl.program_id(0), tl.arange(0, EXPERT_LANES)
    tiles = tl.cdiv(tl.load(counts + lane, lane < EXPERTS, 0), ROWS)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32), 0)
    table += 4 * expert
    if tl.load(table, expert < EXPERTS, 0) != 0:
        member = (tile - tl.sum(tl.where(passed, tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        live = member < tl.load(counts + expert)
        choice = tl.where(live, tl.load(members + expert * rows + member, live, 0), choices)
        first_column = tl.program_id(1) * COLUMNS
        column = tl.minimum(first_column + tl.arange(0, COLUMNS), columns - 1)

        HALF: tl.constexpr = x.dtype.element_ty
        weights = _address(table + 1, HALF) + column.to(tl.int64)[:, None] * depth
        levels, grids = _address(table + 1, tl.uint8), _address(table + 2, tl.int32)
        order = _address(table + 3, tl.int32)
        own_rows = x + (choice // SHARERS).to(tl.int64)[None, :] * inputs
        sums = tl.zeros((COLUMNS, ROWS), tl.float32)
        for at in range(0, depth, DEPTH):
            inner = at + tl.arange(0, DEPTH)
            if BITS < 16:
                left = widen(
                    levels, grids, column, columns, at, depth, BITS, EXPONENT, GROUP, DEPTH, EVEN
                )
                left = left.to(HALF)
            elif EVEN:
                left = tl.load(weights + inner[None, :])
            else:
                left = tl.load(weights + inner[None, :], inner[None, :] < depth, 0.0)
            wanted = live[None, :] if EVEN else live[None, :] & (inner[:, None] < depth)
            if REORDERED:
                inner = tl.load(order + inner, inner < depth, 0)
            sums = tl.dot(left, tl.load(own_rows + inner[:, None], wanted, 0.0), sums)
        bias = None if biases is None else biases + expert * columns
        epilogue(out, sums, bias, None, choice, choices, first_column, columns, GATED, ACTIVATION)


@triton.jit
def _address(entry: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Load the address of a whole allocation, which is aligned for the widest loads."""
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(TYPE)), 16)
