"""Short requests for a tiny model, small enough to serve on an emulated GPU."""

import itertools
from functools import partial

import numpy as np
import pytest

from tests.support.blocks import groups_of, state_of, whole_table
from tokenmill_config import Config, with_settings
from tokenmill_protocol.messages import Admission, Chunk, Sampling, Step
from tokenmill_worker.startup.worker import start_runner

MIB = 1 << 20
PROMPTS = [np.random.default_rng(n).integers(0, 97, n).tolist() for n in (19, 3, 7)]


def configure(model, **settings):
    small = {"max_num_batched_tokens": 20, "max_cudagraph_capture_size": 4}
    return with_settings(Config(), {"model": str(model), **small, **settings})


def start(model, **settings):
    return start_runner(configure(model, **settings))


def plan(ids, count, runner=None, **sampling):
    """The first prompt comes in two chunks, and the others join its second."""
    groups = groups_of(runner)
    admitted = [
        Admission(
            id, PROMPTS[id].copy(), len(PROMPTS[id]), Sampling(**sampling), 0, state_of(runner, id)
        )
        for id in ids
    ]
    rest = [
        Chunk(id, 0, len(PROMPTS[id]), True, whole_table([5 - id, id], groups)) for id in ids[1:]
    ]
    yield Step([], admitted[:1], [Chunk(0, 0, 17, False, whole_table([5, 0], groups))])
    yield Step([], admitted[1:], [Chunk(0, 17, 2, True), *rest])
    for sampled in range(count - 1):
        yield Step([], [], [Chunk(id, len(PROMPTS[id]) + sampled, 1, True) for id in ids[::-1]])
    yield Step(ids, [], [])


def generate(runner, ids=(0, 1, 2), count=3, ahead=False, **sampling):
    planned = list(plan(list(ids), count, runner, **sampling))
    steps = iter(planned)
    poll = partial(next, steps, None) if ahead else lambda: None
    results = [result for step in steps for result in runner.run_ahead(step, poll)]
    answers = {id: [] for id in ids}
    for step, result in zip(planned, results, strict=True):
        for chunk, outcome in zip(step.chunks, result.chunks, strict=True):
            answers[chunk.id] += [outcome] * chunk.sample
    return answers


def assert_alike(answers, expected, tolerance):
    for ours, theirs in zip(
        *(itertools.chain(*a.values()) for a in (answers, expected)), strict=True
    ):
        assert ours.tokens == theirs.tokens
        assert ours.logprobs[0].top_logprobs == pytest.approx(
            theirs.logprobs[0].top_logprobs, abs=tolerance
        )
