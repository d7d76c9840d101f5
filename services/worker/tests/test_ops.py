"""The contract of `Ops`: each backend against the reference, and the invariance rule."""

import itertools
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tokenmill_kernels.cuda import count_gpus
from tokenmill_worker.models.rotary import read_rotary
from tokenmill_worker.ops.interface import Batch, Heads, Projection, eager


def normal(*shape, seed=0, scale=1.0):
    """Values that bf16 holds exactly, so that only the arithmetic differs between backends."""
    values = np.random.default_rng([seed, *shape]).normal(0, scale, shape)
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def run(ops, layer, *inputs):
    return ops.download(layer(*map(ops.upload, inputs)))


def assert_close(ops, got, expected, rtol, atol=0.0):
    """The tolerances are for float32 activations. A GPU rounds them to 16 bits."""
    if ops.kernel_path.startswith("cuda"):
        rtol = 2 * float(ml_dtypes.finfo(np.dtype(ops.dtype)).eps)
        atol += rtol * np.sqrt(np.square(expected).mean())
    assert_allclose(got, expected, rtol=rtol, atol=atol)


def emulated(ops):
    return ops.kernel_path.startswith("cuda") and not count_gpus()


def projection(outputs, inputs, seed=0):
    return Projection(normal(outputs, inputs, seed=seed, scale=inputs**-0.5), normal(outputs))


SHAPES = [
    (1, 1, 1),
    (1, 960, 130),
    (2, 7, 17),
    (5, 33, 64),
    (7, 257, 65),
    (13, 64, 3),
    (101, 515, 191),
    (3, 1100, 40),
    (50, 2601, 9),
]


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
def test_linear_with_parts_bias_and_residual(backend, reference, rows, inputs, outputs):
    parts = projection(outputs, inputs), Projection(normal(5, inputs)), projection(18, inputs)
    x, residual = normal(rows, inputs), normal(rows, outputs + 23)
    for given in ([x], [x, residual]):
        got, expected = (run(ops, ops.linear(*parts), *given) for ops in (backend, reference))
        assert_close(backend, got, expected, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("scale", [1, 200])
def test_gated_linear(backend, reference, rows, inputs, outputs, scale):
    if backend.dtype == "float16":
        scale = min(scale, 40)  # It ends at 65504.
    gate, up = projection(outputs, inputs, seed=1), projection(outputs, inputs, seed=2)
    x = normal(rows, inputs, scale=scale)
    got, expected = (
        run(ops, ops.activated_linear("silu", gate, up), x) for ops in (backend, reference)
    )
    assert_close(backend, got, expected, rtol=1e-4, atol=2e-5 * scale**2)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
@pytest.mark.parametrize("width", [1, 37, 256, 257, 515])
def test_embedding_looks_up_exact_rows_and_projects(backend, reference, dtype, width):
    table = (normal(83, width, scale=4).round() / 8).astype(dtype)
    tokens = np.array([82, 0, 16, 15, 82], np.int32)
    assert_array_equal(run(backend, backend.embedding(table).lookup, tokens), table[tokens])
    x = normal(3, width)
    got, expected = (run(ops, ops.embedding(table).tied_output, x) for ops in (backend, reference))
    assert_close(backend, got, expected, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 17), (19, 963)])
def test_rms_norm(backend, reference, rows, width):
    weight, x = normal(width), normal(rows, width, scale=0.01)
    got, expected = (run(ops, ops.rms_norm(weight, 1e-4), x) for ops in (backend, reference))
    assert_close(backend, got, expected, rtol=1e-5)


@pytest.mark.parametrize("gated", [False, True])
def test_a_linear_row_has_the_same_bits_in_any_batch_on_any_threads(on_threads, gated):
    parts = projection(150, 131, seed=1), projection(150, 131, seed=2)
    x = np.random.default_rng(0).normal(size=(110, 131)).astype(np.float32)
    one, three = (
        ops.activated_linear("silu", *parts) if gated else ops.linear(*parts)
        for ops in (on_threads(1), on_threads(3))
    )
    alone = np.concatenate([one(row[None]) for row in x])
    for rows in (2, 3, 4, 5, 6, 7, 16, 49, 110):
        assert three(x[-rows:]).tobytes() == alone[-rows:].tobytes()


@pytest.mark.parametrize("scale", [1e-19, 1e-37, 1e37])
def test_a_linear_row_has_the_same_bits_alone_at_the_ends_of_the_range(native, scale):
    """Sums that are denormal or overflow, which AMX and vectors must treat alike."""
    layer = native.linear(Projection(normal(70, 200, scale=1e-19 if scale == 1e-19 else 1.5)))
    x = normal(40, 200, scale=scale)
    whole = layer(x)
    assert np.isfinite(whole).any() and whole.any()
    for rows in (1, 2, 3, 4):
        assert layer(x[:rows]).tobytes() == whole[:rows].tobytes()


