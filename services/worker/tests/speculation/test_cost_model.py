"""The cost model of a step, and how many draft tokens it makes worth proposing."""

from types import SimpleNamespace

import numpy as np
import pytest

from tokenmill_worker.ops.cpu.backend import CpuOps
from tokenmill_worker.speculation import cost_model
from tokenmill_worker.speculation.ngram import NgramDrafter
from tokenmill_worker.speculation.proposal import DraftRequest
from tokenmill_worker.speculation.speculator import Speculator


@pytest.fixture
def modelled(monkeypatch):
    def model(seconds_by_rows):
        clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

        def forward(batch):
            clock.now += seconds_by_rows[len(batch)]
            return np.array(batch)

        monkeypatch.setattr(cost_model, "time", clock)
        sizes = {"max_rows": 256, "max_len": 256}
        runnable = SimpleNamespace(ops=CpuOps("portable", 1), trial_batch=list, **sizes)
        times = cost_model.time_steps(runnable, forward)
        return {rows: times(rows) for rows in seconds_by_rows}

    return model


def test_a_second_row_that_costs_more_than_the_third_keeps_its_cost(modelled):
    seen = {1: 20, 2: 27, 3: 29, 6: 38, 25: 133}
    assert modelled(seen) == seen


def test_a_slow_measurement_is_taken_for_noise(modelled):
    steady = {1: 20, 2: 22, 3: 24, 6: 30, 25: 125}
    assert modelled(steady | {3: 90}) == steady
    assert modelled(steady | {2: 90}) == steady | {2: 24}
    assert modelled(steady | {1: 90}) == steady | {1: 22}


def drafted(texts, row_block):
    """Count each text's draft tokens, if 32 rows cost 1.5 times as much as 16."""
    requests = [DraftRequest(id, text, [], None, 8) for id, text in enumerate(texts)]
    speculator = Speculator(NgramDrafter(1, 16), cost_model.StepTimes([16, 32], [2, 3], row_block))
    return [len(draft) for _, draft in speculator.propose(requests)]


NEW, ECHO, QUOTE = [1, 2, 3], [1, 2, 3, 4, 5, 1, 2, 3, 4], list(range(20)) * 2


def test_a_few_draft_tokens_do_not_start_a_block_of_rows():
    texts = [QUOTE] + [NEW] * 15
    assert drafted(texts, 1)[0] > 0
    assert drafted(texts, 16) == [0] * 16


def test_the_likeliest_draft_tokens_get_the_rest_of_a_block():
    texts = [ECHO, QUOTE] + [NEW] * 12
    assert drafted(texts, 1)[0] > 0
    assert drafted(texts, 16) == [0, 2] + [0] * 12
    assert drafted([QUOTE], 16) == drafted([QUOTE], 1) == [8]


def test_draft_tokens_that_repay_whole_blocks_are_kept():
    assert min(drafted([QUOTE] * 16, 16)) > 1
