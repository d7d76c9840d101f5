"""The real worker, but for what certain seeds do to it, and a brake that keeps streams running."""

import contextlib
import itertools
import os
import runpy
import time
from pathlib import Path

from tokenmill_engine import Executor
from tokenmill_protocol.process import Child
from tokenmill_protocol.sockets import Decoder

CRASH, HANG, SLOW, SPIN = range(9001, 9005)


class FaultyExecutor(Executor):
    def start_worker(self, launch):
        return Child("worker", __name__, launch)


def compute_for(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def sabotage():
    decode, brake, steps = Decoder.decode, Path(os.environ["BRAKE_FILE"]), itertools.count()
    faults = {
        CRASH: lambda: os._exit(70),
        HANG: lambda: time.sleep(3600),
        SLOW: lambda: compute_for(5),
        SPIN: lambda: compute_for(3600),
    }

    def decode_with_faults(self, frames):
        step = decode(self, frames)
        for admission in getattr(step, "admitted", ()):
            faults.get(admission.sampling.seed, lambda: None)()
        # The file may give the seconds. If not, gently at first, to let streams get under way.
        with contextlib.suppress(FileNotFoundError):
            time.sleep(float(brake.read_text() or (0.05 if next(steps) < 20 else 0.5)))
        return step

    Decoder.decode = decode_with_faults


if __name__ == "__main__":
    sabotage()
    runpy.run_module("tokenmill_worker", run_name="__main__")
