"""No index that is out of range gets as far as a GPU's kernel, which would not look."""

import pytest

from tokenmill_worker.ops.cuda.bounds import TOKEN_RING_SIZE

from ..support.emulated_serving import MIB, start
from ..support.ops import batch_of


def test_a_step_is_checked_before_it_is_sent(model, machine):
    runner, facts = start(model, enforce_eager=True, kv_cache_memory_bytes=MIB)
    last = facts.num_blocks - 1

    def run(*columns):
        return runner._model.forward(batch_of(*columns))

    assert len(run([96], [63], [1], [0, last, 1, 2, 3])) == 1
    for *columns, cause in [
        ([97], [0], [0], [0], "outside the vocabulary"),
        ([~TOKEN_RING_SIZE], [0], [0], [0], "outside the vocabulary"),
        ([0], [64], [0], [0] * 5, "past the rotary table"),
        ([0], [-1], [0], [0], "past the rotary table"),
        ([0], [16], [-1], [0], "starts out of range"),
        ([0], [16], [0], [0], "too short"),
        ([0], [16], [0], [0, last + 1], "outside the cache"),
        ([0], [16], [0], [-1, 0], "outside the cache"),
        ([0, 0], [0], [0], [0], "each row needs"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run(*columns)
