"""The ranks that draw no tokens, and how they learn those that were drawn.

Whether a chunk draws a token depends on timing, since its grammar may be late. So one rank decides,
the first of the last stage, and the others are told.
"""

from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple

import numpy as np
import torch

from tokenmill_protocol.messages import Step
from tokenmill_worker.distributed.gloo import GlooCommunicator
from tokenmill_worker.lora.adapters import Adapters
from tokenmill_worker.models.collectives import Links
from tokenmill_worker.ops.interface import Batch, Ints, Ops, Tensor
from tokenmill_worker.step.sequences import (
    Held,
    Outcome,
    draw_groups,
    lay_out,
    logit_slices,
    release_and_admit,
)

_NO_TOKEN = -1


def announce(
    everyone: GlooCommunicator, links: Links[Tensor], longest_draft: int, outcomes: list[Outcome]
) -> None:
    links.check()
    if outcomes:
        table = _blank_table(len(outcomes), longest_draft)
        for row, parts in enumerate(outcomes):
            for part, tokens in enumerate(parts):
                table[row, part, : len(tokens)] = tokens
        for peer in range(everyone.size):
            if peer != everyone.rank:
                everyone.send(torch.from_numpy(table), peer)


def _blank_table(outcomes: int, longest_draft: int) -> Ints:
    return np.full((outcomes, len(Outcome._fields), 1 + longest_draft), _NO_TOKEN, np.int32)


class _Draws(NamedTuple):
    """One step's tokens, on their way."""

    ids: list[int]
    table: Ints
    wait: Callable[[], object]


class Follower(Generic[Tensor]):
    def __init__(
        self,
        ops: Ops[Tensor],
        forward: Callable[[Batch[Ints]], Tensor],
        logits: Callable[[Tensor], Tensor] | None,
        links: Links[Tensor],
        everyone: GlooCommunicator,
        leader: int,
        longest_draft: int,
        adapters: Adapters[Tensor] | None,
    ) -> None:
        self.adapters = adapters
        self._ops = ops
        self._forward = forward
        self._logits = logits
        self._links = links
        self._everyone = everyone
        self._leader = leader
        self._longest_draft = longest_draft
        self._held: dict[int, Held] = {}
        self._awaited: deque[_Draws] = deque()

    def run(self, step: Step) -> None:
        self._learn_tokens({*step.released, *(chunk.id for chunk in step.chunks)})
        release_and_admit(step, self._held)
        if not step.chunks:
            return

        batch, spans = lay_out(step.chunks, self._held)
        sampling = [span for span in spans if span.chunk.sample]
        if sampling:
            table = _blank_table(len(sampling), self._longest_draft)
            wait = self._everyone.start_receive(torch.from_numpy(table), self._leader)
            self._awaited.append(_Draws([span.chunk.id for span in sampling], table, wait))
        if self.adapters:
            self.adapters.prepare(step, batch, spans)
        hidden = self._forward(batch)
        if self._logits:
            most = self._ops.logit_rows
            scored = [list(rows) for s in spans for rows in logit_slices(s.scored_rows, most)]
            drawn = [[r for s in group for r in s.draw_rows] for group in draw_groups(spans, most)]
            for rows in scored + drawn:
                if self.adapters:
                    self.adapters.prepare_logits(rows)
                self._logits(self._ops.take(hidden, rows))
        self._links.check()

    def _learn_tokens(self, needed: set[int]) -> None:
        """Of these sequences only. To wait for others would hold up the pipeline."""
        while any(not needed.isdisjoint(draws.ids) for draws in self._awaited):
            draws = self._awaited.popleft()
            draws.wait()
            for id, parts in zip(draws.ids, draws.table.tolist(), strict=True):
                tokens, draft = ([token for token in part if token != _NO_TOKEN] for part in parts)
                self._held[id].tokens += tokens
                self._held[id].draft = draft
