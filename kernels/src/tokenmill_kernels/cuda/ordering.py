"""How Triton programs wait: for the kernel before theirs, and for each other."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Call this before touching memory that other kernels write. See csrc/intrinsics.cuh."""
    if OVERLAP:
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def arrives_last(ticket: tl.tensor, programs: tl.tensor) -> Any:
    """Return true in the last program to take `ticket`, which then sees what they all stored.

    The ticket is zero before and after.
    """
    tl.debug_barrier()  # One thread takes the ticket, so all must have finished their stores.
    last = tl.atomic_add(ticket, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.store(ticket, 0, mask=last)
    return last
