"""Qwen2 and 2.5, Qwen3, and Qwen3's mixture of experts."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields, refuse_set, windows
from tokenmill_worker.models.families.llama import (
    NAMES,
    like_llama,
    with_attention_bias,
)
from tokenmill_worker.models.mixers.attention import NORMED_ATTENTION
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec, MlpNames
from tokenmill_worker.ops.interface import Routing

EXPERT = MlpNames(*(f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down")))


def qwen2(config: Fields) -> DecoderSpec:
    spec = like_llama(config, "Qwen2ForCausalLM", windows(config))
    return spec.with_attention(lambda own: replace(own, bias=True))


def qwen3(config: Fields) -> DecoderSpec:
    spec = like_llama(config, "Qwen3ForCausalLM", windows(config), NAMES, NORMED_ATTENTION)
    return with_attention_bias(spec, config)


def qwen3_moe(config: Fields) -> DecoderSpec:
    if config["sliding_window"]:
        refuse_set(config, "layer_types")
    names = replace(NAMES, router="mlp.gate", expert=EXPERT)
    spec = like_llama(config, "Qwen3MoeForCausalLM", windows(config), names, NORMED_ATTENTION)
    count = config["num_local_experts"]
    routing = Routing(config["num_experts_per_tok"], config["norm_topk_prob"])
    step, dense = config["decoder_sparse_step"], config["mlp_only_layers"]
    spec = with_attention_bias(spec, config)
    return replace(
        spec,
        layer_specs=tuple(
            replace(layer, sparse=index not in dense and (index + 1) % step == 0)
            for index, layer in enumerate(spec.layer_specs)
        ),
        experts=ExpertsSpec(count, config["moe_intermediate_size"], routing) if count else None,
    )
