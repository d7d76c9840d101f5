"""Work on the loop's thread ends with the call that started it."""

import asyncio
import contextlib
import threading

import pytest

from tokenmill.launch.loop_thread import LoopThread, Tasks


def test_ctrl_c_in_the_middle_of_submitting_a_task_still_cancels_it(monkeypatch):
    started, cancelled = threading.Event(), threading.Event()

    async def endless():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    def interrupted(work, loop, submit=asyncio.run_coroutine_threadsafe):
        kept.append(submit(work, loop))
        started.wait()
        raise KeyboardInterrupt

    kept = []
    monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", interrupted)
    with contextlib.closing(LoopThread()) as thread:
        with pytest.raises(KeyboardInterrupt), Tasks(thread) as tasks:
            tasks.start(0, endless())
        assert cancelled.wait(20)
