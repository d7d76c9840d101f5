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
_LOG2_E = tl.constexpr(math.log2(math.e))
_TWO_LOG2_E = tl.constexpr(2 * math.log2(math.e))

KeysAndValues = tuple[Tensor, Tensor]


class PagedAttention:
    """Owns the plan of a step and the scratch memory, which a model's attention layers share.

    A layer's KV cache is its keys and its values, each [block, KV head, token, dim], with the same
    distance between blocks. With `gated`, a gate follows each query, and its sigmoid scales the
    head's output. With `interleaved`, the rotary embedding turns neighbouring dimensions.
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
        *,
        value_dim: int = 0,
        gated: bool = False,
        interleaved: bool = False,
    ) -> None:
        self._gpu = gpu
        self._value_dim, self._gated, self._interleaved = value_dim or dim, gated, interleaved
        if gated and self._value_dim != dim:
            raise ValueError("A gated head's values must have the size of its keys.")
        self._query_width = query_heads * (1 + gated) * dim
        self._query_heads, self._kv_heads, self._dim = query_heads, kv_heads, dim
        self._scale = scale * math.log2(math.e)
        self._cap = soft_cap * math.log2(math.e)
        self._window = min(window, len(rotary))
        self._rotary = rotary
        # A tile has a lane for each token and each query head that shares the tile's KV head.
        self._group_lanes = triton.next_power_of_2(query_heads // kv_heads)
        self._width = max(16, triton.next_power_of_2(dim))
        self._value_width = max(16, triton.next_power_of_2(self._value_dim))
        self._widest = max(self._width, self._value_width)
        # Before Hopper, keys and values pass through registers, and more of them would spill.
        self._keys = 64 if self._widest <= (128 if gpu.chip.architecture == 90 else 64) else 32
        lanes, self._stages = 64, 5 if gpu.chip.shared_bytes >= 160 << 10 else 3
        if self._widest > 256:  # Larger tiles would fit in neither registers nor shared memory.
            lanes, self._keys = 32, 16
        self._lanes, self._slot_lanes = max(lanes, self._group_lanes), max(16, self._group_lanes)
        # This divides a block of keys, so all of a tile's tokens end in the same block and split.
        self._tile_tokens = min(self._keys, self._lanes // self._group_lanes)
        self._slots = _SLOTS_PER_PROCESSOR * gpu.chip.processors
        self._partials = gpu.empty(
            self._slots, kv_heads, self._slot_lanes * (self._value_width + 2), dtype=torch.float32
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
        self,
        cache: KeysAndValues,
        qkv: Tensor,
        positions: Tensor,
        tables: Tensor,
        blocks: Tensor,
        borrowed: bool = False,
    ) -> Tensor:
        """Rotate, write keys and values to the cache, and return the queries.

        If the cache is `borrowed` from another layer, `qkv` holds only queries.
        """
        if borrowed and self._gated:
            raise ValueError("Gated heads cannot borrow a cache.")
        (rows, width), stored = qkv.shape, 0 if borrowed else self._kv_heads
        if width != self._query_width + stored * (self._dim + self._value_dim):
            raise ValueError("The rows do not hold these heads' queries, keys and values.")
        queries = self._gpu.empty(rows, self._query_heads * self._dim)
        keys, values = cache
        arguments = (
            *(queries, keys[0], values[0], qkv, self._rotary, positions, tables, blocks),
            *(self._query_heads, stored, self._dim, self._rotary.shape[1] // 2),
            *(keys.shape[2], keys.stride(0)),
        )
        if self._gated or self._interleaved or self._value_dim != self._dim:
            threads = 32 * (self._query_heads + stored)
            options = self._value_dim, int(self._gated), int(self._interleaved)
            self._gpu.launch("rotate_and_store_any", rows, threads, *arguments, *options)
        else:
            self._gpu.launch("rotate_and_store", rows, width // 16, *arguments)
        return queries

    def attend(
        self,
        cache: KeysAndValues,
        queries: Tensor,
        tables: Tensor,
        blocks: Tensor,
        sinks: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """`sinks` is a float32 score for each query head. `gates` is the `qkv` of gated heads."""
        gpu, rows, (keys, values) = self._gpu, len(queries), cache
        if sinks is not None and sinks.shape != (self._query_heads,):
            raise ValueError("Each query head needs a sink.")
        out = gpu.empty(rows, self._query_heads * self._value_dim)
        # Only the GPU knows how many pieces there are. Programs take several, or none.
        fill = 2 * gpu.chip.processors // self._kv_heads
        programs = fill + min(rows, 2 * gpu.chip.processors) + rows // self._tile_tokens
        gpu.launch_triton(
            _attend,
            (self._kv_heads, min(programs, 65535)),
            *(out, queries, keys[0], values[0], tables, blocks, sinks, gates),
            *(self._piece_count, self._pieces),
            *(self._partials, self._tickets, self._scale, self._cap or None, self._window or None),
            GROUP=self._query_heads // self._kv_heads,
            GROUP_LANES=self._group_lanes,
            LANES=self._lanes,
            SLOT_LANES=self._slot_lanes,
            DIM=self._dim,
            WIDTH=self._width,
            VALUE_DIM=self._value_dim,
            VALUE_WIDTH=self._value_width,
            BLOCK=keys.shape[2],
            BLOCK_STRIDE=keys.stride(0),
            KEYS=self._keys,
            SPLIT=SPLIT_KEYS,
            num_warps=4 if self._lanes * self._widest <= 64 * 128 else 8,
            # Half the stages go to the block table, so keys and values load one or two blocks
            # ahead.
            num_stages=self._stages,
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
    sinks: tl.tensor,
    gates: tl.tensor,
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
    VALUE_DIM: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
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

        lane, dim, value_dim = tl.arange(0, LANES), tl.arange(0, WIDTH), tl.arange(0, VALUE_WIDTH)
        at, live = _locate(row, tokens, lane, dim, GROUP, GROUP_LANES, DIM)
        query = tl.load(queries + at, live, 0.0)
        horizon = position + lane // GROUP_LANES
        all_peak, all_mass, all_sums = _empty_softmax(LANES, VALUE_WIDTH)
        peak, mass, sums = _empty_softmax(LANES, VALUE_WIDTH)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            block = tl.load(blocks + table + key // BLOCK, key < context, 0).to(tl.int64)
            # Past the context there may be another sequence's NaN, so it must not be loaded.
            kept = key[:, None] < context
            if window is not None:  # The blocks before it have been given to others.
                kept &= key[:, None] >= oldest
            cached, written = _in_cache(block, key, kept, dim, DIM, BLOCK, BLOCK_STRIDE)
            scores = tl.dot(query, tl.trans(tl.load(keys + cached, written, 0.0))) * scale
            # Merge between the two dots, when neither is in flight. Anywhere else, ptxas would
            # serialise them.
            if (first % SPLIT == 0) & (first > start):
                all_peak, all_mass, all_sums = _merge(
                    all_peak, all_mass, all_sums, peak, mass, sums
                )
                peak, mass, sums = _empty_softmax(LANES, VALUE_WIDTH)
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
            if VALUE_DIM != DIM:
                cached, written = _in_cache(
                    block, key, kept, value_dim, VALUE_DIM, BLOCK, BLOCK_STRIDE
                )
            value = tl.load(values + cached, written, 0.0)
            sums = tl.dot(weights.to(value.dtype), value, sums * decay[:, None])
        all_peak, all_mass, all_sums = _merge(all_peak, all_mass, all_sums, peak, mass, sums)

        if VALUE_DIM != DIM:
            at, live = _locate(row, tokens, lane, value_dim, GROUP, GROUP_LANES, VALUE_DIM)
        if slot < 0:
            result = _normalize(all_peak, all_mass, all_sums, sinks, lane, GROUP, GROUP_LANES)
            _write(out + at, live, result, gates, row, GROUP, GROUP_LANES, DIM)
        else:
            mine = _slot(partials, slot + split - first_split, lane, value_dim, SLOT_LANES)
            tl.store(mine[0], all_peak, lane < SLOT_LANES)
            tl.store(mine[1], all_mass, lane < SLOT_LANES)
            tl.store(mine[2], all_sums, live)
            splits = position // SPLIT + 1 - first_split
            if arrives_last(tickets + slot * heads + head, splits):
                few = tl.arange(0, SLOT_LANES)
                to, used = _locate(row, tokens, few, value_dim, GROUP, GROUP_LANES, VALUE_DIM)
                top, total, summed = _merge_slots(used, partials, slot, splits, few, value_dim)
                merged = _normalize(top, total, summed, sinks, few, GROUP, GROUP_LANES)
                _write(out + to, used, merged, gates, row, GROUP, GROUP_LANES, DIM)


@triton.jit
def _in_cache(
    block: tl.tensor,
    key: tl.tensor,
    kept: tl.tensor,
    dim: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> Any:
    """Return the offsets of some tokens' keys or values, and a mask of those to load."""
    at = block * BLOCK_STRIDE + (tl.program_id(0) * BLOCK + key % BLOCK) * DIM
    return at[:, None] + dim[None, :], kept & (dim[None, :] < DIM)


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
    live: tl.tensor,
    partials: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    lane: tl.tensor,
    dim: tl.tensor,
) -> Any:
    peak, mass, sums = _empty_softmax(lane.shape[0], dim.shape[0])
    for slot in tl.range(first, first + count, loop_unroll_factor=4):
        theirs = _slot(partials, slot, lane, dim, lane.shape[0])
        next_peak = tl.load(theirs[0], cache_modifier=".cg")
        next_mass = tl.load(theirs[1], cache_modifier=".cg")
        next_sums = tl.load(theirs[2], live, 0.0, cache_modifier=".cg")
        peak, mass, sums = _merge(peak, mass, sums, next_peak, next_mass, next_sums)
    return peak, mass, sums


