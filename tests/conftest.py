"""Real servers on real models, for tests that cross processes."""

import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
import urllib.request

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fault_rig import brake, expected, finishes, fleet  # noqa: F401
from tests.support.tiny_llama import SMOL, save_tiny_llama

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


class Server:
    """`tokenmill serve`, on a free port."""

    def __init__(self, log_path, model, *flags):
        self.model = str(model)
        self._log_path = log_path
        command = [sys.executable, "-m", "tokenmill", "serve", self.model, "--port", "0"]
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, flags)], stdout=subprocess.PIPE, stderr=log, text=True
            )
        self.ready_line = self.process.stdout.readline()
        found = re.match(r"tokenmill is ready at (https?://[\w.:\[\]]+:\d+)", self.ready_line)
        if not found:
            self.stop()
            pytest.fail(f"The server did not start:\n{self.ready_line}{self.log()}")
        self.url = found[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def log(self):
        return self._log_path.read_text()

    def metric(self, name):
        """The sum over all labels."""
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        values = [s.value for family in families for s in family.samples if s.name == name]
        assert values, f"There is no metric {name}."
        return sum(values)

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=60)


@contextlib.contextmanager
def _servers(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(model, *flags):
            server = Server(tmp_path_factory.mktemp("server") / "log", model, *flags)
            stack.callback(server.stop)
            return server

        yield start


@pytest.fixture
def serve(tmp_path_factory):
    with _servers(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="module")
def serve_for_module(tmp_path_factory):
    with _servers(tmp_path_factory) as start:
        yield start


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with _servers(tmp_path_factory) as start:
        yield start(SMOL, "--enable-auto-tool-choice", "--tool-call-parser", "hermes")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny-model"))
