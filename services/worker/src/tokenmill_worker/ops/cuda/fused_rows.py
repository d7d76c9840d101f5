"""Which rows of a fused matrix each of its parts takes."""

import itertools
from collections.abc import Sequence

from tokenmill_worker.ops.interface import Projection

WHOLE = [slice(None)]
# Gate and up alternate, so that one tile has both values for each of its outputs.
ALTERNATING = [slice(0, None, 2), slice(1, None, 2)]


def side_by_side(parts: Sequence[Projection]) -> list[slice]:
    ends = itertools.accumulate((len(part.weight) for part in parts), initial=0)
    return [slice(start, end) for start, end in itertools.pairwise(ends)]
