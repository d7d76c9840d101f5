"""When a request is blamed for an engine's death."""

import asyncio
from unittest import mock

from tokenmill_frontend.fleet.crash_history import CrashHistory
from tokenmill_frontend.fleet.engine_client import EngineClient
from tokenmill_frontend.fleet.pool import Pool
from tokenmill_frontend.fleet.resumable_request import ResumableRequest
from tokenmill_protocol.messages import Generate, ModelFacts, Sampling, Versions, Welcome


def test_a_request_that_makes_progress_between_kills_is_never_blamed():
    history = CrashHistory()
    assert not any(history.record_kill(generated, isolated=True) for generated in range(1, 100))
    assert history.isolate_until == 0


def test_a_request_is_blamed_for_kills_only_if_it_ran_isolated():
    bystander, culprit = CrashHistory(), CrashHistory()
    assert not any(bystander.record_kill(0, isolated=False) for _ in range(100))
    verdicts = [culprit.record_kill(0, isolated=culprit.isolate_until > 0) for _ in range(5)]
    assert verdicts == [False] * 4 + [True]


def test_outside_kills_blame_nobody_but_requests_that_exhaust_memory_are_found():
    async def blamed(at_work):
        pool, failed = Pool(60), []
        for prefix in range(30):
            pool.submit(
                ResumableRequest(
                    Generate(0, [prefix], 1, Sampling()),
                    print,
                    lambda _, p=prefix: failed.append(p),
                )
            )
        model = ModelFacts("", "", 99, 999, [], 16, 99, 99, "", "", 0, 0)
        for boot in range(50):
            pool.add_engine(
                engine := EngineClient(mock.Mock(), Welcome(Versions(), str(boot), model))
            )
            prefixes = {id: sent.original.prompt[0] for id, sent in engine.requests.items()}
            pool.remove_engine(
                engine, None, next((id for id in prefixes if at_work(prefixes[id])), None)
            )
        return failed

    assert asyncio.run(blamed(lambda prefix: True)) == []
    assert asyncio.run(blamed(lambda prefix: prefix in (3, 7))) == [3, 7]
