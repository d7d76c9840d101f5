"""Finding out how much of a GPU's memory a model takes, and saying what to do if it is too much."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from tokenmill_config import ConfigError
from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_worker.host import Memory


def measure(gpu: Gpu) -> Memory:
    gpu.release_unused()
    return Memory(*gpu.memory())


def least_free(gpu: Gpu, trial: Callable[[], object]) -> int:
    """Return the free bytes while the trial's result is alive.

    torch keeps the memory that a step frees, so this accounts for the step's peak.
    """
    gpu.release_unused()
    result = trial()
    gpu.event().synchronize()
    _, free = gpu.memory()
    del result
    gpu.release_unused()
    return free


@contextlib.contextmanager
def explain_out_of_memory(task: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Only torch's allocator has a type for it: not the driver, graphs, cuBLAS or Triton.
        text = str(error).lower().replace("_", " ")
        if isinstance(error, torch.OutOfMemoryError) or any(
            words in text for words in ("out of memory", "alloc failed")
        ):
            raise ConfigError(f"The GPU has too little memory to {task}. {remedy}.") from None
        raise
