"""The fixtures that every folder uses, and how the tests are spread over processes."""

import gc
import os
import signal

import pytest
from xdist.scheduler import LoadFileScheduling

from tests.support import ROOT
from tests.support.fault_injection import brake, expected, finishes, fleet  # noqa: F401
from tests.support.server import servers
from tests.support.tiny_llama import save_tiny_llama

# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests' processes outnumber the cores, so a thread that spins while it waits only slows them.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make a million objects that live for good, and each collection would walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report leaks at exit.


class RealModelTogether(LoadFileScheduling):
    """Gives each file to one process, as `--dist loadfile` does, and all of real_model/ to one."""

    def _split_scope(self, nodeid):
        folder = "tests/real_model/"
        return folder if nodeid.startswith(folder) else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return RealModelTogether(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.fixture
def serve(tmp_path_factory):
    with servers(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="module")
def serve_for_module(tmp_path_factory):
    with servers(tmp_path_factory) as start:
        yield start


@pytest.fixture
def serve_drafting(serve, monkeypatch):
    """Like `serve`, with a fixed cost model. One measured under load might allow no draft."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    executor = ["--distributed-executor-backend", "tests.support.drafting_worker.DraftingExecutor"]
    return lambda *arguments: serve(*arguments, *executor)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-model"))
