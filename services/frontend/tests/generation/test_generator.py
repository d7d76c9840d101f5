"""The generation path in-process, with no HTTP."""

import asyncio
import logging
import threading
import time

import pytest

from tokenmill_config import Config, ModelConfig
from tokenmill_frontend import (
    Api,
    ChatRequest,
    CompletionRequest,
    GenerationFailed,
    SamplingParams,
    error_reply,
    open_chat_model,
    parse_request,
)
from tokenmill_frontend.fleet.membership import open_pool
from tokenmill_frontend.fleet.pool import Pool


@pytest.fixture
def opened(engine, smol_folder):
    return open_chat_model(Config(model=ModelConfig(model=str(smol_folder))), engine.address)


def test_prompts_become_deltas_for_each_choice(engine, opened):
    async def main():
        async with opened as chat_model:
            generator = chat_model.generator
            prompts = [generator.prompts.from_text("Hi"), generator.prompts.from_tokens([5])]
            prepared = generator.prepare(prompts, SamplingParams(n=2, stop="two"))
            with generator.start(prepared, time.monotonic()) as generation:
                return [delta async for deltas in generation for delta in deltas]

    engine.answer = [81, 827, 82]
    deltas = asyncio.run(main())
    for index in range(4):
        own = [(d.text, d.tokens, d.finish_reason) for d in deltas if d.index == index]
        assert own == [("a", [81], None), (" ", [827], "stop")]


def test_closing_the_generator_fails_what_still_runs(engine, opened):
    async def main():
        async with opened as chat_model:
            request = parse_request(CompletionRequest, {"prompt": "a"})
            reply = asyncio.create_task(Api(chat_model).reply(request))
            while not engine.requests:
                await asyncio.sleep(0.01)
        await reply

    engine.ending = None
    with pytest.raises(GenerationFailed) as failure:
        asyncio.run(main())
    assert error_reply(failure.value).error.code == 500


def test_a_prompt_that_is_slow_to_render_holds_up_nobody(engine, opened, monkeypatch):
    others_served = threading.Event()

    async def main():
        async with opened as chat_model:
            api, render = Api(chat_model), chat_model.prompts.build

            def render_slowly(*args, **kwargs):
                assert others_served.wait(30)
                return render(*args, **kwargs)

            monkeypatch.setattr(chat_model.prompts, "build", render_slowly)
            chat = parse_request(ChatRequest, {"messages": [{"role": "user", "content": "a"}]})
            slow = asyncio.create_task(api.reply(chat))
            await asyncio.sleep(0)
            quick = await api.reply(CompletionRequest(prompt="a"))
            others_served.set()
            return quick.choices[0].text, (await slow).choices[0].message.content

    engine.answer = [81]
    assert asyncio.run(main()) == ("a", "a")


def test_load_is_logged_periodically(opened, caplog):
    async def main():
        async with opened as chat_model:
            generator = chat_model.generator
            logging_load = asyncio.create_task(generator.metrics.log_periodically(0.01))
            while "running" not in caplog.text:
                await asyncio.sleep(0.01)
            logging_load.cancel()

    with caplog.at_level(logging.INFO):
        asyncio.run(main())
    assert "3 running, 4 waiting, KV cache 25.0% used, prefix cache 50.0% hits" in caplog.text


def test_a_reader_that_falls_behind_pauses_its_request_and_loses_nothing(engine, opened):
    async def main():
        async with opened as chat_model:
            generator = chat_model.generator
            prepared = generator.prepare(
                [generator.prompts.from_text("Hi")], SamplingParams(max_tokens=400)
            )
            with generator.start(prepared, time.monotonic()) as generation:
                while not engine.aborted:
                    await asyncio.sleep(0.01)
                engine.answer, engine.ending = [82], "eos"
                return [
                    [t for delta in deltas for t in delta.tokens] async for deltas in generation
                ]

    engine.answer, engine.ending = [81] * 300, None
    held, *rest = asyncio.run(main())
    assert held == engine.requests[1].output == [81] * 256
    assert [token for tokens in rest for token in tokens] == [82, 2]


def test_an_output_that_cannot_become_text_fails_only_its_request(engine, opened):
    async def main():
        async with opened as chat_model:
            api, engine.answer = Api(chat_model), [2**40]
            with pytest.raises(OverflowError):
                await api.reply(CompletionRequest(prompt="a"))
            engine.answer = [81]
            return (await api.reply(CompletionRequest(prompt="a"))).choices[0].text

    assert asyncio.run(main()) == "a"


def test_a_frontend_that_has_lost_track_of_its_engines_is_not_healthy(opened, monkeypatch, caplog):
    async def main():
        async with opened as chat_model:
            generator = chat_model.generator
            assert generator.healthy
            monkeypatch.delattr(Pool, "record_heartbeat")
            while "lost track" not in caplog.text:
                await asyncio.sleep(0.01)
            assert not generator.healthy

    asyncio.run(main())


def test_a_pool_closes_quietly_when_it_is_cancelled_twice(engine, caplog):
    async def host(up):
        async with open_pool(Config(), [engine.address], {}) as pool:
            up.set_result(await pool.first_model)
            await asyncio.Event().wait()

    async def main():
        up = asyncio.Future()
        hosting = asyncio.create_task(host(up))
        await up
        while hosting.cancel():
            await asyncio.sleep(0)
        await asyncio.gather(
            *asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True
        )

    asyncio.run(main())
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
