"""A fleet with streams under way, for tests to break, and the answers of one with no fault."""

import contextlib
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support import ROOT
from tests.support.fleet import Fleet, free_port, wait_until

NUMBERS = {
    "type": "array",
    "items": {"type": "integer", "maximum": 99, "minimum": 0},
    "minItems": 99,
}
COUNT = {"type": "object", "properties": {"numbers": NUMBERS}, "required": ["numbers"]}
CHAT = [{"role": "user", "content": "Count."}]
PLAIN = [
    {"prompt": "Greedy", "temperature": 0},
    {"prompt": "Sampled", "top_p": 0.9, "logprobs": 2, "echo": True},
    {"prompt": "Penalised", "frequency_penalty": 1, "repetition_penalty": 1.3},
    {"messages": CHAT, "n": 3, "logprobs": True},
]
EVERY_KIND = [
    *PLAIN,
    {"messages": CHAT, "structured_outputs": {"json": COUNT}},
    {
        "messages": CHAT,
        "tools": [{"type": "function", "function": {"name": "count", "parameters": COUNT}}],
        "tool_choice": {"type": "function", "function": {"name": "count"}},
    },
]
PLAIN_CHOICES = 6
HTTP = httpx.Client(timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None))


def post(frontend, **body):
    return HTTP.post(f"{frontend.url}/v1/completions", json={"prompt": "Hello"} | body)


class Streams:
    """A thread for each request. An answer is every event of each of its choices."""

    def __init__(self, frontend, bodies=PLAIN):
        self._events = [defaultdict(list) for _ in bodies]
        threads = ThreadPoolExecutor(len(bodies))
        self._reading = [
            threads.submit(self._read, frontend, body, events)
            for body, events in zip(bodies, self._events, strict=True)
        ]
        threads.shutdown(wait=False)

    def _read(self, frontend, body, events):
        route = "chat/completions" if "messages" in body else "completions"
        body = body | {"seed": 7, "max_tokens": 100, "ignore_eos": True, "stream": True}
        body |= {"return_token_ids": True}
        with HTTP.stream("POST", f"{frontend.url}/v1/{route}", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    assert '"choices"' in line, line
                    (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                    events[choice["index"]].append(choice)

    def under_way(self):
        wait_until(lambda: all(len(events.get(0, ())) > 2 for events in self._events))
        return self

    def answers(self):
        for reading in self._reading:
            reading.result()
        return self._events


@pytest.fixture(scope="session")
def expected(tiny_model):
    with Fleet(tiny_model) as fleet:
        answers = Streams(fleet.server().sees(1), EVERY_KIND).answers()
    assert all(len(events) > 50 for answer in answers for events in answer.values())
    assert next(filter(None, (e["delta"].get("tool_calls") for e in answers[-1][0])))[0]["id"]
    return answers


@pytest.fixture
def brake(tmp_path, monkeypatch):
    """While the file exists, steps are so slow that a fault is sure to meet running streams."""
    monkeypatch.setenv("BRAKE_FILE", str(tmp_path / "brake"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    (tmp_path / "brake").touch()
    return tmp_path / "brake"


@pytest.fixture
def fleet(tiny_model, brake):
    executor = "tests.support.faulty_worker.FaultyExecutor"
    with Fleet(tiny_model, "--cpu-threads", 1, "--distributed-executor-backend", executor) as fleet:
        yield fleet
        for service in fleet.services:
            print(service.log())
            assert "Traceback" not in service.log()


@pytest.fixture
def finishes(brake, expected):
    def check(streams):
        brake.unlink(missing_ok=True)
        answers = streams.answers()
        assert answers == expected[: len(answers)]

    return check


def ask(process, question, gone=()):
    """A process can end between any two questions."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return getattr(process, question)()
    return gone


def alive(processes):
    dead = psutil.STATUS_ZOMBIE
    return [each for each in processes if each.is_running() and ask(each, "status", dead) != dead]


def descendants(service, module):
    children = psutil.Process(service.process.pid).children(recursive=True)
    return [child for child in children if module in ask(child, "cmdline")]


def busy_engine_and_a_spare(fleet, bodies=PLAIN):
    """The spare comes second, so that every stream is on the first."""
    engine, spare_port = fleet.engine(), free_port()
    frontend = fleet.frontend([engine.port, spare_port]).sees(1)
    streams = Streams(frontend, bodies).under_way()
    fleet.engine(port=spare_port)
    return frontend.sees(2), engine, streams
