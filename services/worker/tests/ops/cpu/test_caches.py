"""A KV cache takes memory for the blocks that steps write, and for no others."""

import ctypes
import mmap

import numpy as np
import pytest

from tokenmill_worker.ops.cpu.backend import CpuOps
from tokenmill_worker.ops.interface import Batch, Heads


def resident(array):
    """The share of its pages that are in memory."""
    start = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    pages = np.zeros(array.nbytes // mmap.PAGESIZE, np.uint8)
    size = ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), size, pages.ctypes) == 0
    return (pages & 1).mean()


@pytest.fixture
def ops():
    return CpuOps("portable", 2)


def recorded(ops, positions=0):
    """A step over three caches of 4 KiB blocks. With no positions, attention refuses to run."""
    rotary = np.ones((positions, 64), np.float32)
    layers = ops.attention(Heads(1, 1, 64, 1.0), rotary, 3, 8192, 16)
    qkv = np.ones((1, 192), np.float32)

    def forward(batch):
        return [layer(qkv, batch) for layer in layers][-1]

    replay = ops.record(forward, 1, 4)

    def step(position, blocks):
        replay(Batch(*(np.array(x, np.int32) for x in ([0], [position], [0], blocks))))

    return step, [layer.args[0] for layer in layers]


def test_a_step_claims_the_blocks_that_it_writes_in_its_own_model(ops):
    (_, others), (step, caches) = recorded(ops), recorded(ops)
    blocks = [5000, 1000, 3000, 7000]  # Further apart than huge pages reach.

    def claimed(caches):
        return [[resident(cache[block]) for block in blocks] for cache in caches]

    for position, expected in (0, [1, 0, 0, 0]), (15, [1, 0, 0, 0]), (16, [1, 1, 0, 0]):
        # Refused before attention touches anything, so what is there is the claim's doing.
        with pytest.raises(ValueError, match="past the rotary table"):
            step(position, blocks)
        assert claimed(caches) == [expected] * 3
    assert claimed(others) == [[0, 0, 0, 0]] * 3


def test_a_claim_changes_no_value(ops):
    step, caches = recorded(ops)
    caches[1][9] = 7
    with pytest.raises(ValueError, match="past the rotary table"):
        step(0, [9])
    assert (caches[1][9] == 7).all()


@pytest.mark.parametrize("block", [-1, 8192])
def test_a_block_outside_the_cache_is_still_refused_by_name(ops, block):
    step, _ = recorded(ops, positions=64)
    with pytest.raises(ValueError, match="outside the cache"):
        step(0, [block])
