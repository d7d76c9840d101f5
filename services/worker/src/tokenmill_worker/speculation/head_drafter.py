"""Drafting with an MTP or EAGLE-3 head.

The head's row at a position takes the model's hidden state there and the next token. Hidden states
are not kept, so the head fills its KV cache in every step, and a cached prefix brings that along.
If a prompt leaves a cached prefix exactly at a block's end, the head's last cached row was made
with another next token. That can change draft tokens, but no answer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenmill_worker.cache.batch_builder import BatchBuilder
from tokenmill_worker.cache.block_table import BlockTable
from tokenmill_worker.models.draft_head import DraftHead
from tokenmill_worker.models.runnable import RunnableModel
from tokenmill_worker.ops.arrays import Tensor
from tokenmill_worker.speculation.cost_model import StepTimes
from tokenmill_worker.speculation.model_drafter import ModelDrafter
from tokenmill_worker.speculation.proposal import Proposal

# The logit of a token that the head lacks. It is finite in float16.
_NEVER = -30_000.0


class ComputedChunk(NamedTuple):
    """A chunk that the model has run, and sampled from if it was to."""

    id: int
    tokens: list[int]
    """All of the sequence's tokens, with those just sampled."""
    blocks: BlockTable
    start: int
    """The position of its first row."""
    rows: range
    """Its rows in the model's batch, with those of draft tokens."""


class HeadDrafter(ModelDrafter[Tensor]):
    """A `Drafter` that must `read` every step before it drafts."""

    def __init__(
        self,
        model: RunnableModel[Tensor],
        head: DraftHead[Tensor],
        times: StepTimes,
        vocab_size: int,
    ) -> None:
        """`head` is the network of `model`."""
        super().__init__(model, times, vocab_size)
        self._head = head
        self._wide: Tensor | None = None
        self._wide_rows = 0
        self._hidden: Tensor | None = None
        self._rows: dict[int, int] = {}
        """By sequence, the row of `_hidden` from which its latest token or draft token came."""

    def read(self, hidden: Tensor, chunks: Sequence[ComputedChunk]) -> None:
        """Fill the head's KV cache from the model's hidden states for one step."""
        builder = self.model.batch_builder()
        rows: list[int] = []
        self._rows = {}
        for chunk in chunks:
            # This leaves out the rows of rejected draft tokens.
            following = chunk.tokens[chunk.start + 1 : chunk.start + 1 + len(chunk.rows)]
            if following:
                builder.add(following, chunk.start, chunk.blocks)
                rows += chunk.rows[: len(following)]
                self._rows[chunk.id] = len(rows) - 1
        if rows:
            self._hidden = self._head.from_model(hidden, rows)
            self._forward(builder, self._hidden, outputs=False)

    def release(self, id: int) -> None:
        self._rows.pop(id, None)

    def _run(self, proposals: Sequence[Proposal]) -> tuple[list[Proposal], Tensor] | None:
        ready = [proposal for proposal in proposals if proposal.request.id in self._rows]
        if not ready or self._hidden is None:
            return None
        builder = self.model.batch_builder()
        for own in ready:
            latest = (own.tokens or own.request.tokens)[-1:]
            builder.add(latest, own.position + len(own.tokens) - 2, own.request.blocks)
        previous = self.model.ops.take(self._hidden, [self._rows[own.request.id] for own in ready])
        self._hidden = self._forward(builder, previous, outputs=True)
        self._rows = {own.request.id: row for row, own in enumerate(ready)}
        logits = self.model.logits(self._hidden, range(len(ready)))
        return ready, self._for_every_token(logits, len(ready))

    def _for_every_token(self, logits: Tensor, count: int) -> Tensor:
        """Put each logit in its token's column, since the noise that samples goes by column."""
        if self._head.vocabulary is None:
            return logits
        ops = self.model.ops
        if self._wide is None or count > self._wide_rows:
            self._wide = ops.upload(np.full((count, self.vocab_size), _NEVER, np.float32))
            self._wide_rows = count
        ops.put(self._wide, np.arange(count, dtype=np.int32), logits, self._head.vocabulary)
        return ops.take(self._wide, range(count))

    def _forward(self, builder: BatchBuilder, previous: Tensor, outputs: bool) -> Tensor:
        self._head.previous.cover(np.arange(len(builder), dtype=np.int32), previous)
        hidden = self.model.forward(builder.build(), outputs)
        self._head.previous.clear()
        return hidden
