"""Paged attention that gives a token the same bits in a prefill as in a decode.

One compiled kernel serves both. It reads keys in blocks at absolute positions. Each split of
`SPLIT_KEYS` keys has its own softmax, and the splits are merged in order. Either one program
computes and merges them all, or each split has a program (split-KV) and the last to finish merges.
Keys that a token may not see add exact zeros, so skipping the keys before a window gives the same
bits as masking them.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.ordering import arrives_last, await_previous_kernel

SPLIT_KEYS = 256
# How many splits' results can be waiting to be merged, for each streaming multiprocessor.
_SLOTS_PER_PROCESSOR = 8
_PIECE_WORDS = tl.constexpr(5)
_TWO_LOG2_E = tl.constexpr(2 * math.log2(math.e))


class PagedAttention:
    """Owns the plan of a step and the scratch memory, which a model's attention layers share.

    A layer's KV cache is [block, 2, KV head, token, dim].
    """

    def __init__(
        self,
        gpu: Gpu,
        query_heads: int,
        kv_heads: int,
        dim: int,
        scale: float,
        rotary: Tensor,
        soft_cap: float = 0,
        window: int = 0,
    ) -> None:
        self._gpu = gpu
        self._query_heads, self._kv_heads, self._dim = query_heads, kv_heads, dim
        self._scale = scale * math.log2(math.e)
        self._cap = soft_cap * math.log2(math.e)
        self._window = min(window, len(rotary))
        self._rotary = rotary
        # A tile has a lane for each token and each query head that shares the tile's KV head.
        self._group_lanes = triton.next_power_of_2(query_heads // kv_heads)
        self._lanes, self._slot_lanes = max(64, self._group_lanes), max(16, self._group_lanes)
        self._width = max(16, triton.next_power_of_2(dim))
        # Before Hopper, keys and values pass through registers, and more of them would spill.
        self._keys = 64 if self._width <= (128 if gpu.chip.architecture == 90 else 64) else 32
        # This divides a block of keys, so all of a tile's tokens end in the same block and split.
        self._tile_tokens = min(self._keys, self._lanes // self._group_lanes)
        self._slots = _SLOTS_PER_PROCESSOR * gpu.chip.processors
        self._partials = gpu.empty(
            self._slots, kv_heads, self._slot_lanes * (self._width + 2), dtype=torch.float32
        )
        self._tickets = gpu.empty(self._slots, kv_heads, dtype=torch.int32).zero_()
        self._piece_count = gpu.empty(1, dtype=torch.int32).zero_()
        self._pieces = gpu.empty(0, _PIECE_WORDS.value, dtype=torch.int32)

    def plan(self, positions: Tensor, tables: Tensor) -> None:
        """Cut a step into pieces of work for `attend`.

        This runs on the GPU, so that one CUDA graph serves contexts of any length.
        """
        rows = len(positions)
        self._pieces = self._gpu.empty(rows + self._slots, _PIECE_WORDS.value, dtype=torch.int32)
        self._gpu.launch(
            "plan_attention",
            *(1, rows, self._piece_count, self._pieces, positions, tables, rows),
            *(self._tile_tokens, self._slot_lanes // self._group_lanes, SPLIT_KEYS, self._slots),
            self._window,
        )

    def store(
        self, cache: Tensor, qkv: Tensor, positions: Tensor, tables: Tensor, blocks: Tensor
    ) -> Tensor:
        """Rotate, write keys and values to the cache, and return the queries."""
        rows, width = qkv.shape
        if width != (self._query_heads + 2 * self._kv_heads) * self._dim:
            raise ValueError("The rows do not hold these heads' queries, keys and values.")
        queries = self._gpu.empty(rows, self._query_heads * self._dim)
        self._gpu.launch(
            "rotate_and_store",
            *(rows, width // 16, queries, *cache[0], qkv, self._rotary),
            *(positions, tables, blocks),
            *(self._query_heads, self._kv_heads, self._dim, self._rotary.shape[1] // 2),
            *(cache.shape[3], cache.stride(0)),
        )
        return queries

    def attend(self, cache: Tensor, queries: Tensor, tables: Tensor, blocks: Tensor) -> Tensor:
        gpu, rows = self._gpu, len(queries)
        out = gpu.empty(*queries.shape)
        # Only the GPU knows how many pieces there are. Programs take several, or none.
        fill = 2 * gpu.chip.processors // self._kv_heads
        programs = fill + min(rows, 2 * gpu.chip.processors) + rows // self._tile_tokens
        gpu.launch_triton(
            _attend,
            (self._kv_heads, min(programs, 65535)),
            *(out, queries, *cache[0], tables, blocks),
            *(self._piece_count, self._pieces),
            *(self._partials, self._tickets, self._scale, self._cap or None, self._window or None),
            GROUP=self._query_heads // self._kv_heads,
            GROUP_LANES=self._group_lanes,
            LANES=self._lanes,
            SLOT_LANES=self._slot_lanes,
            DIM=self._dim,
            WIDTH=self._width,
            BLOCK=cache.shape[3],
            BLOCK_STRIDE=cache.stride(0),
            KEYS=self._keys,
            SPLIT=SPLIT_KEYS,
            num_warps=4 if self._lanes * self._width <= 64 * 128 else 8,
            # Half the stages go to the block table, so keys and values load one or two blocks
            # ahead.
            num_stages=5 if gpu.chip.shared_bytes >= 160 << 10 else 3,
        )
        return out


@triton.jit(do_not_specialize_on_alignment=["tables", "blocks", "window"])
def _attend(
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    piece_count: tl.tensor,
    pieces: tl.tensor,
    partials: tl.tensor,
    tickets: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    window: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    LANES: tl.constexpr,
    SLOT_LANES: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    head, heads = tl.program_id(0), tl.num_programs(0)
    count = tl.load(piece_count)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        # Pieces are taken from the end, since a prefill's last tiles take the longest.
        piece = pieces + (count - 1 - index) * _PIECE_WORDS
        row, tokens, position = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
        table, split, slot = tl.load(tables + row), tl.load(piece + 3), tl.load(piece + 4)
        context = position + tokens
        start, first_split = split * SPLIT, 0
        if window is not None:
            oldest = tl.maximum(position + 1 - window, 0)
            start, first_split = tl.maximum(start, oldest // KEYS * KEYS), oldest // SPLIT
        end = tl.where(slot < 0, context, tl.minimum(context, (split + 1) * SPLIT))

        lane, dim = tl.arange(0, LANES), tl.arange(0, WIDTH)
        at, live = _locate(row, tokens, lane, dim, GROUP, GROUP_LANES, DIM)
        query = tl.load(queries + at, live, 0.0)
        horizon = position + lane // GROUP_LANES
        all_peak, all_mass, all_sums = _empty_softmax(LANES, WIDTH)
        peak, mass, sums = _empty_softmax(LANES, WIDTH)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            block = tl.load(blocks + table + key // BLOCK, key < context, 0).to(tl.int64)
            at_key = block * BLOCK_STRIDE + (head * BLOCK + key % BLOCK) * DIM
            cached = at_key[:, None] + dim[None, :]
            # Past the context there may be another sequence's NaN, so it must not be loaded.
            written = (key[:, None] < context) & (dim[None, :] < DIM)
            if window is not None:  # The blocks before it have been given to others.
                written &= key[:, None] >= oldest
            scores = tl.dot(query, tl.trans(tl.load(keys + cached, written, 0.0))) * scale
            # Merge between the two dots, when neither is in flight. Anywhere else, ptxas would
            # serialise them.
            if (first % SPLIT == 0) & (first > start):
                all_peak, all_mass, all_sums = _merge(
                    all_peak, all_mass, all_sums, peak, mass, sums
                )
                peak, mass, sums = _empty_softmax(LANES, WIDTH)
            if cap is not None:
                # cap * tanh(scores / cap), where both are already scaled for powers of two.
                scores = cap - 2.0 * cap / (1.0 + tl.exp2(scores * (_TWO_LOG2_E / cap)))
            seen = key[None, :] <= horizon[:, None]
            if window is not None:
                seen &= key[None, :] > horizon[:, None] - window
            scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
            value = tl.load(values + cached, written, 0.0)
            sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])
        all_peak, all_mass, all_sums = _merge(all_peak, all_mass, all_sums, peak, mass, sums)

        if slot < 0:
            _write(out + at, all_mass, all_sums, live)
        else:
            mine = _slot(partials, slot + split - first_split, lane, dim, SLOT_LANES)
            tl.store(mine[0], all_peak, lane < SLOT_LANES)
            tl.store(mine[1], all_mass, lane < SLOT_LANES)
            tl.store(mine[2], all_sums, live)
            splits = position // SPLIT + 1 - first_split
            if arrives_last(tickets + slot * heads + head, splits):
                few = tl.arange(0, SLOT_LANES)
                few_at, few_live = _locate(row, tokens, few, dim, GROUP, GROUP_LANES, DIM)
                _merge_slots(out + few_at, few_live, partials, slot, splits, few, dim)


@triton.jit
def _locate(
    row: tl.tensor,
    tokens: tl.tensor,
    lane: tl.tensor,
    dim: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    DIM: tl.constexpr,
) -> Any:
    """Return the offsets of a tile's queries and results, and a mask of those that exist."""
    token, member = lane // GROUP_LANES, lane % GROUP_LANES
    group = (row + token).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    at = ((group * GROUP + member) * DIM)[:, None] + dim[None, :]
    return at, ((token < tokens) & (member < GROUP))[:, None] & (dim[None, :] < DIM)


