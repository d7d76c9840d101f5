"""Drafting with a small model.

It reads a sequence only when it is about to draft for it, and so costs nothing while drafting does
not pay. By then a sliding window may have moved on, so all of its layers are in the cache group
that keeps every token, which is the first.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

from tokenmill_worker.cache.batch_builder import BatchBuilder
from tokenmill_worker.models.runnable import RunnableModel
from tokenmill_worker.ops.interface import Ints, SampleParams, Tensor
from tokenmill_worker.speculation.acceptance import DraftKind
from tokenmill_worker.speculation.cost_model import CostModel, StepTimes
from tokenmill_worker.speculation.proposal import Proposal

_ANY = DraftKind("any", 0.7)
# By the draft model's own probability for its token, in fifths.
_BY_CONFIDENCE = [DraftKind(key, prior) for key, prior in enumerate((0.3, 0.45, 0.6, 0.78, 0.94))]


@dataclass
class _Progress:
    """How much of one sequence is in the draft model's KV cache."""

    computed: int = 0
    drafted: list[int] = field(default_factory=list)
    """The draft tokens that are in the cache, after the computed tokens."""
    hashes: list[int] = field(default_factory=list)
    """For each full block, a hash of every token up to the block's end."""


@dataclass
class DraftModel(Generic[Tensor]):
    """A `Drafter`. It reads a long prompt over several steps, while the sequence keeps decoding."""

    model: RunnableModel[Tensor]
    times: StepTimes
    vocab_size: int
    """The number of tokens that both models have. Their vocabularies may differ in padding."""
    _progress: dict[int, _Progress] = field(default_factory=dict)

    @property
    def block_size(self) -> int:
        return self.model.cache.layout.block_size

    def draft(self, proposals: Sequence[Proposal], costs: CostModel) -> None:
        total = len(proposals)
        while proposals := [proposal for proposal in proposals if self._has_room(proposal)]:
            # The proposals that are still growing share the cost of the draft model's pass.
            count = len(proposals)
            pass_cost = self.times(count) / costs.step_seconds * total / count
            row_cost = costs.draft_token(len(proposals[0].tokens))
            worthwhile = [p for p in proposals if p.worth_extending(_ANY, pass_cost + row_cost)]
            if len(worthwhile) == count:
                proposals = self._draft_one_token(proposals, pass_cost, row_cost)
            else:
                proposals = worthwhile

    def release(self, id: int) -> None:
        self._progress.pop(id, None)

    def _has_room(self, proposal: Proposal) -> bool:
        room = min(self.model.max_len, proposal.request.blocks.lengths[0] * self.block_size)
        return proposal.position + len(proposal.tokens) <= room

    def _draft_one_token(
        self, proposals: Sequence[Proposal], pass_cost: float, row_cost: float
    ) -> list[Proposal]:
        """Run the draft model once, and return the proposals that took its token."""
        model, ops = self.model, self.model.ops
        builder, ready, last_rows = model.batch_builder(), [], []
        for proposal in proposals:
            if len(builder) < model.max_rows and self._feed(builder, proposal):
                ready.append(proposal)
                last_rows.append(len(builder) - 1)
        hidden = model.forward(builder.build())
        if not ready:
            return []
        logits = model.logits(hidden, last_rows)
        tokens = ops.sample(logits, [self._sample_params(own) for own in ready]).tokens()
        scores = ops.score(logits, [max(token, 0) for token in tokens], 0)
        taken = []
        for proposal, token, score in zip(ready, tokens, scores, strict=True):
            if score and 0 <= token < self.vocab_size:
                proposal.add_cost(pass_cost)
                kind = _BY_CONFIDENCE[int(math.exp(score.logprob) * 4.999)]
                if proposal.offer(token, row_cost, kind, _ANY):
                    taken.append(proposal)
        return taken

    def _sample_params(self, proposal: Proposal) -> SampleParams:
        """Use the target model's random numbers, so that even sampled tokens tend to agree."""
        how, position = proposal.request.sampling, proposal.position + len(proposal.tokens)
        top_k = min(how.top_k, self.vocab_size)
        return SampleParams(how.seed, position, how.temperature, top_k, how.top_p, how.min_p)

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
