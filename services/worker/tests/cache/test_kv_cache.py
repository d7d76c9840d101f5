"""The cache object: blocks that are read, written or copied, and pages that change hands."""

import ctypes
import mmap

import numpy as np
import pytest

from tokenmill_protocol.messages import NewBlocks
from tokenmill_worker.cache.batch_builder import BatchBuilder, most_entries
from tokenmill_worker.cache.block_table import BlockTable
from tokenmill_worker.cache.kv_cache import Blocks, KVCache
from tokenmill_worker.cache.layout import CacheSpec, lay_out
from tokenmill_worker.models.rotary import read_rotary
from tokenmill_worker.ops.batch import Batch
from tokenmill_worker.ops.cpu.backend import CpuOps
from tokenmill_worker.ops.interface import Heads

from ..support.ops import batch_of, emulated, normal

WINDOW = 21
# Two pages to a windowed block, and one page that two narrow layers share.
HEADS = [Heads(1, 1, 16, 0.3)] * 2 + [Heads(1, 1, 32, 0.2, window=WINDOW)] * 2


class Model:
    """Attention layers on one cache, whose inputs follow from the position and a seed."""

    def __init__(self, ops, num_blocks=40):
        specs = [CacheSpec(ops.kv_bytes(heads), heads.window) for heads in HEADS]
        self.ops, self.cache = ops, KVCache(ops, lay_out(specs, 16), num_blocks)
        self.groups = self.cache.layout.groups
        self.layers = [
            ops.attention(heads, read_rotary({"rope_theta": 99}, heads.dim).table(400)).layer(own)
            for heads, own in zip(HEADS, self.cache.layers, strict=True)
        ]

    def table(self, full, windowed, first=0):
        table = BlockTable(self.groups)
        table.add(NewBlocks(0, 0, list(full)))
        table.add(NewBlocks(1, first, list(windowed)))
        return table

    def step(self, *chunks):
        """Each chunk is (table, start, end, seed)."""
        builder = BatchBuilder(self.groups, 16)
        for table, start, end, _ in chunks:
            builder.add([0] * (end - start), start, table)
        batch = builder.build()
        assert len(batch.blocks) <= most_entries(self.groups, 16, len(chunks), len(builder), 400)
        self.cache.prepare(batch)
        batch, results = Batch(*map(self.ops.upload, batch)), []
        for heads, layer in zip(HEADS, self.layers, strict=True):
            qkv = [normal(400, 3 * heads.dim, seed=seed)[a:b] for _, a, b, seed in chunks]
            results.append(self.ops.download(layer(self.ops.upload(np.concatenate(qkv)), batch)))
        return np.concatenate(results, axis=1)


def blocks(table, group, count):
    return Blocks(group, table.pages[group][:, :count])


def test_a_sequence_goes_on_from_blocks_that_were_copied_or_written_to_another_cache(backend):
    ours, theirs = Model(backend), Model(backend)
    first, second = ours.table(range(3), range(3, 9)), ours.table([30, 20, 10], range(40, 46))
    ours.step((first, 0, 35, 0))
    for group in (0, 1):
        ours.cache.copy(blocks(first, group, 3), blocks(second, group, 3))
        theirs.cache.write(blocks(second, group, 3), ours.cache.read(blocks(first, group, 3)))
    expected = ours.step((first, 35, 40, 0)).tobytes()
    assert ours.step((second, 35, 40, 0)).tobytes() == expected
    assert theirs.step((second, 35, 40, 0)).tobytes() == expected


def test_what_other_layers_left_in_a_page_reaches_nobody(backend):
    clean, reused = Model(backend), Model(backend)
    every = np.arange(reused.cache.num_pages, dtype=np.int32)
    table = clean.table(range(4), range(4, 12))
    # Bytes that are NaN in any type, and each page written through a table that it now leaves.
    for stale in Blocks(0, every[None, 4:]), Blocks(1, every[:4].reshape(2, 2)):
        reused.cache.write(stale, np.full_like(reused.cache.read(stale), 0xFF))
    for chunk in [(table, 0, 1, 0), (table, 1, 18, 0), (table, 18, 19, 0), (table, 19, 51, 0)]:
        assert reused.step(chunk).tobytes() == clean.step(chunk).tobytes()


