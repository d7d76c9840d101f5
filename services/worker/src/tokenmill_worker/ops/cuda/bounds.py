"""The CUDA kernels trust their indices, so each is checked on the host before it is uploaded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill_worker.ops.arrays import Ints
from tokenmill_worker.ops.batch import NO_STATE, PREVIOUS_ROW, Batch
from tokenmill_worker.ops.interface import SampleParams

TOKEN_RING_SIZE = 1 << 17
"""The size of the GPU's ring of sampled tokens, into which a placeholder (a negative token) points.

It is far more than one step samples.
"""


def require_within(indices: Ints | Sequence[int], low: int, end: int, fault: str) -> None:
    values = np.asarray(indices)
    if values.size and not (low <= values.min() and values.max() < end):
        raise ValueError(fault)


def check_sample_params(params: Sequence[SampleParams], vocab_size: int) -> None:
    edited = [row.edit_tokens for row in params if row.edit_tokens is not None]
    if edited:
        require_within(np.concatenate(edited), 0, vocab_size, "a token is outside the vocabulary")
    if any(p.allowed is not None and len(p.allowed) != -(-vocab_size // 32) for p in params):
        raise ValueError("the mask needs one bit for each token")


class StepBounds(NamedTuple):
    vocab_size: int
    positions: int
    pages: int
    block_size: int
    state_pages: int = 0
    """Unless 0, the last three tables name recurrent states."""

    def check(self, batch: Batch[Ints]) -> None:
        tokens, positions, tables, blocks = batch
        if not len(tokens) == len(positions) == tables.shape[1]:
            raise ValueError("each row needs a position and a table")
        require_within(
            tokens, -TOKEN_RING_SIZE, self.vocab_size, "a token is outside the vocabulary"
        )
        require_within(positions, 0, self.positions, "a position is past the rotary table")
        if self.state_pages:
            tables, states = tables[:-3], tables[-3:]
            last = max(len(blocks) - self.state_pages, NO_STATE)
            require_within(states, PREVIOUS_ROW, last + 1, "a state's pages are out of range")
            require_within(states[0, :1], NO_STATE, last + 1, "the first row has no row before it")
        require_within(tables, 0, len(blocks), "a block table starts out of range")
        lasts = tables + positions // self.block_size
        require_within(lasts, 0, len(blocks), "a block table is too short")
        require_within(blocks, 0, self.pages, "a block is outside the cache")
