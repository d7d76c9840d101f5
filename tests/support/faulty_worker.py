"""The real worker, with faults to order.

A request whose seed is CRASH, HANG, SLOW or SPIN does that to its step. While the file BRAKE_FILE
exists, every step is delayed, so that streams are still running when a test breaks something.
"""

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
    """Busy for a third of the time, which is ample for the engine to see that it computes."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        burst_end = time.process_time() + 0.02
        while time.process_time() < burst_end:
            pass
        time.sleep(0.04)


class Brake:
    """The file may give the seconds for a step. If it is empty, each step is slower than the last.

    Then streams get under way at once, and 100 tokens still take a minute.
    """

    def __init__(self):
        self._file = Path(os.environ["BRAKE_FILE"])
        self._steps = 0

    def delay_step(self):
        try:
            seconds = float(self._file.read_text() or min(self._steps / 50, 0.8))
        except FileNotFoundError:
            self._steps = 0
            return
        self._steps += 1
        end = time.monotonic() + seconds
        while time.monotonic() < end and self._file.exists():
            time.sleep(0.02)


def inject_faults():
    decode, brake = Decoder.decode, Brake()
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
        brake.delay_step()
        return step

    Decoder.decode = decode_with_faults


if __name__ == "__main__":
    inject_faults()
    runpy.run_module("tokenmill_worker", run_name="__main__")
