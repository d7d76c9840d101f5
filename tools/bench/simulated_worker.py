"""A worker with no model, which answers a step in a fixed time, to load the other services."""

import time

import zmq

from tokenmill_config import from_json
from tokenmill_engine import Executor, Launch, Worker
from tokenmill_protocol import sockets
from tokenmill_protocol.messages import (
    ChunkResult,
    Logprobs,
    ModelFacts,
    Step,
    StepResult,
    Versions,
    WorkerReady,
)
from tokenmill_protocol.process import Child, run_child

_VOCAB_SIZE = 49152


class SimulatedExecutor(Executor):
    """Takes a step's time from `--hf-overrides '{"step_seconds": 0.02}'`."""

    def start_worker(self, launch: Launch) -> Worker:
        return Child("simulated worker", __name__, launch)


def _serve(launch: Launch) -> None:
    config = from_json(launch.config)
    seconds, block_size = config.model.hf_overrides["step_seconds"], config.cache.block_size
    length = config.model.max_model_len or 8192
    model = ModelFacts(
        *("simulated", "simulated", _VOCAB_SIZE, length, [], block_size, 2**18, 8192),
        *("bfloat16", "no hardware", 0, 0),
    )
    sampled = [ChunkResult([token]) for token in range(300, 30_000)]
    socket, decoder = (
        sockets.connect_dealer(zmq.Context(), launch.address),
        sockets.to_worker_decoder(),
    )
    socket.send(sockets.encode(WorkerReady(Versions(), launch.rank, model)))
    due = 0.0
    scoring: dict[int, tuple[int, Logprobs]] = {}
    while isinstance(step := decoder.decode(socket.recv_multipart()), Step):
        due = max(due + seconds, time.monotonic())
        results = [
            sampled[(chunk.id * 7919 + chunk.start) % len(sampled)]
            if chunk.sample
            else ChunkResult()
            for chunk in step.chunks
        ]
        for new in step.admitted:
            if (top := new.sampling.prompt_logprobs) is not None:
                score = Logprobs(-1.0, 1, list(range(300, 300 + top)), [-1.0] * top)
                scoring[new.id] = new.prompt_len - 1, score
        for place, chunk in enumerate(step.chunks if scoring else ()):
            if chunk.id in scoring:
                end, score = scoring[chunk.id]
                scores = [score] * min(chunk.count, end - chunk.start)
                results[place] = ChunkResult(results[place].tokens, prompt_logprobs=scores)
        time.sleep(max(0, due - time.monotonic()))
        socket.send(sockets.encode(StepResult(results)))


if __name__ == "__main__":
    run_child(_serve, explained=())
