"""Linear layers and embeddings: each backend against the reference, and batch invariance."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tokenmill_worker.ops.interface import Projection

from ..support.ops import HEADS, Sequences, assert_close, normal, projection, run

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


def test_wrong_shapes_are_refused(backend):
    layer = backend.linear(projection(8, 8))
    with pytest.raises(ValueError, match="another number of inputs"):
        run(backend, layer, normal(2, 10))
    with pytest.raises(ValueError, match="residual"):
        run(backend, layer, normal(2, 8), normal(1, 8))


def test_an_unknown_instruction_set_is_refused(native):
    with pytest.raises(ValueError, match="instruction set"):
        type(native)("mmx", 1)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("scale", [1, 40])
def test_activated_linear(backend, reference, activation, count, scale):
    parts, x = [projection(83, 37, seed) for seed in range(count)], normal(7, 37, scale=scale)
    got, expected = (
        run(o, o.activated_linear(activation, *parts), x) for o in (backend, reference)
    )
    assert_close(backend, got, expected, rtol=1e-4, atol=2e-5 * scale**count)
