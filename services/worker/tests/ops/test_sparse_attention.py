"""The indexer picks the reference's keys however a token runs, and attention reads only those."""

import itertools

import numpy as np
import pytest

from tokenmill_worker.cache.kv_cache import KVCache
from tokenmill_worker.cache.layout import CacheSpec, lay_out
from tokenmill_worker.ops.batch import Batch
from tokenmill_worker.ops.cpu.backend import CpuOps
from tokenmill_worker.ops.latent import IndexerHeads, IndexerRows, LatentHeads, LatentRows

from ..support.ops import batch_of, emulated, normal, relative_error

LATENT = LatentHeads(3, 11, 21, 6, True)
FEW = IndexerHeads(3, 9, 5, False)


class Sequences:
    """Feeds sequences to one layer. Unless `rough`, the indexer's sums are exact, and often tie."""

    def __init__(self, ops, heads, lengths, rough=False):
        random, needs = np.random.default_rng(0), [-(-length // 16) for length in lengths]
        angles = random.integers(0, 4, (max(lengths), 3)) * np.pi / 2
        rotary = np.concatenate([np.cos(angles), np.sin(angles)], 1).round().astype(np.float32)
        scales = np.linspace(0.1, 0.3, max(lengths), dtype=np.float32)
        spec = CacheSpec(ops.latent_bytes(LATENT) + ops.indexer_bytes(heads))
        cache = KVCache(ops, lay_out([spec], 16), sum(needs))
        latents, keys = cache.layers[0].split(ops.latent_bytes(LATENT))
        self.pick = ops.indexer(heads, rotary).layer(keys)
        self.attend = ops.latent_attention(LATENT, rotary, scales).layer(latents)
        self.ops, self.tables = ops, [0, *itertools.accumulate(needs)]
        self.blocks = random.permutation(sum(needs))

        def values(*shape):
            drawn = random.normal(size=shape).astype(np.float32)
            return drawn if rough else drawn.round()

        widths = heads.count * heads.dim, heads.dim, heads.count
        self.indexed = [IndexerRows(*(values(n, width) for width in widths)) for n in lengths]
        self.latent = [
            LatentRows(*(normal(n, w, seed=n) for w in (63, 33, 21, 6))) for n in lengths
        ]

    def step(self, *chunks, change=lambda picks: picks):
        """Each chunk is (sequence, start, end). Returns the picks and the attention's result."""
        ops = self.ops
        positions = np.concatenate([np.arange(start, end) for _, start, end in chunks])
        tables = np.concatenate([[self.tables[i]] * (end - start) for i, start, end in chunks])
        batch = Batch(*map(ops.upload, batch_of(positions, positions, tables, self.blocks)))

        def rows(inputs):
            fields = zip(*([x[a:b] for x in inputs[i]] for i, a, b in chunks), strict=True)
            return (ops.upload(np.concatenate(field)) for field in fields)

        picks = self.pick(IndexerRows(*rows(self.indexed)), batch)
        mixed = self.attend(LatentRows(*rows(self.latent)), batch, change(picks))
        return ops.download(picks), ops.download(mixed)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [FEW, IndexerHeads(67, 6, 34, True)])
def test_the_picks_and_the_attention_are_the_references(backend, reference, heads, monkeypatch):
    length = 70 if emulated(backend) else 600
    if emulated(backend):  # Two splits of the picks, and several rounds of rows.
        monkeypatch.setattr("tokenmill_kernels.cuda.latent_attention.SPLIT_KEYS", 32)
        monkeypatch.setattr("tokenmill_kernels.cuda.indexer.SCORE_BYTES", 30 * 4 * 128)
    lengths, chunks = [length, 7], [(1, 0, 7), (0, 0, length)]
    ours = Sequences(backend, heads, lengths)
    picks, mixed = ours.step(*chunks)
    expected_picks, expected = Sequences(reference, heads, lengths).step(*chunks)
    assert picks.tolist() == expected_picks.tolist()
    assert relative_error(mixed, expected) < 0.006
    assert ours.step((0, length - 1, length))[1].tobytes() == mixed[-1:].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_threads_and_chunks_change_no_pick_and_no_bit(isa, dtype):
    length, heads = 1100, IndexerHeads(19, 13, 150, True)
    one, two = (Sequences(CpuOps(isa, n, dtype), heads, [length, 9], rough=True) for n in (1, 2))
    whole = one.step((0, 0, length))
    cuts = itertools.pairwise([0, 149, 151, 700, length - 1])
    parts = [[x[9:] for x in two.step((1, 0, 9), (0, start, end))] for start, end in cuts]
    parts.append(two.step((0, length - 1, length)))
    for expected, got in zip(whole, zip(*parts, strict=True), strict=True):
        assert np.concatenate(got).tobytes() == expected.tobytes()


def test_ties_go_to_the_earlier_token_and_nan_is_highest(backend, reference):
    for ops in (backend, reference):
        sequences = Sequences(ops, FEW, [9])
        queries, keys, weights = sequences.indexed[0]
        queries[:], keys[:], weights[:] = 1, 0, 1
        keys[:, -1] = [-1, 0, -3, 0, 0, 2, 0, np.nan, 1]
        picks, _ = sequences.step((0, 0, 9))
        assert picks[[1, 4, 6, 8]].tolist() == [
            [0, 1, -1, -1, -1],
            [0, 1, 2, 3, 4],
            [0, 1, 2, 3, 5],
            [0, 1, 5, 7, 8],
        ]


@pytest.mark.slow
def test_a_row_that_picks_all_of_its_keys_has_the_bits_of_dense_attention(backend):
    _, sparse = Sequences(backend, FEW, [7]).step((0, 0, 7))
    _, dense = Sequences(backend, FEW, [7]).step((0, 0, 7), change=lambda _: None)
    assert sparse[:5].tobytes() == dense[:5].tobytes()
    assert (sparse[5:] != dense[5:]).any(axis=1).all()


def test_rows_that_do_not_fit_the_heads_are_refused(backend):
    sequences = Sequences(backend, FEW, [1])
    sequences.indexed[0] = sequences.indexed[0]._replace(weights=normal(1, 4))
    with pytest.raises(ValueError, match="heads"):
        sequences.step((0, 0, 1))


def test_a_pick_or_a_block_that_is_out_of_range_is_refused(native):
    sequences = Sequences(native, FEW, [3])
    with pytest.raises(ValueError, match="outside its row's context"):
        sequences.step((0, 0, 3), change=lambda picks: picks + 1)
    sequences.blocks = [1 << 20]
    with pytest.raises(ValueError, match="outside the cache"):
        sequences.step((0, 0, 3))
