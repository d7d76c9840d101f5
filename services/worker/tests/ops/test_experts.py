"""A mixture of experts: each backend against the reference, and batch invariance."""

import numpy as np
import pytest

from tokenmill_worker.ops.interface import Expert, Routing

from ..support.ops import normal, projection, quantized, run
from ..support.tolerances import TOLERANCES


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
        bound = 0.008  # Some backends round the first matmul's result to bf16 for the second.
        if bits and backend.kernel_path.startswith("cpu "):
            bound = TOLERANCES[backend.kernel_path.removeprefix("cpu ")].quantized_experts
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