def test_blocks_before_the_window_are_not_needed_alone_or_in_any_batch(backend):
    model = Model(backend, num_blocks=120)
    # Their tables would all start at the same entry of a batch, if nothing kept them apart.
    ends = [20, 53, 85, 116] if emulated(backend) else [20, 53, 85, 116, 300, 377]
    pages, chunks, expected = iter(range(model.cache.num_pages)), [], []
    for seed, end in enumerate(ends):
        count, first = -(-end // 16), max(end - WINDOW, 0) // 16
        full, windowed = ([next(pages) for _ in range(n * count)] for n in (1, 2))
        expected.append(model.step((model.table(full, windowed), 0, end, seed))[-1:])
        if first:
            passed = Blocks(0, np.array([windowed[: 2 * first]], np.int32))
            model.cache.write(passed, np.full_like(model.cache.read(passed), 0xFF))
        chunks.append((model.table(full, windowed[2 * first :], first), end - 1, end, seed))
    assert model.step(*chunks).tobytes() == np.concatenate(expected).tobytes()
    assert model.step(*chunks[::-1]).tobytes() == np.concatenate(expected[::-1]).tobytes()
    assert model.step(chunks[-1]).tobytes() == expected[-1].tobytes()


def test_blocks_that_do_not_fit_the_cache_are_refused(reference):
    cache = Model(reference).cache
    one, two = Blocks(0, np.array([[1]])), Blocks(1, np.array([[2], [3]]))
    for call, cause in [
        (lambda: cache.read(Blocks(1, one.pages)), "does not have 1 pages"),
        (lambda: cache.read(Blocks(0, np.array([[cache.num_pages]]))), "outside the cache"),
        (lambda: cache.copy(one, Blocks(0, np.array([[-1]]))), "outside the cache"),
        (lambda: cache.copy(one, two), "same group"),
        (lambda: cache.write(one, cache.read(two)), "These blocks hold"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def resident(array):
    """The share of its pages that are in memory."""
    start = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    pages = np.zeros(array.nbytes // mmap.PAGESIZE, np.uint8)
    size = ctypes.c_size_t(len(pages) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), size, pages.ctypes) == 0
    return (pages & 1).mean()


@pytest.fixture
def on_cpu():
    return KVCache(CpuOps("portable", 2), lay_out([CacheSpec(256)] * 3, 16), 8192)


def test_on_a_cpu_only_the_blocks_that_steps_write_take_memory(on_cpu):
    table = [5000, 1000, 3000, 7000]  # Further apart than huge pages reach.
    for position, expected in (0, [1, 0, 0, 0]), (15, [1, 0, 0, 0]), (16, [1, 1, 0, 0]):
        on_cpu.prepare(batch_of([0], [position], [0], table))
        assert [[resident(own.pages[at]) for at in table] for own in on_cpu.layers] == [
            expected
        ] * 3


def test_running_a_blocks_first_token_again_keeps_the_block(on_cpu):
    batch = batch_of([0], [0], [0], [9])
    on_cpu.prepare(batch)
    on_cpu.layers[1].pages[9], on_cpu.tags[9] = 7, 1
    on_cpu.prepare(batch)
    assert (on_cpu.layers[1].pages[9] == 7).all() and on_cpu.tags[9] == 1


@pytest.mark.parametrize("page", [-1, 8192])
def test_a_page_outside_the_cache_is_left_for_the_kernel_to_refuse_by_name(on_cpu, page):
    attention = CpuOps("portable", 1).attention(Heads(1, 1, 64, 1.0), normal(64, 64))
    batch = batch_of([0], [0], [0], [page])
    on_cpu.prepare(batch)
    with pytest.raises(ValueError, match="outside the cache"):
        attention.layer(on_cpu.layers[0])(normal(1, 192), batch)
