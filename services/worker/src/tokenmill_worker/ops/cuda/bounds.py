"""The CUDA kernels trust their indices, so each is checked on the host before it is uploaded."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill_worker.ops.interface import Batch, Draw, Ints, Tensor

DRAWN_TOKENS = 1 << 17
"""The ring that a negative token points into. It is far longer than one step's draws."""


def require_within(indices: Ints | Sequence[int], low: int, end: int, fault: str) -> None:
    values = np.asarray(indices)
    if values.size and not (low <= values.min() and values.max() < end):
        raise ValueError(fault)


def check_draws(draws: Sequence[Draw], vocab_size: int) -> None:
    edited = [draw.edit_tokens for draw in draws if draw.edit_tokens is not None]
    if edited:
        require_within(np.concatenate(edited), 0, vocab_size, "a token is outside the vocabulary")
    if any(d.allowed is not None and len(d.allowed) != -(-vocab_size // 32) for d in draws):
        raise ValueError("the mask needs one bit for each token")


class StepBounds(NamedTuple):
    vocab_size: int
    positions: int
    blocks: int
    block_size: int

    def guard(self, forward: Callable[[Batch[Ints]], Tensor]) -> Callable[[Batch[Ints]], Tensor]:
        def checked(batch: Batch[Ints]) -> Tensor:
            tokens, positions, tables, blocks = batch
            if not len(tokens) == len(positions) == len(tables):
                raise ValueError("each row needs a position and a table")
            require_within(
                tokens, -DRAWN_TOKENS, self.vocab_size, "a token is outside the vocabulary"
            )
            require_within(positions, 0, self.positions, "a position is past the rotary table")
            require_within(tables, 0, len(blocks), "a block table starts out of range")
            lasts = tables + positions // self.block_size
            require_within(lasts, 0, len(blocks), "a block table is too short")
            require_within(blocks, 0, self.blocks, "a block is outside the cache")
            return forward(batch)

        return checked
