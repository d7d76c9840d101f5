"""Putting the weights and the KV cache into memory, and recording the step that uses them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenmill_config import Config
from tokenmill_worker.host import Memory
from tokenmill_worker.models.decoder import Decoder, Network
from tokenmill_worker.models.loader import allocate_attention
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.models.spec import DecoderSpec
from tokenmill_worker.ops.cuda.bounds import StepBounds
from tokenmill_worker.ops.interface import Batch, Draw, Ints, Ops, eager
from tokenmill_worker.startup.backend import Backend
from tokenmill_worker.startup.memory_plan import (
    SMALLER_SHARD,
    SMALLER_STEPS,
    MemoryPlan,
    plan_gpu_memory,
    plan_memory,
    plan_trial,
)


class Model(NamedTuple):
    forward: Callable[[Batch[Ints]], Any]
    logits: Callable[[Any], Any] | None
    plan: MemoryPlan
    draft: "Model | None" = None
    fill_cache: Callable[[Batch[Ints]], Any] | None = None
    """A cheaper `forward`, for a step from which no logits are taken."""
    unrecorded: Callable[[Batch[Ints]], Any] | None = None
    """A slower `forward` with the same bits, which may make other calls for each batch."""


class Draft(NamedTuple):
    spec: DecoderSpec
    load: Callable[[], Network[Any]]


def place_model(
    config: Config,
    shard: Shard,
    backend: Backend,
    load: Callable[[], Network[Any]],
    host: Memory,
    agree: Callable[[MemoryPlan], MemoryPlan] = lambda plan: plan,
    draft: Draft | None = None,
) -> Model:
    ops, gpu = backend
    spec = replace(shard.spec, draft=draft.spec if draft else None)
    assemble = partial(_assemble_all, config, spec, ops)
    loads = [load, draft.load] if draft else [load]
    if gpu is None:
        plan = agree(plan_memory(config, spec, ops, host))
        return assemble([load() for load in loads], plan)

    from tokenmill_worker.startup.gpu_memory import explain_out_of_memory, least_free, measure

    before = measure(gpu)
    trial = plan_trial(config, spec, ops, before)
    with explain_out_of_memory("load the model", f"{SMALLER_SHARD}, or free more memory"):
        decoders = [load() for load in loads]
    with explain_out_of_memory(f"run a step of {trial.max_step_tokens} tokens", SMALLER_STEPS):
        free = least_free(
            gpu, lambda: _rehearse(assemble(decoders, trial), ops, config.cache.block_size)
        )
    plan = agree(plan_gpu_memory(config, spec, ops, before, before.free - free))
    sized = config.cache.kv_cache_memory_bytes
    flag = "kv-cache-memory-bytes" if sized else "gpu-memory-utilization"
    with explain_out_of_memory("hold the KV cache", f"Lower --{flag}"):
        model = _guarded(assemble(decoders, plan), shard.whole, config)
    if draft and model.draft:
        return model._replace(draft=_guarded(model.draft, draft.spec, config))
    return model


def _guarded(model: Model, whole: DecoderSpec, config: Config) -> Model:
    plan, block_size = model.plan, config.cache.block_size
    bounds = StepBounds(whole.vocab_size, plan.max_model_len, plan.num_blocks, block_size)
    unrecorded = model.unrecorded and bounds.guard(model.unrecorded)
    return model._replace(forward=bounds.guard(model.forward), unrecorded=unrecorded)


def _assemble_all(
    config: Config, spec: DecoderSpec, ops: Ops[Any], decoders: list[Network[Any]], plan: MemoryPlan
) -> Model:
    model = _assemble(config, spec, ops, decoders[0], plan)
    if not spec.draft:
        return model
    smaller = replace(
        plan,
        max_model_len=min(plan.max_model_len, spec.draft.max_positions),
        max_step_tokens=min(plan.max_step_tokens, ops.step_tokens // 2),
    )
    return model._replace(draft=_assemble(config, spec.draft, ops, decoders[1], smaller))


def _assemble(
    config: Config, spec: DecoderSpec, ops: Ops[Any], decoder: Network[Any], plan: MemoryPlan
) -> Model:
    block_size = config.cache.block_size
    attention = allocate_attention(spec, ops, plan.max_model_len, plan.num_blocks, block_size)
    forward = partial(decoder.forward, attention)
    if config.device.enforce_eager:
        return Model(eager(ops, forward), decoder.logits, plan)
    sequences = min(config.scheduler.max_num_seqs, plan.max_step_tokens)
    tables = sequences * math.ceil(plan.max_model_len / block_size)
    record = partial(ops.record, max_rows=plan.max_step_tokens, max_blocks=tables)
    model = Model(record(forward), decoder.logits, plan, unrecorded=eager(ops, forward))
    # On a GPU a second recording would double the graphs, and other ranks could not follow it.
    on_cpu = ops.kernel_path.startswith("cpu") and config.parallel.world_size == 1
    if on_cpu and isinstance(decoder, Decoder):
        return model._replace(fill_cache=record(partial(decoder.forward, attention, outputs=False)))
    return model


def _rehearse(model: Model, ops: Ops[Any], block_size: int) -> Model:
    """The step that takes the most memory, with every row in the one block."""
    zeros = np.zeros(model.plan.max_step_tokens, np.int32)
    positions = np.arange(len(zeros), dtype=np.int32) % min(block_size, model.plan.max_model_len)
    hidden = model.forward(Batch(zeros, positions, zeros, zeros[:1]))
    if model.logits:
        rows = range(min(ops.logit_rows, len(zeros)))[::-1]
        # Taken again, as they are when some grammars are late.
        logits = model.logits(ops.take(hidden, rows))
        ops.sample(ops.take(logits, rows), [Draw(0, 0, 0.0)] * len(rows)).tokens()
    return model
