"""Mistral, and its mixture of experts, Mixtral."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields, refuse_set, windows
from tokenmill_worker.models.families.llama import NAMES, like_llama
from tokenmill_worker.models.families.qwen import EXPERT
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec, MlpNames
from tokenmill_worker.ops.interface import Routing

MIXTRAL_LAYOUTS = (
    replace(
        NAMES,
        router="block_sparse_moe.gate",
        expert=MlpNames(*(f"block_sparse_moe.experts.{{}}.{name}" for name in ("w1", "w3", "w2"))),
    ),
    replace(NAMES, router="mlp.gate", expert=EXPERT),
)


def mistral(config: Fields) -> DecoderSpec:
    refuse_set(config, "llama_4_scaling")  # vLLM applies it, and transformers does not.
    return like_llama(config, "MistralForCausalLM", windows(config))


def mixtral(config: Fields) -> DecoderSpec:
    refuse_set(config, "layer_types")
    spec = like_llama(config, "MixtralForCausalLM", windows(config))
    routing = Routing(config["num_experts_per_tok"], normalized=True)
    return replace(
        spec,
        layouts=tuple(names.under("model.") for names in MIXTRAL_LAYOUTS),
        layer_specs=tuple(replace(layer, sparse=True) for layer in spec.layer_specs),
        experts=ExpertsSpec(config["num_local_experts"], spec.mlp_width, routing),
    )
