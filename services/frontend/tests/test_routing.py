"""Which engine a request goes to, and when a request is blamed for an engine's end."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from unittest import mock

from tokenmill_frontend.fleet.crash_history import CrashHistory
from tokenmill_frontend.fleet.engine_client import EngineClient
from tokenmill_frontend.fleet.pool import Pool
from tokenmill_frontend.fleet.resumable_request import ResumableRequest
from tokenmill_frontend.fleet.routing import choose_engine
from tokenmill_protocol.messages import Generate, ModelFacts, Sampling, Versions, Welcome


@dataclass
class Engine:
    name: str
    load: int = 0


def request(prefix, rest=0):
    return Generate(0, [prefix] * 100 + [rest], 1, Sampling())


def test_a_prefix_keeps_its_engine_in_any_order_and_when_another_leaves():
    engines = [Engine(name) for name in "abc"]
    homes = {prefix: choose_engine(engines, request(prefix)) for prefix in range(300)}
    assert min(Counter(home.name for home in homes.values())[name] for name in "abc") > 70
    for prefix, home in homes.items():
        assert choose_engine(engines[::-1], request(prefix, rest=1)) is home
        assert home is engines[0] or choose_engine(engines[1:], request(prefix)) is home


def test_a_popular_prefix_overflows_to_the_other_engines():
    engines = [Engine(name) for name in "abc"]
    for rest in range(300):
        choose_engine(engines, request(1, rest)).load += 1
    assert min(engine.load for engine in engines) > 85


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
                ResumableRequest(request(prefix), print, lambda _, p=prefix: failed.append(p))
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