@pytest.mark.parametrize("offset", [0, 1])
def test_outputs_too_large_for_the_caches_have_the_same_bits_at_any_address(native, offset):
    layer, x = native.activated_linear("silu", *[projection(2048, 40)] * 2), normal(300, 40)
    expected = np.concatenate([layer(some) for some in np.split(x, 10)])
    memory = np.zeros(expected.size + 32, np.float32)
    start = -memory.ctypes.data % 64 // 4 + offset
    out = memory[start : start + expected.size].reshape(expected.shape)
    with mock.patch.object(native, "_new_rows", return_value=out):
        layer(x)
    assert out.tobytes() == expected.tobytes()


def test_kernels_leave_denormals_on_for_their_caller(on_threads):
    ops = on_threads(1)
    ops.linear(projection(8, 8))(normal(1, 8))
    Sequences(ops, HEADS[0], [5]).step((0, 0, 5))
    assert (np.float32(1e-38) / np.float32(4)).view(np.uint32) > 0


@pytest.mark.parametrize("inputs", [131, 1536])
def test_a_linear_row_has_the_same_bits_in_every_shape_of_tile(backend, inputs):
    layer = backend.linear(projection(70, inputs))
    x, residual = normal(520, inputs), normal(520, 70)
    whole = run(backend, layer, x, residual)
    for rows in (1, 16, 17, 65, 129, 300):
        assert run(backend, layer, x[-rows:], residual[-rows:]).tobytes() == whole[-rows:].tobytes()


