"""A recorded step replays the calls that it recorded, and still checks its indices."""

import pytest

from tokenmill_worker.ops.batch import BatchLimits
from tokenmill_worker.ops.interface import eager

from ..support.ops import batch_of, normal, projection


def test_a_replay_equals_the_calls_that_it_recorded(backend):
    embed, norm = backend.embedding(normal(50, 24)).lookup, backend.rms_norm(normal(24), 1e-5)
    layers = [backend.linear(projection(24, 24, seed)) for seed in range(4)]

    def forward(batch):
        x = first = embed(batch.tokens)
        for layer in layers:
            x = layer(norm(x), residual=x)
        return layers[0](x, residual=first)

    replay = backend.record(forward, BatchLimits(20, 20))
    for rows in (20, 1, 7):
        batch = batch_of(*[range(rows, 2 * rows)] * 4)
        got, expected = (backend.download(f(batch)) for f in (replay, eager(backend, forward)))
        assert got.tobytes() == expected.tobytes()


def test_a_replay_refuses_a_token_outside_the_vocabulary(native):
    embed = native.embedding(normal(50, 24)).lookup
    replay = native.record(lambda batch: embed(batch.tokens), BatchLimits(1, 1))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        replay(batch_of(*[[50]] * 4))
