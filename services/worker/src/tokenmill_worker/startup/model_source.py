"""From a model's files to its description, and to a way of loading any shard of it."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill_config import Config, ConfigError, ParallelConfig, digest, replace
from tokenmill_hub.model_files import draft_model, locate
from tokenmill_protocol.messages import LoraFacts
from tokenmill_worker.host import Memory
from tokenmill_worker.lora.adapters import Adapters
from tokenmill_worker.models.decoder import Network
from tokenmill_worker.models.describe import describe, needs_transformers
from tokenmill_worker.models.hf_config import read_config_json
from tokenmill_worker.models.loader import load_decoder
from tokenmill_worker.models.lora_targets import foreign_lora_facts, lora_facts
from tokenmill_worker.models.shard import Shard, cut_shards
from tokenmill_worker.models.spec import DecoderSpec
from tokenmill_worker.models.weight_plan import open_quantizer, open_weights, take_scheme
from tokenmill_worker.ops.interface import Ops
from tokenmill_worker.startup.placement import Draft
from tokenmill_worker.weights.checkpoint import Checkpoint, RandomWeights, Safetensors

if TYPE_CHECKING:
    from tokenmill_worker.models.collectives import Links

_log = logging.getLogger(__name__)

# Models with one tokenizer may round its size up differently.
_MOST_VOCAB_PADDING = 1024

Load = Callable[[Ops[Any], "Links[Any] | None", Adapters[Any] | None], Network[Any]]


class OpenModel(NamedTuple):
    config: Config
    """As this model has to run."""
    spec: DecoderSpec
    digest: str
    """Of how the weights are run. Which they are, dummy ones too, is for `ResolvedModel` to say."""
    quantization: str | None
    lora: LoraFacts | None
    prepare: Callable[[Shard], tuple[Shard, Load]]
    """The shard comes back knowing how its weights will be packed."""


def open_model(config: Config, memory: Memory) -> OpenModel:
    folder, written = _find(config)
    if needs_transformers(config.model, written):
        return _open_foreign(config, folder, written, memory)
    return _open_native(config, folder, written)


def open_draft(config: Config, target: DecoderSpec, ops: Ops[Any]) -> tuple[Draft | None, int]:
    """With the number of tokens that both models have."""
    speculation = config.scheduler.speculative_config
    if not speculation or not speculation.draft_model:
        return None, target.vocab_size
    config = replace(config, model=draft_model(config))
    folder, written = _find(config)
    if not take_scheme(dict(written)):
        config = replace(config, model={"quantization": speculation.quantization})
    opened = _open_native(config, folder, written)
    vocab_size = opened.spec.vocab_size
    if abs(vocab_size - target.vocab_size) > _MOST_VOCAB_PADDING:
        raise ConfigError(
            f"The draft model has {vocab_size} tokens and the model {target.vocab_size}, so "
            "their tokenizers differ. Give --speculative-config a model of the same family."
        )
    whole, load = opened.prepare(*cut_shards(opened.spec, ParallelConfig()))
    return Draft(whole.spec, partial(load, ops, None, None)), min(vocab_size, target.vocab_size)


def _open_native(config: Config, folder: Path, written: dict[str, Any]) -> OpenModel:
    declared = take_scheme(written)
    spec = describe(written, config.model.max_model_len)
    checkpoint = _open_checkpoint(config, folder)
    quantizer = open_quantizer(config, declared, checkpoint)

    def prepare(shard: Shard) -> tuple[Shard, Load]:
        shard, weights = open_weights(shard, checkpoint, quantizer, config.model.dtype)
        return shard, partial(load_decoder, shard, weights)

    scheme = quantizer and quantizer.source.scheme
    identity = digest([config.model, repr(spec), scheme])
    name = quantizer.source.name if quantizer else None
    lora = lora_facts(config.lora, spec) if config.lora.enable_lora else None
    return OpenModel(config, spec, identity, name, lora, prepare)


def _open_foreign(
    config: Config, folder: Path, written: dict[str, Any], memory: Memory
) -> OpenModel:
    # These import torch and transformers.
    from tokenmill_worker.models.transformers.matrices import Matrices
    from tokenmill_worker.models.transformers.paged import load_paged
    from tokenmill_worker.models.transformers.pretrained import open_pretrained
    from tokenmill_worker.models.transformers.probe import adaptable_parts, survey
    from tokenmill_worker.models.transformers.split_model import Halves

    declared, checkpoint = take_scheme(written), _open_checkpoint(config, folder)
    quantizer = open_quantizer(config, declared, checkpoint)
    model, stood_in = open_pretrained(config.model, folder, written, memory, checkpoint, quantizer)
    halves = Halves(model)
    spec = survey(halves, config.model.max_model_len)
    parts = adaptable_parts(halves, spec.layers) if config.lora.enable_lora else []
    lora = foreign_lora_facts(config.lora, parts) if config.lora.enable_lora else None
    adaptable = {part.module for part in parts}
    matrices = Matrices(model, spec, checkpoint, quantizer, stood_in, adaptable, config.model.dtype)
    _log.warning(
        "%s runs through transformers' own layers, on paged attention. That is slower than the "
        "native decoder, and its answers are not promised to repeat bit for bit.",
        spec.architecture,
    )

    def prepare(shard: Shard) -> tuple[Shard, Load]:
        shard = matrices.plan(shard)
        return shard, partial(load_paged, config, halves, matrices, shard)

    identity = digest([config.model, written, declared])
    name = quantizer.source.name if quantizer else None
    config = replace(config, device={"enforce_eager": True})
    return OpenModel(config, spec, identity, name, lora, prepare)


def _find(config: Config) -> tuple[Path, dict[str, Any]]:
    folder = locate(config.model, weights=True)
    return folder, read_config_json(folder, config.model.hf_overrides)


def _open_checkpoint(config: Config, folder: Path) -> Checkpoint:
    dummy = config.model.load_format == "dummy"
    return RandomWeights(config.model.seed or 0) if dummy else Safetensors(folder)
