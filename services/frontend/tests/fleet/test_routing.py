"""Which engine a request goes to."""

from collections import Counter
from dataclasses import dataclass

from tokenmill_frontend.fleet.routing import choose_engine
from tokenmill_protocol.messages import Generate, Sampling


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


def test_the_same_prompt_is_spread_over_engines_by_its_adapter():
    engines = [Engine(name) for name in "abc"]
    requests = (Generate(0, [1], 1, Sampling(), adapter=str(number)) for number in range(30))
    assert {choose_engine(engines, request).name for request in requests} == {"a", "b", "c"}
