"""What speculation takes a step to cost, given the times that it saw."""

from types import SimpleNamespace

import pytest

from tokenmill_worker.ops.cpu import CpuOps
from tokenmill_worker.speculation import prices


@pytest.fixture
def priced(monkeypatch):
    def price(seconds_by_rows):
        clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

        def forward(batch):
            clock.now += seconds_by_rows[len(batch.tokens)]
            return batch.tokens

        monkeypatch.setattr(prices, "time", clock)
        times = prices.time_steps(CpuOps("portable", 1), forward, 256, 16)
        return {rows: times(rows) for rows in seconds_by_rows}

    return price


def test_a_second_row_that_costs_more_than_the_third_keeps_its_price(priced):
    seen = {1: 20, 2: 27, 3: 29, 6: 38, 25: 133}
    assert priced(seen) == seen


def test_a_slow_measurement_is_taken_for_noise(priced):
    steady = {1: 20, 2: 22, 3: 24, 6: 30, 25: 125}
    assert priced(steady | {3: 90}) == steady
    assert priced(steady | {2: 90}) == steady | {2: 24}
    assert priced(steady | {1: 90}) == steady | {1: 22}
