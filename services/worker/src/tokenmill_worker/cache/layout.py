"""From what each layer keeps to cache groups, and to each layer's place in the cache's pages.

The cache is [plane, page, bytes], and any page can serve any group. A layer's block lies in one
plane of one page. If a group has more layers than a page has room for, each of its blocks takes
several pages, and the group has a block table for each of them.

A Llama of 32 layers has one group, 32 planes and one page to a block. A Gemma 3 with 40 windowed
and 8 full layers has 8 planes: a windowed block takes 5 pages, and a full one takes 1.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenmill_protocol.messages import CacheGroup

_ALIGNMENT = 64


class CacheSpec(NamedTuple):
    """What one layer's mixer keeps of a sequence."""

    token_bytes: int
    window: int = 0
    """Unless 0, a token needs only this many tokens' bytes, its own being the last."""


class StateSpec(NamedTuple):
    """What a recurrent mixer keeps of a sequence: one state, however long the sequence is."""

    pieces: tuple[int, ...]
    """The bytes of each part that must lie in one run of memory, such as a head's matrix."""


class Place(NamedTuple):
    """Where one layer finds its part of a block."""

    table: int
    """The row of `Batch.tables` that leads to the page."""
    plane: int
    start: int
    size: int


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    groups: tuple[CacheGroup, ...]
    """The same on every rank. A group that keeps every token comes first."""
    planes: int
    width: int
    """The bytes of one page in one plane."""
    places: tuple[Place | None, ...]
    """For each layer, or None if it keeps nothing."""

    @property
    def tables(self) -> int:
        """How many block tables a sequence has, which is the pages of one block in every group."""
        return sum(group.pages for group in self.groups)

    @property
    def block_bytes(self) -> int:
        """What one block in every group takes."""
        return self.tables * self.planes * self.width

    def first_table(self, group: int) -> int:
        return sum(earlier.pages for earlier in self.groups[:group])


def count_cells(specs: Sequence[CacheSpec | None], block_size: int) -> Counter[int]:
    """Return how many cells (one plane of one page) a block of these layers fills, by window."""
    counts: Counter[int] = Counter()
    for spec, cell in zip(specs, _pack(specs, block_size), strict=True):
        if spec and cell:
            counts[spec.window] = cell.number + 1
    return counts


def choose_groups(cells_by_rank: Sequence[Counter[int]]) -> tuple[CacheGroup, ...]:
    """Choose the largest page that leaves no cell empty, given each rank's `count_cells`."""
    windows = sorted(set(itertools.chain.from_iterable(cells_by_rank)))
    most = {window: max(cells[window] for cells in cells_by_rank) for window in windows}
    planes = math.gcd(*most.values())
    groups = tuple(CacheGroup(window, cells // planes) for window, cells in most.items())
    return groups or (CacheGroup(),)


def lay_out(
    specs: Sequence[CacheSpec | None], block_size: int, groups: tuple[CacheGroup, ...] | None = None
) -> CacheLayout:
    """Place one rank's layers. With several ranks, pass the `groups` that they have agreed on."""
    cells = count_cells(specs, block_size)
    groups = groups or choose_groups([cells])
    planes = max(1, *(math.ceil(cells[group.window] / group.pages) for group in groups))
    firsts = itertools.accumulate((group.pages for group in groups), initial=0)
    first_table = dict(zip((group.window for group in groups), firsts, strict=False))
    places: list[Place | None] = [None] * len(specs)
    for layer, (spec, cell) in enumerate(zip(specs, _pack(specs, block_size), strict=True)):
        if spec and cell:
            page, plane = divmod(cell.number, planes)
            size = spec.token_bytes * block_size
            places[layer] = Place(first_table[spec.window] + page, plane, cell.start, size)
    return CacheLayout(block_size, groups, planes, _width(specs, block_size), tuple(places))


class _Cell(NamedTuple):
    number: int
    """Among those of the layer's group."""
    start: int


def _pack(specs: Sequence[CacheSpec | None], block_size: int) -> list[_Cell | None]:
    """A cell is as wide as the widest layer's block. Narrower layers of a group share cells."""
    width = _width(specs, block_size)
    following: dict[int, _Cell] = {}
    cells: list[_Cell | None] = [None] * len(specs)
    for layer, spec in enumerate(specs):
        if spec:
            size = _aligned(spec.token_bytes * block_size)
            number, start = following.get(spec.window, (0, 0))
            cells[layer] = cell = (
                _Cell(number, start) if start + size <= width else _Cell(number + 1, 0)
            )
            following[spec.window] = cell._replace(start=cell.start + size)
    return cells


def _width(specs: Sequence[CacheSpec | None], block_size: int) -> int:
    return _aligned(max((spec.token_bytes * block_size for spec in specs if spec), default=1))


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
