"""Launches the kernels in csrc/rows.cu. A block's size depends on the width, never on the batch."""

from torch import Tensor

from tokenmill_kernels.cuda.gpu import Gpu


def gather(gpu: Gpu, table: Tensor, indices: Tensor, sampled: Tensor) -> Tensor:
    """Return the table's rows at `indices`. A negative index stands for `sampled[~index]`."""
    width = table.shape[1]
    out = gpu.empty(len(indices), width)
    gpu.launch("gather", len(out), width // 8, out, table, indices, sampled, len(table), width)
    return out


def rms_norm(gpu: Gpu, weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    """`weight` is float32, as it is for every norm."""
    rows, width = x.shape
    out = gpu.empty(rows, width)
    gpu.launch("rms_norm", rows, width // 8, out, x, weight, width, float(epsilon))
    return out


def layer_norm(gpu: Gpu, weight: Tensor, bias: Tensor, epsilon: float, x: Tensor) -> Tensor:
    rows, width = x.shape
    out = gpu.empty(rows, width)
    gpu.launch("layer_norm", rows, width // 2, out, x, weight, bias, width, float(epsilon))
    return out


def head_norm(gpu: Gpu, weights: Tensor, epsilon: float, x: Tensor) -> Tensor:
    """An RMS norm of a row's first heads, each by its row of `weights`."""
    (normed, dim), out = weights.shape, gpu.empty(*x.shape)
    heads = x.shape[1] // dim
    gpu.launch(
        "head_norm", len(x) * heads, dim // 4, out, x, weights, normed, heads, dim, float(epsilon)
    )
    return out


def pointwise(
    gpu: Gpu, x: Tensor, factor: float = 1, cap: float = 0, addend: Tensor | None = None
) -> Tensor:
    """Multiply, soft-cap unless `cap` is 0, and add."""
    if addend is not None and addend.shape != x.shape:
        raise ValueError("The terms of a sum differ in shape.")
    out, count, added = gpu.empty(*x.shape), x.numel(), (x, 0) if addend is None else (addend, 1)
    gpu.launch("pointwise", -(-count // 256), 256, out, x, *added, count, float(factor), float(cap))
    return out


def silu_gate(gpu: Gpu, pairs: Tensor) -> Tensor:
    """silu(a) * b for each pair of neighbouring columns."""
    rows, width = len(pairs), pairs.shape[1] // 2
    out = gpu.empty(rows, width)
    gpu.launch("silu_gate", rows, width // 4, out, pairs, width)
    return out