@triton.jit
def _slot(
    partials: tl.tensor, slot: tl.tensor, lane: tl.tensor, dim: tl.tensor, SLOT_LANES: tl.constexpr
) -> Any:
    """Return the addresses of a split's highest score, denominator and weighted sums."""
    WIDTH: tl.constexpr = dim.shape[0]
    peak = partials + (slot * tl.num_programs(0) + tl.program_id(0)) * (SLOT_LANES * (WIDTH + 2))
    sums = peak + 2 * SLOT_LANES + lane[:, None] * WIDTH + dim[None, :]
    return peak + lane, peak + SLOT_LANES + lane, sums


@triton.jit
def _empty_softmax(LANES: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    """Return the softmax state of no keys. Merging another state into it gives that state."""
    # Finite, since a whole block of keys may lie before a token's window.
    peak = tl.full((LANES,), -1e30, tl.float32)
    return peak, tl.zeros((LANES,), tl.float32), tl.zeros((LANES, WIDTH), tl.float32)


@triton.jit
def _merge(
    peak: tl.tensor,
    mass: tl.tensor,
    sums: tl.tensor,
    next_peak: tl.tensor,
    next_mass: tl.tensor,
    next_sums: tl.tensor,
) -> Any:
    top = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - top), tl.exp2(next_peak - top)
    return top, mass * old + next_mass * new, sums * old[:, None] + next_sums * new[:, None]


@triton.jit
def _merge_slots(
    out: tl.tensor,
    live: tl.tensor,
    partials: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    lane: tl.tensor,
    dim: tl.tensor,
) -> None:
    peak, mass, sums = _empty_softmax(lane.shape[0], dim.shape[0])
    for slot in tl.range(first, first + count, loop_unroll_factor=4):
        theirs = _slot(partials, slot, lane, dim, lane.shape[0])
        next_peak = tl.load(theirs[0], cache_modifier=".cg")
        next_mass = tl.load(theirs[1], cache_modifier=".cg")
        next_sums = tl.load(theirs[2], live, 0.0, cache_modifier=".cg")
        peak, mass, sums = _merge(peak, mass, sums, next_peak, next_mass, next_sums)
    _write(out, mass, sums, live)


@triton.jit
def _write(out: tl.tensor, mass: tl.tensor, sums: tl.tensor, live: tl.tensor) -> None:
    tl.store(out, (sums * (1.0 / mass)[:, None]).to(out.dtype.element_ty), live)