@triton.jit
def _normalize(
    peak: tl.tensor,
    mass: tl.tensor,
    sums: tl.tensor,
    sinks: tl.tensor,
    lane: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
) -> Any:
    """Divide by the softmax's denominator, which a sink joins after all the splits are merged."""
    if sinks is not None:
        member = lane % GROUP_LANES
        sink = tl.load(sinks + tl.program_id(0) * GROUP + member, member < GROUP, 0.0)
        mass += tl.exp2(sink * _LOG2_E - peak)
    return sums * (1.0 / mass)[:, None]


@triton.jit
def _write(
    out: tl.tensor,
    live: tl.tensor,
    result: tl.tensor,
    gates: tl.tensor,
    row: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    # Rounding before the gate, as transformers does, also halves the registers that are in use.
    result = result.to(out.dtype.element_ty)
    if gates is not None:
        lane, dim = tl.arange(0, result.shape[0]), tl.arange(0, result.shape[1])
        width = tl.num_programs(0) * (2 * GROUP + 2) * DIM
        query = tl.program_id(0) * GROUP + lane % GROUP_LANES
        at = lane // GROUP_LANES * width + (2 * query + 1) * DIM
        gate = tl.load(gates + row.to(tl.int64) * width + (at[:, None] + dim[None, :]), live, 0.0)
        gated = result.to(tl.float32) / (1.0 + tl.exp2(gate.to(tl.float32) * -_LOG2_E))
        result = gated.to(out.dtype.element_ty)
    tl.store(out, result, live)
