"""Requests over a limit are refused early, and what is held for clients stays bounded."""

import asyncio
import contextlib
import gc
import json
import socket
import threading
import tracemalloc

import pytest

from tokenmill_config import Config, replace
from tokenmill_frontend import Api, open_chat_model
from tokenmill_frontend.api.admission import Lane
from tokenmill_frontend.api.errors import Refusal
from tokenmill_frontend.fleet.pool import Pool
from tokenmill_frontend.http import server
from tokenmill_frontend.http.exchange import Exchange
from tokenmill_frontend.text.prompts import Prompts
from tokenmill_protocol.messages import Output
from tokenmill_protocol.process import ChildFailed
from tokenmill_protocol.validation import InvalidRequest

HELLO = [{"role": "user", "content": "Hello"}]
VOCAB = 49280
PROSE = "The río runs past 12 old mills, <|im_end|>\n\n   every 日. "


def tools(count, description=""):
    parameters = {"properties": {"a": {"description": description}}}
    return [{"function": {"name": f"f{n}", "parameters": parameters}} for n in range(count)]


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


OVER = {
    "nesting": (lambda: {"extra": nested(128)}, None, "more than 128 levels"),
    "messages": (lambda: {"messages": HELLO * 16385}, "messages", "16385 entries"),
    "tools": (lambda: {"messages": HELLO, "tools": tools(2049)}, "tools", "2049 entries"),
    "forced tools together": (
        lambda: {
            "messages": HELLO,
            "tools": tools(3, "a" * 400_000),
            "tool_choice": "required",
            "truncate_prompt_tokens": 8,
        },
        "tools",
        "the limit is 1000000",
    ),
    "empty stop strings": (lambda: {"stop": [""] * 129}, "stop", "--max-stop-strings"),
    "stop tokens": (lambda: {"stop_token_ids": [1] * 1025}, "stop_token_ids", "limit is 1024"),
    "bias": (
        lambda: {"logit_bias": dict.fromkeys(range(VOCAB + 1), 1)},
        "logit_bias",
        f"limit is {VOCAB}",
    ),
    "allowed": (
        lambda: {"allowed_token_ids": [1] * (VOCAB + 1)},
        "allowed_token_ids",
        f"limit is {VOCAB}",
    ),
    "bad words": (lambda: {"bad_words": ["a"] * 4097}, "bad_words", "4097 entries"),
    "bad words' text": (lambda: {"bad_words": ["a" * 1000] * 132}, "bad_words", "132000 char"),
    "salt": (lambda: {"cache_salt": "a" * 1025}, "cache_salt", "1025 characters"),
    "choices": (lambda: {"guided_choice": [""] * 250_000}, "guided_choice", "limit is 1000000"),
    "regex": (lambda: {"guided_regex": "a" * 1_000_001}, "guided_regex", "1000001 characters"),
    "prompt logprobs": (
        lambda: {"prompt": [1] * 100, "n": 2048, "prompt_logprobs": 20},
        "prompt_logprobs",
        "4300800 logprobs",
    ),
    "echo": (
        lambda: {
            "messages": [{"role": "assistant", "content": "a " * 10_000}],
            "truncate_prompt_tokens": 5,
            "echo": True,
            "n": 2048,
        },
        "echo",
        "40960000 characters",
    ),
}


@pytest.mark.parametrize("name", OVER)
def test_a_request_over_a_limit_is_told_which(frontend, name):
    fields, param, words = OVER[name]
    error = frontend.post(**{"prompt": "a"} | fields()).json()["error"]
    assert (error["code"], error["param"]) == (400, param)
    assert words in error["message"]
    assert frontend.engine.requests == []


def test_a_request_at_the_limits_is_served(frontend):
    fields = {"stop": ["a" * 1024] * 128, "stop_token_ids": [1] * 1024, "extra": nested(127)}
    frontend.whole(prompt="a", allowed_token_ids=list(range(VOCAB)), **fields)


def test_text_to_count_has_a_limit_of_its_own(frontend):
    assert frontend.http.post("/tokenize", json={"prompt": "a " * 20_000}).json()["count"] > 19_000
    assert "in parts" in frontend.http.post("/tokenize", json={"prompt": "a" * (2**21 + 1)}).text


def test_headers_that_never_end_are_refused(frontend):
    with socket.create_connection(("127.0.0.1", frontend.http.base_url.port), 30) as connection:
        # One byte too many, so that none is unread when the server hangs up.
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: ".ljust(2**16 + 1, b"a"))
        with connection.makefile("rb") as reply:
            assert b"the limit is 65536" in reply.read()
    assert frontend.http.get("/health", headers={"X-Long": "a" * 60_000}).status_code == 200


def test_a_body_that_never_arrives_gets_a_408():
    exchange = Exchange(
        {"type": "http", "path": "/", "headers": []}, asyncio.Event().wait, None, server.DIALECTS
    )
    with pytest.raises(Refusal) as refusal:
        asyncio.run(exchange.read_body(10, print, timeout_seconds=0))
    assert refusal.value.status == 408


def test_no_more_is_tokenized_than_the_context_could_use(smol_tokenizer, monkeypatch):
    text, lengths, encode = PROSE * 2000, [], smol_tokenizer.encode
    whole = encode(text, add_special_tokens=True)
    monkeypatch.setattr(
        smol_tokenizer, "encode", lambda text, **k: lengths.append(len(text)) or encode(text, **k)
    )
    prompts = Prompts(smol_tokenizer, 8000)
    with pytest.raises(InvalidRequest, match="maximum context length is 8000"):
        prompts.from_text(text * 50)
    assert sum(lengths) < 40_000
    assert prompts.from_text(text * 50, keep_last=8000).tokens == whole[-8000:]
    assert sum(lengths) < 3 * 40_000


