"""The sequences that a worker holds, and the rows that a step's chunks become."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from tokenmill_protocol.messages import Chunk, Step
from tokenmill_worker.ops.interface import Batch, Ints

_Item = TypeVar("_Item")


@dataclass
class Held:
    tokens: list[int]
    blocks: list[int]
    unscored: range
    """The positions whose logits are still needed, to score the prompt token after each."""
    draft: list[int] = field(default_factory=list)
    """A guess at the next tokens, for the next step to check."""


class Span(NamedTuple):
    """A chunk's place in the batch."""

    chunk: Chunk
    draft: list[int]
    draw_rows: range
    """The chunk's last row, and those of the draft."""
    scored_rows: range
    scored_tokens: list[int]


class Outcome(NamedTuple):
    """What the other ranks must learn of a chunk that samples."""

    tokens: list[int]
    next_draft: list[int]


class Rows:
    """A `Batch` in the making."""

    def __init__(self) -> None:
        self._columns: Batch[list[int]] = Batch([], [], [], [])

    def __len__(self) -> int:
        return len(self._columns.tokens)

    def add(self, tokens: list[int], start: int, blocks: list[int]) -> None:
        columns = self._columns
        columns.tokens.extend(tokens)
        columns.positions.extend(range(start, start + len(tokens)))
        columns.tables.extend([len(columns.blocks)] * len(tokens))
        columns.blocks.extend(blocks)

    def batch(self) -> Batch[Ints]:
        return Batch(*(np.array(column, np.int32) for column in self._columns))


def release_and_admit(step: Step, held: dict[int, Held]) -> None:
    for released in step.released:
        del held[released]
    for new in step.admitted:
        end = 0 if new.sampling.prompt_logprobs is None else new.prompt_len - 1
        held[new.id] = Held(new.tokens, new.blocks, range(new.scored, end))


def lay_out(chunks: list[Chunk], held: Mapping[int, Held]) -> tuple[Batch[Ints], list[Span]]:
    rows, spans = Rows(), []
    for chunk in chunks:
        sequence = held[chunk.id]
        sequence.blocks += chunk.new_blocks
        tokens = sequence.tokens
        # The chunk may have been planned on a token that the last step did not draw.
        start = min(chunk.start, len(tokens) - 1)
        end = start + chunk.count
        to_row = len(rows) - start
        draft, sequence.draft = sequence.draft[: chunk.draft], []
        rows.add(tokens[start:end] + draft, start, sequence.blocks)
        first = stop = 0
        if sequence.unscored:
            first, stop = sequence.unscored.start, min(end, sequence.unscored.stop)
            sequence.unscored = sequence.unscored[max(stop - first, 0) :]
        scored = range(first + to_row, stop + to_row)
        drawn = range(end - 1 + to_row, len(rows))
        spans.append(Span(chunk, draft, drawn, scored, tokens[first + 1 : stop + 1]))
    return rows.batch(), spans


def draw_groups(spans: Sequence[Span], most_rows: int) -> Iterator[list[Span]]:
    """The spans that sample, so grouped that each group's logits can be held at once."""
    group: list[Span] = []
    rows = 0
    for span in spans:
        if span.chunk.sample:
            if group and rows + len(span.draw_rows) > most_rows:
                yield group
                group, rows = [], 0
            group.append(span)
            rows += len(span.draw_rows)
    if group:
        yield group


def logit_slices(items: Sequence[_Item], rows: int) -> Iterator[Sequence[_Item]]:
    return (items[first : first + rows] for first in range(0, len(items), rows))
