"""The start-up check: no kernel serves until it has matched plain torch on the model's shapes."""

import itertools
import logging
from collections import Counter

import numpy as np
import torch

from tokenmill_kernels.cuda.cases import Matrix, Shapes, decoder_shapes
from tokenmill_kernels.cuda.checks import check_kernels
from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.matmul import Matmul
from tokenmill_worker.models.mixers.attention import AttentionSpec
from tokenmill_worker.models.rotary import Rotary
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.models.spec import Packing
from tokenmill_worker.ops.cuda.backend import CudaOps
from tokenmill_worker.ops.interface import Heads, SampleParams
from tokenmill_worker.ops.reference.backend import ReferenceOps
from tokenmill_worker.startup.cuda_check.lora import adapters_error
from tokenmill_worker.startup.cuda_check.variations import check_variations

_log = logging.getLogger(__name__)

# The check always includes attention, even for a shard whose mixers are all of other kinds.
_ANY_ATTENTION = AttentionSpec(Heads(1, 1, 64, 1.0), Rotary())


class WrongKernel(Exception):
    pass


def check_backend(ops: CudaOps, gpu: Gpu, shard: Shard, block_size: int, step_tokens: int) -> None:
    """Check every kernel that the shard needs. Raises `WrongKernel`, or a compiler's error."""
    varying = []
    shapes = _as_packed(_shapes(shard, block_size), shard)
    reference = ReferenceOps("float32", torch.get_num_threads())
    for finding in itertools.chain(
        check_kernels(gpu, shapes, step_tokens, ops.matmul),
        check_variations(ops, reference, shard.spec, block_size),
    ):
        if not finding.correct:
            raise WrongKernel(f"{finding.name} is off by {finding.error:.2g} of its norm")
        if not finding.repeatable:
            varying.append(finding.name)
    _check_sampling(ops, reference, shard.whole.vocab_size)
    # The reference backend is no more repeatable, so there is nothing to gain by falling back.
    if varying and ops.matmul is Matmul:
        _log.warning(
            "Answers on this GPU are right but will not repeat bit for bit, because a row's bits "
            "change with its batch in: %s.",
            "; ".join(varying),
        )


def check_adapters(ops: CudaOps, gpu: Gpu, shard: Shard, block_size: int, max_rank: int) -> None:
    for matrix in _shapes(shard, block_size).matrices:
        if matrix.name != "logits":
            error = adapters_error(ops, matrix, max_rank)
            # The reference has the inputs unrounded, and rounds nothing between the matmuls.
            if not error <= 8 * torch.finfo(gpu.dtype).eps:
                raise WrongKernel(f"{matrix.name} with adapters is off by {error:.2g} of its norm")


def _shapes(shard: Shard, block_size: int) -> Shapes:
    spec = shard.spec
    attention = next(iter(spec.attention), _ANY_ATTENTION)
    own = attention.own_heads
    heads, biased = (
        (own.queries, own.keys, own.dim),
        (attention.bias, attention.output_bias, spec.mlp_bias),
    )
    shapes = decoder_shapes(spec.width, spec.mlp_width, len(shard.vocab), heads, biased)
    names = spec.layouts[0] if spec.layouts else None

    def as_used(matrix: Matrix) -> Matrix:
        if matrix.gated and names and not names.mlp.gate:
            return matrix._replace(
                columns=matrix.columns // 2, gated=False, activation=spec.activation
            )
        if matrix.gated:
            return matrix._replace(activation=spec.activation)
        # Of the ranks that sum their outputs, only the first adds the bias and the residual.
        if matrix.residual and shard.tensor_rank:
            return matrix._replace(biased=False, residual=False)
        return matrix._replace(residual=False) if names and names.output_norms else matrix

    qkv, output, *matrices = shapes.matrices
    # Heads may have gates, or values of another size than their keys.
    matrices[:0] = (
        qkv._replace(columns=sum(own.widths)),
        output._replace(depth=own.queries * own.output_dim),
    )
    if shared := spec.experts and spec.experts.shared_width:
        own_shapes = decoder_shapes(spec.width, shared, len(shard.vocab), heads, biased)
        mlp = (own for own in own_shapes.matrices if own.name in ("gate and up", "down"))
        matrices += (own._replace(name=f"shared {own.name}") for own in mlp)
    return shapes._replace(matrices=tuple(map(as_used, matrices)), block_size=block_size)


def _as_packed(shapes: Shapes, shard: Shard) -> Shapes:
    """Repeat each matrix for every format in which the shard holds it."""

    def formats(matrix: Matrix, role: str) -> Counter[Matrix]:
        found: Counter[Matrix] = Counter()
        for packing, count in shard.packings:
            if packing.role == role:
                found[_in_format(matrix, packing)] += count
        return found

    matrices: list[Matrix] = []
    for matrix in shapes.matrices:
        role, count = matrix.name, len(shard.layers)
        if role == "logits":
            role, count = "embedding" if shard.whole.tied_output else role, 1
        found = formats(matrix, role)
        matrices += [*found, matrix] if found.total() < count else found
    for own, _ in shard.packings:
        if own.role in ("linear", "inner"):  # The transformers backend's, and those in a mixer.
            matrices.append(_in_format(Matrix(own.role, own.outputs, own.inputs), own))
    table = formats(Matrix("embedding", shapes.vocab, shapes.width), "embedding")
    return shapes._replace(matrices=tuple(matrices), table=next(iter(table), None))


def _in_format(matrix: Matrix, packing: Packing) -> Matrix:
    return matrix._replace(
        bits=packing.bits,
        group=packing.group,
        reordered=packing.depth if packing.reordered else 0,
        exponent_bits=packing.exponent_bits,
    )


def _check_sampling(ops: CudaOps, reference: ReferenceOps, vocab: int) -> None:
    random = np.random.default_rng(0)
    edited = random.integers(0, vocab, 64, np.int32)
    edits = random.uniform([0, 0.5, -2], [9, 2, 2], (64, 3)).astype(np.float32)
    allowed = random.integers(0, 2**32, (vocab + 31) // 32, np.uint32)
    params = [
        SampleParams(1, 1, 1.0),
        SampleParams(2, 2, 3.0, top_k=20),
        SampleParams(3, 3, 1.0, top_p=0.3),
        SampleParams(4, 4, 1.0, min_p=0.2),
        SampleParams(5, 5, 0.7, edit_tokens=edited, edits=edits, allowed=allowed),
    ]
    logits = ops.upload(random.normal(0, 2, (len(params), vocab)).astype(np.float32))
    same_logits = reference.upload(ops.download(logits))
    if ops.sample(logits, params).tokens() != reference.sample(same_logits, params).tokens():
        raise WrongKernel("sample gives other tokens")

    tokens, top = edited[: len(params)].tolist(), min(5, vocab)
    scores = ops.score(logits, tokens, top), reference.score(same_logits, tokens, top)
    for ours, theirs in zip(*scores, strict=True):
        if not (
            ours
            and theirs
            and (ours.rank, ours.top_tokens) == (theirs.rank, theirs.top_tokens)
            and np.allclose(
                [ours.logprob, *ours.top_logprobs],
                [theirs.logprob, *theirs.top_logprobs],
                atol=1e-3,
            )
        ):
            raise WrongKernel("score gives other logprobs")
