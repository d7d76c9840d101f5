"""From a configuration to a runner that is ready for steps."""

from functools import partial
from typing import TYPE_CHECKING, Any

from tokenmill_config import Config, ConfigError, digest
from tokenmill_hub.hf.tokenizer import resolve_tokenizer
from tokenmill_hub.model_files import locate_tokenizer, tokenizer_origin
from tokenmill_protocol.messages import ModelFacts
from tokenmill_worker.distributed.world import World
from tokenmill_worker.host import usable_memory
from tokenmill_worker.lora.adapters import Adapters
from tokenmill_worker.models.shard import Shard, cut_shards
from tokenmill_worker.ops.interface import Ops
from tokenmill_worker.sampling.grammar import Grammars
from tokenmill_worker.startup.backend import Backend, open_backend
from tokenmill_worker.startup.memory_plan import MemoryPlan, step_tokens
from tokenmill_worker.startup.model_source import OpenModel, open_draft, open_model
from tokenmill_worker.startup.placement import Model, place_model
from tokenmill_worker.startup.sharing import agree_on, claim_cores, share_of
from tokenmill_worker.startup.speculation import start_speculator
from tokenmill_worker.step.runner import Runner

if TYPE_CHECKING:
    from tokenmill_worker.step.follower import Follower


def start_runner(config: Config) -> tuple[Runner[Any], ModelFacts]:
    """A worker that holds the whole model."""
    tokenizer = _read_tokenizer(config)
    memory = usable_memory()
    config, spec, *_ = opened = open_model(config, memory)
    shard, load = opened.prepare(*cut_shards(spec, config.parallel))
    ops, _ = backend = open_backend(config, shard)
    adapters = _open_adapters(opened, shard, ops)
    load_whole = partial(load, ops, None, adapters)
    draft, shared_vocab = open_draft(config, spec, ops)
    model = place_model(config, shard, backend, load_whole, memory, draft=draft)
    model = _with_adapters(model, backend, adapters)
    forward, logits, plan, *_ = model
    assert logits, "The only stage is the last."
    facts = _facts(config, opened, ops, plan, [ops.kernel_path], adapters)
    speculator = start_speculator(config, ops, model, shared_vocab)
    grammars = _grammars(config, tokenizer, facts)
    runner = Runner(
        ops,
        forward,
        logits,
        spec.vocab_size,
        grammars,
        speculator,
        adapters=adapters,
        fill_cache=model.fill_cache,
    )
    return runner, facts


def start_rank(config: Config, world: World) -> tuple["Runner[Any] | Follower[Any]", ModelFacts]:
    """One worker of several. All must call this together."""
    # These import torch, which takes seconds.
    from tokenmill_worker.distributed.gloo import GlooCommunicator
    from tokenmill_worker.models.collectives import Links
    from tokenmill_worker.step.follower import Follower, announce

    tokenizer = _read_tokenizer(config)
    # No rank loads before all have measured, since they have yet to compare their models.
    host = usable_memory()
    config, spec, *_ = opened = open_model(config, host)
    shards = cut_shards(spec, config.parallel)
    shard, load = opened.prepare(shards[world.rank])
    ops, gpu = backend = open_backend(claim_cores(config, world), shard, world.local_rank)
    kinds = world.gather("model", digest([opened.digest, type(ops).__name__, ops.dtype]))
    if len(set(kinds)) > 1:
        raise ConfigError(
            "The workers differ in their model files or their backend. Give every machine the "
            f"same files in {config.model.model}, and set --backend."
        )
    if gpu and (gpus := len(set(world.gather("gpu", gpu.chip.uuid)))) < len(shards):
        raise ConfigError(
            f"Each of the {len(shards)} workers needs a GPU of its own, but they have {gpus}. "
            "Lower --tensor-parallel-size or --pipeline-parallel-size, or use --backend cpu."
        )
    everyone = GlooCommunicator(world, "everyone", range(len(shards)))
    links = Links(world, shards, ops)
    memory = share_of(host, world, shards)
    adapters = _open_adapters(opened, shard, ops)
    load_own = partial(load, ops, links, adapters)
    agree = partial(agree_on, world=world)
    leader = len(shards) - config.parallel.tensor_parallel_size
    draft, shared_vocab = open_draft(config, spec, ops) if world.rank == leader else (None, 0)
    model = place_model(config, shard, backend, load_own, memory, agree, draft)
    model = _with_adapters(model, backend, adapters)
    forward, logits, plan, *_ = model
    facts = _facts(config, opened, ops, plan, world.gather("kernels", ops.kernel_path), adapters)
    speculator = start_speculator(config, ops, model, shared_vocab)
    longest_draft = config.scheduler.longest_draft
    if logits and world.rank == leader:
        grammars = _grammars(config, tokenizer, facts)
        tell = partial(announce, everyone, links, longest_draft)
        runner = Runner(ops, forward, logits, spec.vocab_size, grammars, speculator, tell, adapters)
        return runner, facts
    return Follower(ops, forward, logits, links, everyone, leader, longest_draft, adapters), facts


