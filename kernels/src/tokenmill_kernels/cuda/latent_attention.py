"""Paged latent attention in its absorbed form, with the same bits in a prefill as in a decode.

Every head reads the same cached token, whose latent is both a part of its key and all of its
value. So a tile is some heads of one token, and each key is loaded once for both dots. Splits of
the keys are computed and merged as in attention.py. In sparse attention, a row's picks take the
place of its context.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill_kernels.cuda.attention import (
    _PIECE_WORDS,
    SPLIT_KEYS,
    _empty_softmax,
    _merge,
    _slot,
)
from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.ordering import arrives_last, await_previous_kernel

# How many splits' results can be waiting to be merged, for each streaming multiprocessor.
_SLOTS_PER_PROCESSOR = 4
# A tile's heads. Each has two float32 sums for every dimension of the latent, all in registers.
_LANES = 16
_KEYS = 32
_LOG2_E = tl.constexpr(math.log2(math.e))


class PagedLatentAttention:
    """Owns the plan of a step and the scratch memory, which a model's layers share.

    A layer's KV cache is [block, token, latent and then rotated key].
    """

    def __init__(
        self,
        gpu: Gpu,
        heads: int,
        rank: int,
        query_dim: int,
        interleaved: bool,
        rotary: Tensor,
        scales: Tensor,
    ) -> None:
        self._gpu, self._rotary, self._scales = gpu, rotary, scales
        self._heads, self._rank, self._query_dim = heads, rank, query_dim
        self._interleaved = interleaved
        self._tiles = triton.cdiv(heads, _LANES)
        self._width = max(16, triton.next_power_of_2(rank))
        self._slots = _SLOTS_PER_PROCESSOR * gpu.chip.processors
        self._partials = gpu.empty(
            self._slots, self._tiles, _LANES * (self._width + 2), dtype=torch.float32
        )
        self._tickets = gpu.empty(self._slots, self._tiles, dtype=torch.int32).zero_()
        self._piece_count = gpu.empty(1, dtype=torch.int32).zero_()
        self._pieces = gpu.empty(0, _PIECE_WORDS.value, dtype=torch.int32)

    def plan(self, positions: Tensor, tables: Tensor, picks: Tensor | None = None) -> None:
        """Cut a step into pieces of work for `attend`, each of one token."""
        rows = len(positions)
        if picks is not None:
            lasts = self._gpu.empty(rows, dtype=torch.int32)
            positions = torch.clamp(positions, max=picks.shape[1] - 1, out=lasts)
        self._pieces = self._gpu.empty(rows + self._slots, _PIECE_WORDS.value, dtype=torch.int32)
        self._gpu.launch(
            "plan_attention",
            *(1, rows, self._piece_count, self._pieces, positions, tables, rows),
            *(1, 1, SPLIT_KEYS, self._slots, 0),
        )

    def store(
        self,
        cache: Tensor,
        queries: Tensor,
        latents: Tensor,
        keys: Tensor,
        positions: Tensor,
        tables: Tensor,
        blocks: Tensor,
    ) -> Tensor:
        """Write latents and rotated keys to the cache, and return the queries' rotated parts."""
        (rows, stride), heads, rotary_dim = queries.shape, self._heads, self._rotary.shape[1]
        if (
            stride < heads * self._query_dim
            or latents.shape != (rows, self._rank)
            or len(keys) != rows
            or keys.shape[1] < rotary_dim
        ):
            raise ValueError("The rows do not hold these heads' queries, latents and keys.")
        rotated = self._gpu.empty(rows, heads * rotary_dim)
        self._gpu.launch(
            "store_latent",
            *(rows, max(self._rank, heads * rotary_dim // 8), rotated, cache[0]),
            *(queries, latents, keys, self._rotary, positions, tables, blocks),
            *(stride, keys.shape[1], heads, self._query_dim, self._rank, rotary_dim // 2),
            *(int(self._interleaved), cache.shape[1], cache.stride(0)),
        )
        return rotated

    def attend(
        self,
        cache: Tensor,
        absorbed: Tensor,
        rotated: Tensor,
        positions: Tensor,
        tables: Tensor,
        blocks: Tensor,
        picks: Tensor | None = None,
    ) -> Tensor:
        gpu, rows, rotary_dim = self._gpu, len(rotated), self._rotary.shape[1]
        if absorbed.shape != (rows, self._heads * self._rank):
            raise ValueError("The rows do not hold these heads' absorbed queries.")
        if picks is not None and len(picks) != rows:
            raise ValueError("Each row needs picks.")
        out = gpu.empty(*absorbed.shape)
        # Only the GPU knows how many pieces there are. Programs take several, or none.
        programs = 2 * gpu.chip.processors // self._tiles + rows
        gpu.launch_triton(
            _attend_latent,
            (self._tiles, min(programs, 65535)),
            *(out, absorbed, rotated, cache[0], self._scales, tables, blocks),
            *(self._piece_count, self._pieces, self._partials, self._tickets),
            *(positions, picks, 0 if picks is None else picks.shape[1]),
            HEADS=self._heads,
            LANES=_LANES,
            RANK=self._rank,
            WIDTH=self._width,
            ROTARY=rotary_dim,
            ROTARY_WIDTH=max(16, triton.next_power_of_2(rotary_dim)),
            BLOCK=cache.shape[1],
            BLOCK_STRIDE=cache.stride(0),
            KEYS=_KEYS,
            SPLIT=SPLIT_KEYS,
            num_warps=8 if self._width > 128 else 4,
            # Half the stages go to the block table.
            num_stages=5 if gpu.chip.shared_bytes >= 160 << 10 else 3,
        )
        return out


@triton.jit(
    do_not_specialize=["top"], do_not_specialize_on_alignment=["positions", "tables", "blocks"]
)
def _attend_latent(
    out: tl.tensor,
    absorbed: tl.tensor,
    rotated: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    tables: tl.tensor,
    blocks: tl.tensor,
    piece_count: tl.tensor,
    pieces: tl.tensor,
    partials: tl.tensor,
    tickets: tl.tensor,
    positions: tl.tensor,
    picks: tl.tensor | None,
    top: tl.tensor,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_previous_kernel(OVERLAP)
    count = tl.load(piece_count)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        # Pieces are taken from the end, since a prefill's last tokens take the longest.
        piece = pieces + (count - 1 - index) * _PIECE_WORDS
        row, position = tl.load(piece), tl.load(piece + 2)
        table, split, slot = tl.load(tables + row), tl.load(piece + 3), tl.load(piece + 4)
        start, context = split * SPLIT, position + 1
        end = tl.where(slot < 0, context, tl.minimum(context, start + SPLIT))
        # With picks, the plan has the index of the last one in place of the row's position.
        scale = (
            tl.load(scales + (position if picks is None else tl.load(positions + row))) * _LOG2_E
        )

        lane, dim, turn = tl.arange(0, LANES), tl.arange(0, WIDTH), tl.arange(0, ROTARY_WIDTH)
        head = (tl.program_id(0) * LANES + lane)[:, None]
        query = row.to(tl.int64) * HEADS + head
        in_rank, in_rotary = dim[None, :] < RANK, turn[None, :] < ROTARY
        at, live = query * RANK + dim[None, :], (head < HEADS) & in_rank
        of_latent = tl.load(absorbed + at, live, 0.0)
        of_key = tl.load(rotated + query * ROTARY + turn[None, :], (head < HEADS) & in_rotary, 0.0)
        all_peak, all_mass, all_sums = _empty_softmax(LANES, WIDTH)
        peak, mass, sums = _empty_softmax(LANES, WIDTH)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            # Past the context there may be another sequence's NaN, so it must not be loaded.
            seen = key < context
            if picks is not None:
                key = tl.load(picks + row.to(tl.int64) * top + key, seen, 0)
            block = tl.load(blocks + table + key // BLOCK, seen, 0).to(tl.int64)
            token = cache + (block * BLOCK_STRIDE + key % BLOCK * (RANK + ROTARY))[:, None]
            latents = tl.load(token + dim[None, :], seen[:, None] & in_rank, 0.0)
            keys = tl.load(token + RANK + turn[None, :], seen[:, None] & in_rotary, 0.0)
            scores = tl.dot(of_latent, tl.trans(latents), tl.dot(of_key, tl.trans(keys))) * scale
            if (first % SPLIT == 0) & (first > start):
                all_peak, all_mass, all_sums = _merge(
                    all_peak, all_mass, all_sums, peak, mass, sums
                )
                peak, mass, sums = _empty_softmax(LANES, WIDTH)
            scores = tl.where(seen[None, :], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
            sums = tl.dot(weights.to(latents.dtype), latents, sums * decay[:, None])
        all_peak, all_mass, all_sums = _merge(all_peak, all_mass, all_sums, peak, mass, sums)

        if slot < 0:
            _write_latents(out + at, all_mass, all_sums, live)
        else:
            mine = _slot(partials, slot + split, lane, dim, LANES)
            tl.store(mine[0], all_peak)
            tl.store(mine[1], all_mass)
            tl.store(mine[2], all_sums, live)
            splits = position // SPLIT + 1
            if arrives_last(tickets + slot * tl.num_programs(0) + tl.program_id(0), splits):
                _merge_splits(out + at, live, partials, slot, splits, lane, dim)


@triton.jit
def _merge_splits(
    out: tl.tensor,
    live: tl.tensor,
    partials: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    lane: tl.tensor,
    dim: tl.tensor,
) -> None:
    peak, mass, sums = _empty_softmax(lane.shape[0], dim.shape[0])
    for slot in range(first, first + count):
        theirs = _slot(partials, slot, lane, dim, lane.shape[0])
        next_peak = tl.load(theirs[0], cache_modifier=".cg")
        next_mass = tl.load(theirs[1], cache_modifier=".cg")
        next_sums = tl.load(theirs[2], live, 0.0, cache_modifier=".cg")
        peak, mass, sums = _merge(peak, mass, sums, next_peak, next_mass, next_sums)
    _write_latents(out, mass, sums, live)


@triton.jit
def _write_latents(out: tl.tensor, mass: tl.tensor, sums: tl.tensor, live: tl.tensor) -> None:
    tl.store(out, (sums * (1.0 / mass)[:, None]).to(out.dtype.element_ty), live)
