"""Drafting with a small model.

It reads a sequence only when it is about to draft for it, and so costs nothing while drafting does
not pay. By then a sliding window may have moved on, so all of its layers are in the cache group
that keeps every token, which is the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenmill_worker.cache.batch_builder import BatchBuilder
from tokenmill_worker.ops.arrays import Ints, Tensor
from tokenmill_worker.speculation.model_drafter import ModelDrafter
from tokenmill_worker.speculation.proposal import Proposal


@dataclass
class _Progress:
    """How much of one sequence is in the draft model's KV cache."""

    computed: int = 0
    drafted: list[int] = field(default_factory=list)
    """The draft tokens that are in the cache, after the computed tokens."""
    hashes: list[int] = field(default_factory=list)
    """For each full block, a hash of every token up to the block's end."""


@dataclass
class DraftModel(ModelDrafter[Tensor]):
    """A `Drafter`. It reads a long prompt over several steps, while the sequence keeps decoding."""

    _progress: dict[int, _Progress] = field(default_factory=dict)

    def release(self, id: int) -> None:
        self._progress.pop(id, None)

    def _run(self, proposals: Sequence[Proposal]) -> tuple[list[Proposal], Tensor] | None:
        model = self.model
        builder, ready, last_rows = model.batch_builder(), [], []
        for proposal in proposals:
            if len(builder) < model.max_rows and self._feed(builder, proposal):
                ready.append(proposal)
                last_rows.append(len(builder) - 1)
        hidden = model.forward(builder.build())
        return (ready, model.logits(hidden, last_rows)) if ready else None

    def _feed(self, builder: BatchBuilder, proposal: Proposal) -> bool:
        """Add rows for the tokens that the KV cache lacks, and say whether all of them fit."""
        tokens, blocks, size = proposal.request.tokens, proposal.request.blocks, self.block_size
        progress = self._progress.setdefault(proposal.request.id, _Progress())
        if proposal.tokens:
            start, new = len(tokens) + len(progress.drafted), proposal.tokens[-1:]
            progress.drafted += new
        else:
            start = self._first_missing(progress, tokens, blocks.pages[0])
            new = tokens[start : start + self.model.max_rows - len(builder)]
            progress.computed, progress.drafted = start + len(new), []
        builder.add([token if token < self.vocab_size else 0 for token in new], start, blocks)
        # A page's tag says what this model has in it, so that a cached prefix is not read again.
        for index in range(start // size, -(-(start + len(new)) // size)):
            full = (index + 1) * size <= progress.computed
            self.model.cache.tags[blocks.pages[0][:, index]] = progress.hashes[index] if full else 0
        return progress.computed == len(tokens)

    def _first_missing(self, progress: _Progress, tokens: list[int], pages: Ints) -> int:
        """Return the first position to compute, past accepted draft tokens and cached blocks."""
        size, hashes, start = self.block_size, progress.hashes, progress.computed
        tags = self.model.cache.tags
        for at in range(len(hashes) * size, len(tokens) - size + 1, size):
            hashes.append(hash((*hashes[-1:], *tokens[at : at + size])))
        for drafted, sampled in zip(progress.drafted, tokens[start:], strict=False):
            if drafted != sampled:
                break
            start += 1
        for index in range(progress.computed // size, start // size):
            tags[pages[:, index]] = hashes[index]
        while (index := start // size) < len(hashes):
            if (tags[pages[:, index]] != hashes[index]).any():
                break
            start = (index + 1) * size
        return min(start, len(tokens) - 1)
