"""A KV cache takes memory as far as the load has reached, and no further."""

import ctypes
import mmap

import numpy as np

from tokenmill_worker.ops.cpu import CpuOps
from tokenmill_worker.ops.interface import Batch, Heads


def resident(array):
    """The share of its pages that are in memory."""
    start = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    pages = np.zeros(array.nbytes // mmap.PAGESIZE, np.uint8)
    size = ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), size, pages.ctypes) == 0
    return (pages & 1).mean()


def test_a_step_claims_its_own_models_caches_up_to_its_last_block():
    ops, heads, rotary = CpuOps("portable", 2), Heads(1, 1, 64, 1.0), np.ones((16, 64), np.float32)
    layers, others = (ops.attention(heads, rotary, 3, 8192, 16) for _ in range(2))
    qkv, zero = np.ones((1, 192), np.float32), np.zeros(1, np.int32)

    def record(layers):
        return ops.record(lambda batch: [layer(qkv, batch) for layer in layers][-1], 1, 1)

    record(others)
    replay, caches = record(layers), [layer.args[0] for layer in layers]
    caches[1][100] = 7
    replay(Batch(zero, zero, zero, np.array([4095], np.int32)))

    # A block is 4 KiB, and a huge page may reach 2 MiB either way.
    assert [resident(cache[:4096]) for cache in caches] == [1, 1, 1]
    assert [resident(cache[5000:7000]) for cache in caches] == [0, 0, 0]
    assert [resident(layer.args[0][1000:7000]) for layer in others] == [0, 0, 0]
    assert (caches[1][100] == 7).all()
    assert not caches[1][101:4095].any()
