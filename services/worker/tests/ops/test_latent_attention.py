"""Latent attention agrees with the reference, and gives a token the same bits however it runs."""

import itertools

import numpy as np
import pytest

from tokenmill_worker.cache.kv_cache import KVCache
from tokenmill_worker.cache.layout import CacheSpec, lay_out
from tokenmill_worker.models.rotary import read_rotary
from tokenmill_worker.ops.batch import Batch
from tokenmill_worker.ops.cpu.backend import CpuOps
from tokenmill_worker.ops.latent import LatentHeads, LatentRows

from ..support.ops import assert_close, batch_of, emulated, normal, relative_error, run

ODD = LatentHeads(3, 11, 21, 6, True)
MANY = LatentHeads(19, 12, 32, 4, False)


class Sequences:
    """Feeds sequences to one layer, in blocks that are scattered over the cache."""

    def __init__(self, ops, heads, lengths):
        needs = [-(-length // 16) for length in lengths]
        rotary = read_rotary({"rope_theta": 1000}, heads.rotary_dim).table(max(lengths))
        scales = np.linspace(0.1, 0.3, max(lengths), dtype=np.float32)
        # The second layer's blocks are a part of wider pages.
        specs = [CacheSpec(4 * ops.latent_bytes(heads)), *[CacheSpec(ops.latent_bytes(heads))] * 2]
        cache = KVCache(ops, lay_out(specs, 16), sum(needs))
        self.layer = ops.latent_attention(heads, rotary, scales).layer(cache.layers[2])
        self.ops, self.tables = ops, [0, *itertools.accumulate(needs)]
        self.blocks = np.random.default_rng(0).permutation(sum(needs))
        widths = heads.count * heads.rank, heads.count * heads.query_dim + 3, heads.rank, 9
        self.inputs = [
            LatentRows(*(normal(length, width, seed=i) for width in widths))
            for i, length in enumerate(lengths)
        ]

    def step(self, *chunks):
        """Each chunk is (sequence, start, end)."""
        positions = np.concatenate([np.arange(start, end) for _, start, end in chunks])
        tables = np.concatenate([[self.tables[i]] * (end - start) for i, start, end in chunks])
        batch = Batch(*map(self.ops.upload, batch_of(positions, positions, tables, self.blocks)))
        fields = zip(*([x[a:b] for x in self.inputs[i]] for i, a, b in chunks), strict=True)
        rows = LatentRows(*(self.ops.upload(np.concatenate(field)) for field in fields))
        return self.ops.download(self.layer(rows, batch))


@pytest.fixture
def short_splits(monkeypatch):
    """Emulation is slow, so CUDA's splits are cut short enough for a short context to have two."""
    monkeypatch.setattr("tokenmill_kernels.cuda.latent_attention.SPLIT_KEYS", 32)


@pytest.mark.parametrize("heads", [ODD, pytest.param(MANY, marks=pytest.mark.slow)])
def test_a_token_is_right_and_has_the_same_bits_in_any_step(backend, reference, heads, request):
    length = 35 if emulated(backend) else 300
    if emulated(backend):
        request.getfixturevalue("short_splits")
    lengths, chunks = [length, 3], [(1, 0, 3), (0, 0, length)]
    ours = Sequences(backend, heads, lengths)
    whole = ours.step(*chunks)
    assert relative_error(whole, Sequences(reference, heads, lengths).step(*chunks)) < 0.006
    assert ours.step((0, length - 1, length)).tobytes() == whole[-1:].tobytes()
    mixed = ours.step((0, length - 4, length), (1, 2, 3))
    assert mixed.tobytes() == whole[[-4, -3, -2, -1, 2]].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_threads_change_no_bit_of_a_long_decode(isa, reference, dtype):
    length, heads = 2200, LatentHeads(1, 6, 5, 2, True)  # More spans than one round takes.
    one, two = (Sequences(CpuOps(isa, threads, dtype), heads, [length]) for threads in (1, 2))
    whole = one.step((0, 0, length))
    two.step((0, 0, length - 2))
    assert two.step((0, length - 2, length)).tobytes() == whole[-2:].tobytes()
    assert relative_error(whole, Sequences(reference, heads, [length]).step((0, 0, length))) < 0.006


@pytest.mark.parametrize("field", ["latents", "keys"])
def test_a_value_that_is_not_finite_spoils_only_the_tokens_that_see_it(backend, field):
    sequences = Sequences(backend, ODD, [4])
    clean = sequences.step((0, 0, 4))
    getattr(sequences.inputs[0], field)[2, -1] = np.nan
    spoiled = sequences.step((0, 0, 4))
    assert spoiled[:2].tobytes() == clean[:2].tobytes()
    assert np.isnan(spoiled[2:]).all()


def test_a_token_takes_the_room_of_one_latent_and_one_key(backend):
    assert backend.latent_bytes(LatentHeads(128, 192, 512, 64, True)) == 2 * (512 + 64)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 1, 1), (101, 70, 67)])
def test_each_head_is_multiplied_by_its_own_matrix(backend, reference, rows, outputs, inputs):
    weights, x = normal(2, outputs, inputs, scale=inputs**-0.5), normal(rows, 2 * inputs + 9)
    ours, theirs = (ops.head_linear(weights, inputs + 3) for ops in (backend, reference))
    got = run(backend, ours, x)
    assert_close(backend, got, run(reference, theirs, x), 1e-4, 1e-5)
    assert run(backend, ours, x[-1:]).tobytes() == got[-1:].tobytes()


def test_the_cpu_keeps_a_heads_float32_weights(native):
    weights = np.random.default_rng(0).normal(size=(2, 5, 1)).astype(np.float32)
    got = run(native, native.head_linear(weights, 1), np.ones((1, 2), np.float32))
    assert got.tobytes() == weights.tobytes()


def test_a_slice_is_normalised_alone(backend, reference):
    x, gains = normal(3, 50), normal(37)
    got, expected = (run(ops, ops.slice_norm(gains, 1e-6, 5), x) for ops in (backend, reference))
    assert_close(backend, got, expected, 1e-5)


def test_rows_that_are_too_narrow_are_refused(backend):
    with pytest.raises(ValueError, match="slice is outside"):
        run(backend, backend.slice_norm(normal(4), 1e-6, 5), normal(1, 8))
    with pytest.raises(ValueError, match="heads"):
        run(backend, backend.head_linear(normal(2, 3, 4), 5), normal(1, 8))
    sequences = Sequences(backend, ODD, [1])
    sequences.inputs[0] = sequences.inputs[0]._replace(keys=normal(1, 4))
    with pytest.raises(ValueError, match="heads"):
        sequences.step((0, 0, 1))


def test_a_block_outside_the_cache_is_refused(native):
    sequences = Sequences(native, ODD, [1])
    sequences.blocks = [1 << 20]
    with pytest.raises(ValueError, match="outside the cache"):
        sequences.step((0, 0, 1))
