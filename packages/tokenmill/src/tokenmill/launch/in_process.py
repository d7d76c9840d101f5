"""A local engine with the frontend's core in this process: what `LLM` and `run-batch` run on."""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from tokenmill.launch.loop_thread import LoopThread
from tokenmill.launch.services import LocalEngine, start_engine
from tokenmill_config import Config
from tokenmill_frontend import ChatModel, open_chat_model
from tokenmill_hub.model_identity import ResolvedModel


@dataclass(frozen=True)
class LocalCore:
    chat_model: ChatModel
    model: ResolvedModel
    thread: LoopThread
    """Runs the generator's loop. Once the engine is gone, work on it raises the cause."""


@contextlib.contextmanager
def open_local_core(config: Config, model: ResolvedModel | None = None) -> Iterator[LocalCore]:
    """Blocks until the model is loaded, or raises why it cannot be."""
    with start_engine(config, model) as engine, contextlib.closing(LoopThread()) as thread:
        opened: Future[ChatModel] = Future()
        hosting = thread.submit(_host(engine, thread, opened))
        hosting.add_done_callback(lambda _: opened.cancel())
        model = engine.supervisor.identify_model()
        yield LocalCore(thread.result(opened), model, thread)


async def _host(engine: LocalEngine, thread: LoopThread, opened: Future[ChatModel]) -> None:
    def on_engine_end() -> None:
        thread.loop.remove_reader(lifeline)
        thread.end(engine.supervisor.failure())

    lifeline = engine.supervisor.fileno()
    thread.loop.add_reader(lifeline, on_engine_end)
    try:
        async with open_chat_model(engine.config, *engine.addresses) as chat_model:
            if opened.set_running_or_notify_cancel():
                opened.set_result(chat_model)
            await asyncio.Event().wait()
    except Exception as error:
        thread.end(error)
    finally:
        thread.loop.remove_reader(lifeline)