def test_a_long_text_of_few_tokens_is_not_refused(smol_tokenizer):
    text = " internationally" * 5000
    assert len(Prompts(smol_tokenizer, 5000).from_text(text).tokens) == 5000


def test_a_lane_is_not_freed_by_a_client_that_leaves():
    started, may_end, order = threading.Event(), threading.Event(), []

    def slow():
        started.set()
        may_end.wait(30)
        order.append("slow")

    async def main():
        lane = Lane(1)
        first = asyncio.create_task(lane.run(slow))
        second = asyncio.create_task(lane.run(lambda: order.append("next")))
        await asyncio.to_thread(started.wait, 30)
        first.cancel()
        await asyncio.to_thread(order.append, "bystander")
        assert not first.done()
        may_end.set()
        await second
        assert first.cancelled()

    asyncio.run(main())
    assert order == ["bystander", "slow", "next"]


async def post(app, *, reads=True, **fields):
    """The status, from a client that never leaves."""
    waiting, sent = [{"type": "http.request", "body": json.dumps(fields).encode()}], []

    async def receive():
        return waiting.pop() if waiting else await asyncio.Event().wait()

    async def send(message):
        sent.append(message)
        if not reads:
            await asyncio.Event().wait()

    await app(
        {"type": "http", "method": "POST", "path": "/v1/completions", "headers": []}, receive, send
    )
    return sent[0]["status"]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@contextlib.contextmanager
def growth():
    """Gives the bytes gained so far. Nothing may wait for a collection, which a server puts off."""
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.fixture
def with_app(engine, smol_folder):
    def run(test, **limits):
        config = replace(
            Config(), model={"model": str(smol_folder)}, frontend=limits, fleet={"peer_timeout": 60}
        )

        async def main():
            async with open_chat_model(config, engine.address) as chat_model:
                await test(server.build_app(Api(chat_model)))

        engine.ending = None
        asyncio.run(main())

    return run


def test_memory_is_flat_under_overload(with_app, engine):
    megabyte = {"prompt": "a " * 500_000, "truncate_prompt_tokens": 1}

    async def test(app):
        held = [asyncio.create_task(post(app, **megabyte)) for _ in range(2)]
        await until(lambda: len(engine.requests) == 2)
        with growth() as gained:
            # Too many bytes, then too many choices, then too large once each choice has a copy.
            for fields in (
                megabyte,
                {"prompt": "a" * 400_000, "n": 1000},
                {"prompt": [1] * 490, "n": 900, "cache_salt": "a" * 1000, "bad_words": ["a"] * 500},
            ):
                for _ in range(4):
                    assert await post(app, **fields) == 503
            assert gained() < 1_000_000
        for task in held:
            task.cancel()
        await asyncio.wait(held)
        engine.ending = "eos"
        assert await asyncio.gather(post(app, **megabyte), post(app, **megabyte)) == [200, 200]

    with_app(test, max_queued_bytes=2_500_000, max_num_queued_reqs=1000)


def test_memory_is_flat_for_a_client_that_never_reads(with_app, engine):
    async def say(app, start, stop):
        engine.send(*(Output(engine.requests[0].id, place, [81]) for place in range(start, stop)))
        # Its answer comes after those outputs.
        assert await post(app, prompt="a", max_tokens=0) == 200

    async def test(app):
        stream = asyncio.create_task(post(app, reads=False, prompt="a", stream=True))
        await until(lambda: engine.requests)
        await say(app, 0, 1)
        await say(app, 1, 300)
        await until(lambda: engine.requests[0].id in engine.aborted)
        with growth() as gained:
            await say(app, 300, 10_000)
            assert gained() < 500_000
        stream.cancel()

    with_app(test)


def test_the_server_exits_when_it_has_lost_track_of_its_engines(engine, smol_folder, monkeypatch):
    def announce(*_, **__):
        monkeypatch.delattr(Pool, "record_heartbeat")

    monkeypatch.setattr(server, "_announce", announce)
    for name in ("freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, lambda *_: None)
    config = replace(Config(), model={"model": str(smol_folder)})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.wait_for(server._serve(config, listener, [engine.address]), 60)
        with pytest.raises(ChildFailed, match="lost track"):
            asyncio.run(serving)


def test_a_body_over_the_limit_gets_a_413(guarded_frontend):
    frontend = guarded_frontend
    for content in (b" " * 1001, b" " * 5_000_000, iter([b" " * 600] * 2)):
        assert frontend.http.post("/tokenize", content=content).json()["error"]["code"] == 413
    frontend.whole(prompt="a")


def test_a_full_queue_gets_a_503_until_there_is_room(guarded_frontend):
    frontend = guarded_frontend
    frontend.will_say("", ending=None)
    with frontend.send_raw(prompt="a", n=2):
        frontend.wait_until(lambda: len(frontend.engine.requests) == 2)
        frontend.will_say("Hi")
        response = frontend.post(prompt=["a", "b"], stream=True)
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        frontend.whole(prompt="a")
    frontend.wait_until(lambda: frontend.engine.aborted)
    frontend.whole(prompt="a", n=4)