def _with_adapters(model: Model, backend: Backend, adapters: Adapters[Any] | None) -> Model:
    if not adapters:
        return model
    adapters.allow(model.plan.spare_bytes, on_host=backend.gpu is None)
    if not (unrecorded := model.unrecorded):
        return model
    fill_cache = model.fill_cache and adapters.forward(model.fill_cache, unrecorded)
    forward = adapters.forward(model.forward, unrecorded)
    return model._replace(forward=forward, fill_cache=fill_cache)


def _open_adapters(opened: OpenModel, shard: Shard, ops: Ops[Any]) -> Adapters[Any] | None:
    if not opened.lora:
        return None
    return Adapters(opened.lora, ops, step_tokens(opened.config, shard.spec, ops))


def _read_tokenizer(config: Config) -> str | ConfigError:
    """Read before the model, so that a first start's one subprocess also reads config.json.

    Only grammars need the tokenizer, so only they fail without one.
    """
    try:
        folder, trusted = locate_tokenizer(config.model), config.model.trust_remote_code
        hub_name = tokenizer_origin(config.model)
        return resolve_tokenizer(folder, hub_name=hub_name, trust_remote_code=trusted).backend_json
    except ConfigError as error:
        return error


def _grammars(config: Config, tokenizer: str | ConfigError, facts: ModelFacts) -> Grammars:
    grammars = Grammars(tokenizer, facts.vocab_size)
    if config.scheduler.preload_grammars:
        grammars.preload()
    return grammars


def _facts(
    config: Config,
    opened: OpenModel,
    ops: Ops[Any],
    plan: MemoryPlan,
    kernel_paths: list[str],
    adapters: Adapters[Any] | None,
) -> ModelFacts:
    spec = opened.spec
    backend = f"{ops.kernel_path}, {ops.threads} thread{'s' if ops.threads > 1 else ''}"
    if len(kernel_paths) > 1:
        backend += f" in each of {len(kernel_paths)} workers"
    return ModelFacts(
        fingerprint=digest(
            [opened.digest, kernel_paths, ops.dtype, config.parallel.tensor_parallel_size]
        ),
        architecture=spec.architecture,
        vocab_size=spec.vocab_size,
        max_model_len=plan.max_model_len,
        eos_token_ids=[token for token in spec.eos_token_ids if 0 <= token < spec.vocab_size],
        block_size=config.cache.block_size,
        num_blocks=plan.num_blocks,
        max_step_tokens=plan.max_step_tokens,
        dtype=opened.quantization or ops.dtype,
        backend=backend,
        weight_bytes=plan.weight_bytes,
        kv_bytes=plan.kv_bytes,
        lora=adapters.facts if adapters else None,
    )
