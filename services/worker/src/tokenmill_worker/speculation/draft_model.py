"""Guessing with a small model.

Its KV cache has the same blocks as the model's, so the engine need not know of it. It reads a
sequence only when it is about to guess for it, and so costs nothing while guessing does not pay.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic

from tokenmill_worker.ops.interface import Batch, Draw, Ints, Ops, Tensor
from tokenmill_worker.speculation.cost_model import StepTimes
from tokenmill_worker.speculation.proposal import Bet, Clue
from tokenmill_worker.speculation.speculator import Prices, Stream
from tokenmill_worker.step.sequences import Rows

_ANY = Clue("any", 0.7)
# By the small model's own probability for its guess, in fifths.
_BY_CONFIDENCE = [Clue(fifth, prior) for fifth, prior in enumerate((0.3, 0.45, 0.6, 0.78, 0.94))]


@dataclass
class _Progress:
    computed: int = 0
    guessed: list[int] = field(default_factory=list)
    """Guesses that are in the cache, after the computed tokens."""
    hashes: list[int] = field(default_factory=list)
    """For each full block, of every token up to its end."""


@dataclass
class DraftModel(Generic[Tensor]):
    ops: Ops[Tensor]
    forward: Callable[[Batch[Ints]], Tensor]
    logits: Callable[[Tensor], Tensor]
    times: StepTimes
    vocab_size: int
    """What both models have: they may differ in padding."""
    max_len: int
    max_rows: int
    """In one pass. A longer prompt is read over several steps, while its stream keeps going."""
    block_size: int
    _progress: dict[int, _Progress] = field(default_factory=dict)
    _contents: dict[int, int] = field(default_factory=dict)
    """The hash of what each full block holds, by which a cached prefix is not read again."""

    def draft(self, bets: Sequence[tuple[Stream, Bet]], prices: Prices) -> None:
        streams = len(bets)
        while bets := [pair for pair in bets if self._has_room(*pair)]:
            # Those that go on share the cost of the pass.
            own = self.times(len(bets)) / prices.step_seconds * streams / len(bets)
            row = prices.row(len(bets[0][1].tokens))
            paying = [(stream, bet) for stream, bet in bets if bet.would_pay(_ANY, own + row)]
            bets = self._guess_one(bets, own, row) if len(paying) == len(bets) else paying

    def release(self, id: int) -> None:
        self._progress.pop(id, None)

    def _has_room(self, stream: Stream, bet: Bet) -> bool:
        room = min(self.max_len, len(stream.held.blocks) * self.block_size)
        return bet.position + len(bet.tokens) <= room

    def _guess_one(
        self, bets: Sequence[tuple[Stream, Bet]], own_price: float, row_price: float
    ) -> list[tuple[Stream, Bet]]:
        """Returns the bets that took their token."""
        rows, ready, last_rows = Rows(), [], []
        for stream, bet in bets:
            if len(rows) < self.max_rows and self._feed(rows, stream, bet):
                ready.append((stream, bet))
                last_rows.append(len(rows) - 1)
        hidden = self.forward(rows.batch())
        if not ready:
            return []
        logits = self.logits(self.ops.take(hidden, last_rows))
        tokens = self.ops.sample(logits, [self._draw(*pair) for pair in ready]).tokens()
        scores = self.ops.score(logits, [max(token, 0) for token in tokens], 0)
        taken = []
        for (stream, bet), token, score in zip(ready, tokens, scores, strict=True):
            if score and 0 <= token < self.vocab_size:
                bet.pay(own_price)
                clue = _BY_CONFIDENCE[int(math.exp(score.logprob) * 4.999)]
                if bet.offer(token, row_price, clue, _ANY):
                    taken.append((stream, bet))
        return taken

    def _draw(self, stream: Stream, bet: Bet) -> Draw:
        """With the noise that the model will use, so that even sampled tokens tend to agree."""
        how, position = stream.sampling, bet.position + len(bet.tokens)
        top_k = min(how.top_k, self.vocab_size)
        return Draw(how.seed, position, how.temperature, top_k, how.top_p, how.min_p)

    def _feed(self, rows: Rows, stream: Stream, bet: Bet) -> bool:
        """Add the rows that the cache lacks. False if not all of them fit."""
        tokens, blocks, size = stream.held.tokens, stream.held.blocks, self.block_size
        progress = self._progress.setdefault(stream.id, _Progress())
        if bet.tokens:
            start, new = len(tokens) + len(progress.guessed), bet.tokens[-1:]
            progress.guessed += new
        else:
            start = self._first_missing(progress, tokens, blocks)
            new = tokens[start : start + self.max_rows - len(rows)]
            progress.computed, progress.guessed = start + len(new), []
        # Not all of the blocks: they may reach past this model's context, and its tables' room.
        used = blocks[: -(-(start + len(new)) // size)]
        rows.add([token if token < self.vocab_size else 0 for token in new], start, used)
        for index in range(start // size, len(used)):
            if (index + 1) * size <= progress.computed:
                self._contents[blocks[index]] = progress.hashes[index]
            else:
                self._contents.pop(blocks[index], None)
        return progress.computed == len(tokens)

    def _first_missing(self, progress: _Progress, tokens: list[int], blocks: list[int]) -> int:
        size, hashes, start = self.block_size, progress.hashes, progress.computed
        for at in range(len(hashes) * size, len(tokens) - size + 1, size):
            hashes.append(hash((*hashes[-1:], *tokens[at : at + size])))
        for guessed, drawn in zip(progress.guessed, tokens[start:], strict=False):
            if guessed != drawn:
                break
            start += 1
        for index in range(progress.computed // size, start // size):
            self._contents[blocks[index]] = hashes[index]
        while (index := start // size) < len(hashes):
            if self._contents.get(blocks[index]) != hashes[index]:
                break
            start = (index + 1) * size
        return min(start, len(tokens) - 1)
