"""Choosing a GPU's backend: the CUDA kernels if they pass their check, or else plain torch."""

import logging
import time
from pathlib import Path
from typing import Any

import torch

from tokenmill_config import Config, ConfigError, cache_dir, digest
from tokenmill_kernels.cuda.gpu import Gpu, open_gpu
from tokenmill_worker.distributed.communicator import Communicator
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.ops.cuda.backend import CudaOps, connect_gpus
from tokenmill_worker.ops.interface import Ops
from tokenmill_worker.ops.reference.backend import ReferenceOps
from tokenmill_worker.startup.cuda_check.check import check_adapters, check_backend
from tokenmill_worker.startup.gpu_memory import explain_out_of_memory
from tokenmill_worker.startup.memory_plan import step_tokens

_log = logging.getLogger(__name__)

_OLDEST_ARCHITECTURE = 80


class _ReferenceOnGpu(ReferenceOps):
    def connect(self, group: Communicator) -> Communicator:
        return connect_gpus(group)


def kernel_cache_path(inputs: object) -> Path:
    return cache_dir() / "kernels" / f"{digest(inputs)}.cubin"


def open_on_gpu(config: Config, shard: Shard, dtype: str, index: int) -> tuple[Ops[Any], Gpu]:
    with explain_out_of_memory("open the GPU", "End other programs that use it"):
        gpu = open_gpu(index, getattr(torch, dtype), kernel_cache_path)
    reason = "--backend asks for it"
    if config.device.backend != "reference":
        outcome = _checked_kernels(config, shard, gpu)
        if isinstance(outcome, CudaOps):
            return outcome, gpu
        reason = outcome
    if config.device.backend == "cuda":
        raise ConfigError(f"--backend cuda cannot run, because {reason}. Use --backend reference.")
    _log.warning(
        "Running the reference backend on %s, because %s. It is slower than the CUDA kernels and "
        "does not repeat its answers bit for bit.",
        gpu.chip.name,
        reason,
    )
    return _ReferenceOnGpu(dtype, 1, gpu.device), gpu


def _checked_kernels(config: Config, shard: Shard, gpu: Gpu) -> CudaOps | str:
    """Return the CUDA backend, or a message that says why it cannot run here."""
    if gpu.dtype == torch.float32:
        return "the CUDA kernels compute in bfloat16 or float16, not float32"
    if gpu.chip.architecture < _OLDEST_ARCHITECTURE:
        return f"the CUDA kernels need sm_{_OLDEST_ARCHITECTURE}, not sm_{gpu.chip.architecture}"

    _log.info("Checking the kernels on %s. The first start also compiles them.", gpu.chip.name)
    started, remedy = time.monotonic(), "End other programs that use it"
    try:
        with explain_out_of_memory("check the kernels", remedy):
            ops = CudaOps(gpu, config.device)
            rows = step_tokens(config, shard.spec, ops)
            check_backend(ops, gpu, shard, config.cache.block_size, rows)
            if config.lora.enable_lora:
                check_adapters(ops, gpu, shard, config.cache.block_size, config.lora.max_lora_rank)
    except ConfigError:
        raise
    except Exception as error:  # Two compilers and a driver, whose errors share no base.
        _log.debug("The check of the CUDA kernels failed.", exc_info=True)
        reason = f"the CUDA kernels failed their check ({type(error).__name__}: {error})"
    else:
        _log.debug("The kernels passed in %.1f s.", time.monotonic() - started)
        return ops

    try:
        gpu.release_unused()
    except RuntimeError:
        # After a kernel faults, CUDA fails every later call of the process.
        raise ConfigError(f"The GPU is unusable, as {reason}. Use --backend reference.") from None
    return reason