class Sequences:
    """Feeds sequences to one attention layer, in blocks that are scattered over the cache."""

    def __init__(self, ops, heads, lengths, block_size=16):
        needs = [-(-length // block_size) for length in lengths]
        rotary = read_rotary({"rope_theta": 1000}, heads.dim).table(max(lengths))
        (self.layer,) = ops.attention(heads, rotary, 1, sum(needs), block_size)
        self.ops = ops
        self.blocks = np.random.default_rng(0).permutation(sum(needs))
        self.tables = [0, *itertools.accumulate(needs)]
        width = (heads.queries + 2 * heads.keys) * heads.dim
        self.qkv = [normal(length, width, seed=i) for i, length in enumerate(lengths)]

    def step(self, *chunks):
        """Each chunk is (sequence, start, end)."""
        positions = np.concatenate([np.arange(start, end) for _, start, end in chunks])
        tables = np.concatenate([[self.tables[i]] * (end - start) for i, start, end in chunks])
        columns = (positions, positions, tables, self.blocks)
        batch = Batch(*(self.ops.upload(column.astype(np.int32)) for column in columns))
        qkv = np.concatenate([self.qkv[i][start:end] for i, start, end in chunks])
        return self.ops.download(self.layer(self.ops.upload(qkv), batch))


HEADS = [
    Heads(1, 1, 2, 0.25),
    Heads(15, 5, 64, 0.125),
    Heads(7, 1, 26, 0.2),
    Heads(2, 2, 80, 0.1),
    Heads(4, 2, 128, 0.09),
    Heads(101, 1, 8, 0.3),
]


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("block_size", [16, 48])
def test_attention_over_mixed_chunks(backend, reference, heads, block_size):
    long, short = 531, 37
    if emulated(backend) and heads.queries > 2:  # The interpreter takes its time over each tile.
        long, short = (67, 5) if heads.queries < 100 else (7, 2)
    lengths, cut = [long, 1, short], long // 2 - 1
    ours, theirs = (Sequences(ops, heads, lengths, block_size) for ops in (backend, reference))
    for chunks in (
        [(0, 0, cut), (1, 0, 1), (2, 0, short - 1)],
        [(2, short - 1, short), (0, cut, long - 1)],
        [(0, long - 1, long)],
    ):
        got, expected = ours.step(*chunks), theirs.step(*chunks)
        # Keys are rounded to bf16, and on some paths the queries and weights too. That leaves an
        # error even where hundreds of values cancel.
        assert_allclose(got, expected, atol=0.03)
        assert np.linalg.norm(got - expected) < max(0.008 * np.linalg.norm(expected), 1e-4)


@pytest.mark.parametrize("heads", HEADS[:5], ids=str)
def test_attention_has_the_same_bits_however_a_sequence_is_cut(on_threads, heads):
    length = 530
    whole = Sequences(on_threads(1), heads, [length, length]).step((0, 0, length))
    for size in (1, 2, 7, 100, 257):
        sequences = Sequences(on_threads(3), heads, [length, length])
        for start in range(0, length, size):
            end = min(length, start + size)
            got = sequences.step((1, start, end), (0, start, end))[end - start :]
            assert got.tobytes() == whole[start:end].tobytes()


def test_a_token_attends_alike_in_a_prompt_and_alone_beside_others(backend):
    heads, length = Heads(2, 1, 32, 0.2), 530
    whole = Sequences(backend, heads, [length, length]).step((0, 0, length))
    sequences = Sequences(backend, heads, [length, length])
    cuts = [0, 1, 63, 65, 255, 256, 257, 260, 511, 513, 529, 530]
    for turn, (start, end) in enumerate(itertools.pairwise(cuts)):
        got = sequences.step((1, turn, turn + 1), (0, start, end))[1:]
        assert got.tobytes() == whole[start:end].tobytes()


@pytest.mark.parametrize("window", [0, 300])
@pytest.mark.parametrize("block_size", [16, 48])
def test_sequences_with_common_blocks_attend_together_as_they_do_alone(native, window, block_size):
    heads = Heads(6, 2, 32, 0.2, window=window)
    # Each sequence's length, and how many tokens it has in common with the first.
    shapes = [(700, 700), (600, 576), (300, 0), (530, 528), (640, 288), (260, 240), (700, 672)]
    lengths = [length for length, _ in shapes]
    apart, together = (Sequences(native, heads, lengths, block_size) for _ in range(2))
    apart.qkv = together.qkv
    for i, (length, common) in enumerate(shapes):
        table, blocks = together.tables[i], common // block_size
        together.qkv[i][:common] = together.qkv[0][:common]
        together.blocks[table : table + blocks] = together.blocks[:blocks]
        for sequences in (apart, together):
            sequences.step((i, 0, length - 1))
    chunks = [(i, length - 1 - i % 2, length) for i, length in enumerate(lengths)]
    expected = np.concatenate([apart.step(chunk) for chunk in chunks])
    assert together.step(*chunks).tobytes() == expected.tobytes()


@pytest.mark.parametrize("left", [np.nan, 6e4])
@pytest.mark.parametrize("heads", HEADS[2:4], ids=str)
def test_what_a_blocks_last_owner_left_does_not_reach_the_next(backend, heads, left):
    clean, reused = (Sequences(backend, heads, [40]) for _ in range(2))
    reused.qkv[0][:, -heads.keys * heads.dim :] = left
    if np.isnan(left):
        reused.qkv[0][:] = left
    assert_allclose(reused.step((0, 0, 40)), left, rtol=0.01)
    reused.qkv = clean.qkv
    for chunk in [(0, 0, 1), (0, 1, 18), (0, 18, 19), (0, 19, 35)]:
        assert reused.step(chunk).tobytes() == clean.step(chunk).tobytes()


@pytest.mark.parametrize("heads", [HEADS[2], Heads(2, 1, 32, 0.2)], ids=str)
def test_a_value_that_overflows_spoils_only_the_tokens_that_see_it(backend, heads):
    """It may be a wrong guess's, or follow a prefix that others share."""
    clean, spoiled = (Sequences(backend, heads, [7]) for _ in range(2))
    spoiled.qkv[0][5, -1] = np.inf
    got = spoiled.step((0, 0, 7))
    assert got[:5].tobytes() == clean.step((0, 0, 5)).tobytes()
    assert not np.isfinite(got[5:]).all(axis=1).any()


def test_a_replay_equals_the_calls_that_it_recorded(backend):
    embed, norm = backend.embedding(normal(50, 24)).lookup, backend.rms_norm(normal(24), 1e-5)
    layers = [backend.linear(projection(24, 24, seed)) for seed in range(4)]

    def forward(batch):
        x = first = embed(batch.tokens)
        for layer in layers:
            x = layer(norm(x), residual=x)
        return layers[0](x, residual=first)

    replay = backend.record(forward, max_rows=20, max_blocks=20)
    for rows in (20, 1, 7):
        batch = Batch(*[np.arange(rows, 2 * rows, dtype=np.int32)] * 4)
        got, expected = (backend.download(f(batch)) for f in (replay, eager(backend, forward)))
        assert got.tobytes() == expected.tobytes()


def test_a_replay_refuses_a_token_outside_the_vocabulary(native):
    embed = native.embedding(normal(50, 24)).lookup
    replay = native.record(lambda batch: embed(batch.tokens), max_rows=1, max_blocks=1)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        replay(Batch(*[np.array([50], np.int32)] * 4))


@pytest.mark.parametrize(
    ("positions", "tables", "blocks", "cause"),
    [
        ([64], [0], [0] * 5, "past the rotary table"),
        ([-1], [0], [0], "past the rotary table"),
        ([0], [1], [0], "starts out of range"),
        ([16], [0], [0], "too short"),
        ([16], [0], [0, 4], "outside the cache"),
        ([16], [0], [-1, 0], "outside the cache"),
        ([17, 0], [0, 0], [0], "skips a position"),
    ],
)
def test_a_wrong_index_never_reaches_attention(native, positions, tables, blocks, cause):
    layer = Sequences(native, HEADS[0], [64]).layer
    batch = Batch(*(np.array(c, np.int32) for c in (positions, positions, tables, blocks)))
    with pytest.raises(ValueError, match=cause):
        layer(normal(len(positions), 6), batch)


def test_wrong_shapes_are_refused(backend):
    layer = backend.linear(projection(8, 8))
    with pytest.raises(ValueError, match="another number of inputs"):
        run(backend, layer, normal(2, 10))
    with pytest.raises(ValueError, match="residual"):
        run(backend, layer, normal(2, 8), normal(1, 8))


def test_an_unknown_instruction_set_is_refused(native):
    with pytest.raises(ValueError, match="instruction set"):
        type(native)("mmx", 1)
