"""A drafting worker that, once told to, is killed when an answer is well under way."""

import os
import signal
from pathlib import Path

from tests.support import drafting_worker
from tokenmill_engine import Executor
from tokenmill_protocol.process import Child


class DyingExecutor(Executor):
    def start_worker(self, launch):
        return Child("worker", __name__, launch)


def die_when_told():
    from tokenmill_worker.sampling.sampler import Sampler

    accept, told = Sampler.accept, Path(os.environ["DYING_FILE"])

    def accept_or_die(self, token):
        if len(self.tokens) == self.prompt_len + 30 and told.exists():
            told.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        accept(self, token)

    Sampler.accept = accept_or_die


if __name__ == "__main__":
    die_when_told()
    drafting_worker.serve()
