"""The CUDA kernels. They need torch, with the triton and cuda-bindings that come with it."""

import ctypes


def count_gpus() -> int:
    """Count the GPUs that this process may use, without importing torch, which takes seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int(0)
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
