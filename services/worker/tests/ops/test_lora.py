"""The adapters' contract: close to the reference, and a row's bits are its own."""

import ml_dtypes
import numpy as np
import pytest

from tokenmill_protocol.messages import NO_SLOT
from tokenmill_worker.ops.batch import Batch, BatchLimits
from tokenmill_worker.ops.interface import LoraUpdate, Projection

# The activation, each projection's outputs, and the inputs.
LAYERS = pytest.mark.parametrize(
    ("activation", "outputs", "inputs"),
    [(None, (72, 9, 70), 37), ("silu", (83, 83), 48), ("gelu_tanh", (24,), 1100)],
    ids=["qkv", "gated", "deep"],
)
RANKS = [(19, 1, 8), (0, 16, 5), (32, 0, 0)]
SLOTS = np.array([1, NO_SLOT, 0, 2, *[0] * 17, NO_SLOT, 1], np.int32)


def normal(seed, *shape, deviation=1.0):
    values = np.random.default_rng(seed).normal(0, deviation, shape)
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


def projections(outputs, inputs):
    return [
        Projection(normal(seed, size, inputs, deviation=inputs**-0.5), normal(seed, size))
        for seed, size in enumerate(outputs)
    ]


def updates(adapter, outputs, inputs):
    return [
        LoraUpdate(
            normal([adapter, part, 0], rank, inputs, deviation=inputs**-0.5),
            normal([adapter, part, 1], size, rank, deviation=rank**-0.5),
        )
        if rank
        else None
        for part, (size, rank) in enumerate(zip(outputs, RANKS[adapter], strict=False))
    ]


class Layer:
    def __init__(self, ops, activation, outputs, inputs, count=3, max_rank=32):
        self.ops, self.sizes = ops, (outputs, inputs)
        self.slots = ops.lora_slots(count, max_rank, len(SLOTS))
        self.linear, self.store = self.slots.linear(activation, *projections(outputs, inputs))
        self.x = normal(7, len(SLOTS), inputs)
        self.residual = normal(8, len(SLOTS), outputs[0] if activation else sum(outputs))

    def holding(self, *adapters):
        for slot, adapter in enumerate(adapters):
            self.store(slot, updates(adapter, *self.sizes))
        return self

    def __call__(self, slots, rows=slice(None), linear=None):
        self.slots.select(np.array(slots, np.int32))
        inputs = (self.ops.upload(each[rows].copy()) for each in (self.x, self.residual))
        return self.ops.download((linear or self.linear)(*inputs))


@LAYERS
def test_each_row_gets_its_adapter_and_the_same_bits_anywhere(
    backend, reference, activation, outputs, inputs
):
    layer = Layer(backend, activation, outputs, inputs).holding(0, 1, 2)
    together = layer(SLOTS)
    expected = Layer(reference, activation, outputs, inputs).holding(0, 1, 2)(SLOTS)
    errors = np.linalg.norm(together - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.01

    parts = projections(outputs, inputs)
    plain = layer(
        SLOTS,
        linear=backend.activated_linear(activation, *parts)
        if activation
        else backend.linear(*parts),
    )
    assert together[SLOTS < 0].tobytes() == plain[SLOTS < 0].tobytes()
    assert np.abs(together - plain)[SLOTS == 0].mean() > 0.1

    # Alone, in another slot of another size, over what a larger adapter left there.
    other = Layer(backend, activation, outputs, inputs, count=1, max_rank=40).holding(2).holding(0)
    assert other([0], [20]).tobytes() == together[20].tobytes()
    assert other.holding(1)([0], [0]).tobytes() == together[0].tobytes()


def test_an_adapter_that_overflows_spoils_only_its_own_rows(backend):
    layer = Layer(backend, None, (24,), 40).holding(0, 2, 2)
    before = layer(SLOTS)
    layer.store(1, [LoraUpdate(np.full((4, 40), np.inf, "f4"), np.ones((24, 4), "f4"))])
    after = layer(SLOTS)
    assert not np.isfinite(after[SLOTS == 1]).any()
    assert after[SLOTS != 1].tobytes() == before[SLOTS != 1].tobytes()


def test_a_replay_follows_the_slots_and_their_contents(backend):
    layer = Layer(backend, None, (24,), 40).holding(1, 1, 1)
    embed = backend.embedding(layer.x).lookup
    replay = backend.record(lambda batch: layer.linear(embed(batch.tokens)), BatchLimits(4, 4))
    layer.holding(0, 2)
    layer.residual[:] = 0
    for slots in ([1, NO_SLOT, 0], [0]):
        rows = np.arange(len(slots), dtype=np.int32)
        layer.slots.select(np.array(slots, np.int32))
        got = backend.download(replay(Batch(rows, rows, rows[None], rows)))
        assert np.array_equal(got, layer(slots, rows))


def test_the_threads_do_not_change_the_bits(on_threads):
    one, five = (Layer(on_threads(n), "silu", (83, 83), 48).holding(0, 1, 2) for n in (1, 5))
    assert one(SLOTS).tobytes() == five(SLOTS).tobytes()


def test_a_slot_out_of_range_never_reaches_the_kernel(backend):
    with pytest.raises(ValueError, match="slot is out of range"):
        Layer(backend, None, (8,), 8)([3], [0])
