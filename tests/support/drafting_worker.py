"""The real worker, told that guesses cost next to nothing, so that it makes them on any machine."""

import itertools
import runpy

from tokenmill_engine import Executor, Launch, Worker
from tokenmill_protocol.process import Child


class DraftingExecutor(Executor):
    def start_worker(self, launch: Launch) -> Worker:
        return Child("worker", __name__, launch)


def serve() -> None:
    from tokenmill_worker.speculation import cost_model as prices

    # The model is timed first, and then its draft model.
    seconds = itertools.chain([[1, 1.001]], itertools.repeat([0.01, 0.01]))
    measure = prices.time_steps  # It still runs, since all ranks must keep in step through it.
    prices.time_steps = lambda *given: measure(*given) and prices.StepTimes([1, 2], next(seconds))
    runpy.run_module("tokenmill_worker", run_name="__main__")


if __name__ == "__main__":
    serve()
