"""`tokenmill serve` as a user starts it, with the openai client pointed at it."""

import contextlib
import re
import subprocess
import sys

import openai
import pytest

from tests.support.fleet import read_metric


class Server:
    """It listens on a free port, and is ready when the constructor returns."""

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
        """Return the sum over all labels."""
        values = read_metric(self.url, name)
        assert values, f"There is no metric {name}."
        return sum(values)

    def stop(self):
        self.process.terminate()
        self.process.communicate(timeout=60)


@contextlib.contextmanager
def servers(tmp_path_factory):
    """Yield a function that starts a server. All that it started are stopped at the end."""
    with contextlib.ExitStack() as stack:

        def start(model, *flags):
            server = Server(tmp_path_factory.mktemp("server") / "log", model, *flags)
            stack.callback(server.stop)
            return server

        yield start
