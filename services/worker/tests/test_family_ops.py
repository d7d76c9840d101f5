"""The contract of the operations that Llama does not need, and their invariance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tokenmill_worker.models.rotary import Rotary, read_rotary
from tokenmill_worker.ops.interface import Batch, Expert, Heads, Routing

from .test_ops import assert_close, emulated, normal, projection, run
from .test_quantized_ops import quantized


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("scale", [1, 40])
def test_activated_linear(backend, reference, activation, count, scale):
    parts, x = [projection(83, 37, seed) for seed in range(count)], normal(7, 37, scale=scale)
    got, expected = (
        run(o, o.activated_linear(activation, *parts), x) for o in (backend, reference)
    )
    assert_close(backend, got, expected, rtol=1e-4, atol=2e-5 * scale**count)


@pytest.mark.parametrize(("rows", "dim"), [(1, 2), (19, 37)])
def test_norms_and_pointwise_functions(backend, reference, rows, dim):
    x, y = normal(rows, 7 * dim, scale=3) + 5, normal(rows, 7 * dim, seed=1)
    for make in (
        lambda ops: ops.layer_norm(normal(7 * dim), normal(7 * dim, seed=1), 0.1),
        lambda ops: ops.head_norm(Heads(3, 2, dim, 1), normal(dim), normal(dim, seed=1), 0.1),
        lambda ops: lambda x: ops.add(x, ops.upload(y)),
        lambda ops: lambda x: ops.scale(x, 1.7),
        lambda ops: lambda x: ops.soft_cap(x, 4.0),
        lambda ops: lambda x: ops.soft_cap(ops.scale(x, 1e6), 30.0),
    ):
        got, expected = (run(ops, make(ops), x) for ops in (backend, reference))
        assert_close(backend, got, expected, rtol=1e-5, atol=1e-5)


def mixture(ops, count, routing, bits=None, width=70, mlp=45):
    def matrix(outputs, inputs, expert, seed=0):
        seed += 2 * expert
        if not bits:
            return projection(outputs, inputs, seed).weight
        if bits != "mixed":
            return quantized(outputs, inputs, bits, 64, seed=seed)
        # Each expert in a format of its own, as GPTQ's orders of inputs can leave them.
        order = np.random.default_rng(expert).permutation(inputs).astype(np.int32)
        own = quantized(outputs, inputs, 4 if expert % 2 else 8, 64, order, seed)
        return own if expert else projection(outputs, inputs, seed).weight

    experts = [
        Expert(matrix(mlp, width, e), matrix(mlp, width, e, 1), matrix(width, mlp, e))
        for e in range(count)
    ]
    # Each logit is one input, so that no rounding can send a row to other experts.
    router = np.eye(count, width, dtype=np.float32)
    return ops.experts(router, iter(experts), routing, "silu")


@pytest.mark.parametrize(
    ("rows", "count", "routing", "bits"),
    [
        (1, 1, Routing(1, False), None),
        (130, 3, Routing(2, True), None),
        (2, 37, Routing(4, False), None),
        (9, 4, Routing(2, True), "mixed"),
        (5, 3, Routing(3, False), 8),
        (33, 3, Routing(2, True), 4),
    ],
)
def test_experts(backend, reference, rows, count, routing, bits):
    x, residual = normal(rows, 70), normal(rows, 70, seed=1)
    layers = [(ops, mixture(ops, count, routing, bits)) for ops in (backend, reference)]
    for given in ([x], [x, residual]):
        got, expected = (run(ops, layer, *given) for ops, layer in layers)
        # Some backends round what the first product gives to bf16 for the second, and some give
        # a quantised matrix its inputs in 8 bits.
        bytewise = dict.fromkeys(("cpu avx512-vnni", "cpu avx512-bf16", "cpu amx"), 0.016)
        bound = (bytewise | {"cpu avx2": 0.024}).get(backend.kernel_path, 0.008) if bits else 0.008
        assert np.linalg.norm(got - expected) < bound * np.linalg.norm(expected)


@pytest.mark.parametrize("bits", [None, 4])
def test_a_row_of_experts_has_the_same_bits_beside_any_others(backend, bits):
    x = np.random.default_rng(0).normal(size=(110, 70)).astype(np.float32)
    layer = mixture(backend, 3, Routing(2, True), bits)
    whole = run(backend, layer, x)
    for rows in (1, 7, 49):
        assert run(backend, layer, x[-rows:]).tobytes() == whole[-rows:].tobytes()
    x[0] = np.nan
    poisoned = run(backend, layer, x[:9])
    assert np.isnan(poisoned[0]).all()
    assert poisoned[1:].tobytes() == whole[1:9].tobytes()


def test_experts_that_do_not_fit_their_router_are_refused(backend):
    with pytest.raises(ValueError, match="number of chosen experts"):
        mixture(backend, 2, Routing(3, True))(normal(1, 70))


LENGTH = 560
KINDS = {
    "window of one": (Heads(1, 1, 16, 0.25, window=1), 1),
    "short window": (Heads(1, 1, 24, 0.2, window=21), 0.25),
    "long window, capped": (Heads(2, 1, 48, 0.3, soft_cap=2.0, window=301), 1 / 3),
    "no rotary": (Heads(1, 1, 6, 0.4, window=70), 0),
}


def attend(ops, kind, cuts, poisoned=0):
    """One sequence, in chunks."""
    heads, turned = KINDS[kind]
    parameters = {"rope_theta": 1000, "partial_rotary_factor": turned}
    rotary = read_rotary(parameters, heads.dim) if turned else Rotary()
    blocks = np.random.default_rng(0).permutation(-(-LENGTH // 16))
    (layer,) = ops.attention(heads, rotary.table(LENGTH), 1, len(blocks), 16)
    qkv = normal(LENGTH, (heads.queries + 2 * heads.keys) * heads.dim)
    qkv[:poisoned] = np.nan
    results = []
    for positions in np.split(np.arange(LENGTH), cuts):
        columns = (positions, positions, positions * 0, blocks)
        batch = Batch(*(ops.upload(column.astype(np.int32)) for column in columns))
        results.append(ops.download(layer(ops.upload(qkv[positions]), batch)))
    return np.concatenate(results)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_agrees_and_has_the_same_bits_however_it_is_cut(backend, reference, kind):
    if emulated(backend) and backend.dtype == "float16":
        pytest.skip("Windows and caps are computed in float32, and emulating them is slow.")
    whole, expected = attend(backend, kind, []), attend(reference, kind, [290])
    assert_allclose(whole, expected, atol=0.04)
    assert np.linalg.norm(whole - expected) < 0.008 * np.linalg.norm(expected)
    # Single tokens and short runs, where a window's start or end meets a multiple of 256.
    cutting = [[255, 256, 257, 275, 277, 553, 558, 559]]
    if not emulated(backend):
        cutting += [range(size, LENGTH, size) for size in (1, 7, 257)]
    for cuts in cutting:
        assert attend(backend, kind, cuts).tobytes() == whole.tobytes()


def test_keys_far_before_the_window_are_never_read(backend):
    # A value that was only masked would still spread: zero times NaN is NaN.
    assert np.isfinite(attend(backend, "short window", [], poisoned=300)[400:]).all()
