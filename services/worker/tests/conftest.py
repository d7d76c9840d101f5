import sys
from functools import partial

import pytest
import torch

from tokenmill_config import DeviceConfig
from tokenmill_kernels.cuda import count_gpus
from tokenmill_worker.ops.reference.backend import ReferenceOps

try:
    from tokenmill_kernels.cpu import instruction_sets
    from tokenmill_worker.ops.cpu.backend import CpuOps
except ImportError:
    if not count_gpus():
        raise
    instruction_sets = list  # tools/check/gpu.py runs from a checkout in which nothing is built.

CUDA = ["cuda-bfloat16", "cuda-float16"] if sys.platform == "linux" else []


@pytest.fixture(scope="session", params=instruction_sets())
def isa(request):
    return request.param


@pytest.fixture(scope="session")
def on_threads(isa):
    return partial(CpuOps, isa)


@pytest.fixture(scope="session")
def native(on_threads):
    return on_threads(2)


@pytest.fixture(scope="session")
def reference():
    return ReferenceOps("float32", threads=1)


@pytest.fixture(scope="session", params=[*instruction_sets(), *CUDA])
def backend(request):
    """Each that the contract binds. The CUDA one is emulated where there is no GPU."""
    if request.param in CUDA:
        return _cuda(getattr(torch, request.param.removeprefix("cuda-")))
    return CpuOps(request.param, threads=2)


def _cuda(dtype):
    from tokenmill_kernels.cuda.gpu import open_gpu
    from tokenmill_worker.ops.cuda.backend import CudaOps
    from tokenmill_worker.startup.gpu_backend import kernel_cache_path

    if count_gpus():
        return CudaOps(open_gpu(0, dtype, kernel_cache_path), DeviceConfig())
    from .emulation.device import EmulatedGpu

    return CudaOps(EmulatedGpu(dtype), DeviceConfig())
