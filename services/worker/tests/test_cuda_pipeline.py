"""Stages on emulated GPUs, whose graphs hold the transfers between them."""

from concurrent.futures import ThreadPoolExecutor

from tokenmill_worker.distributed.world import World
from tokenmill_worker.ops.cuda.backend import CudaOps
from tokenmill_worker.startup.worker import start_rank
from tokenmill_worker.step.runner import Runner

from .test_cuda_serving import (  # noqa: F401 (two fixtures)
    Board,
    EnqueuedGloo,
    configure,
    generate,
    machine,
    model,
    plan,
)

SAMPLING = {"count": 2, "seed": 3, "logprobs": 3, "prompt_logprobs": 0}


def test_a_pipeline_of_tensor_parallel_stages_gives_the_bits_of_one_stage(
    model,  # noqa: F811
    machine,  # noqa: F811
    monkeypatch,
):
    def answer(stages):
        sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": stages}
        config, board = configure(model, cpu_threads=1 << 10, **sizes), Board()

        def serve(rank):
            runner, _ = start_rank(config, World(board, rank, ["here"] * 2 * stages))
            if isinstance(runner, Runner):
                return generate(runner, **SAMPLING)
            for step in plan([0, 1, 2], **SAMPLING):
                runner.run(step)
            return None

        with ThreadPoolExecutor(2 * stages) as pool:
            (answers,) = filter(None, pool.map(serve, range(2 * stages)))
        return answers

    machine.count = 4
    monkeypatch.setattr(CudaOps, "connect", lambda ops, group: EnqueuedGloo(ops._gpu, group))
    assert answer(stages=2) == answer(stages=1)
    assert [gpu.replays for gpu in machine.gpus] == [1] * 6, "The step of three rows, padded."
