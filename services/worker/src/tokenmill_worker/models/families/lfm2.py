"""LFM2 and its mixture of experts, in which most layers mix with a gated short convolution."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields
from tokenmill_worker.models.families.hybrid_fields import layer_types
from tokenmill_worker.models.families.llama import NAMES, like_llama
from tokenmill_worker.models.mixers.attention import AttentionNames
from tokenmill_worker.models.mixers.short_conv import ShortConvSpec
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec, LayerSpec, MlpNames, WeightNames
from tokenmill_worker.ops.interface import Routing

_NAMES = replace(
    NAMES,
    final_norm="embedding_norm",
    mixer_norm="operator_norm",
    mlp_norm="ffn_norm",
    mlp=MlpNames(*(f"feed_forward.{name}" for name in ("w1", "w3", "w2"))),
    router="feed_forward.gate",
)
_EXPERTS = [
    MlpNames(*(f"feed_forward.experts.{{}}.{name}" for name in names))
    for names in (("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj"))
]
_ATTENTION = AttentionNames(
    output="self_attn.out_proj",
    query_and_key_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
)


def lfm2(config: Fields) -> DecoderSpec:
    width = config["intermediate_size"]
    if config["block_auto_adjust_ff_dim"]:
        width = 2 * width // 3
        if (factor := config["block_ffn_dim_multiplier"]) is not None:
            width = int(factor * width)
            width += -width % config["block_multiple_of"]
    return replace(_like_lfm2(config, "Lfm2ForCausalLM", _NAMES), mlp_width=width)


def lfm2_moe(config: Fields) -> DecoderSpec:
    bias = "feed_forward.expert_bias" if config["use_expert_bias"] else None
    names = replace(_NAMES, choice_bias=bias)
    spec = _like_lfm2(config, "Lfm2MoeForCausalLM", names)
    routing = Routing(
        config["num_experts_per_tok"],
        config["norm_topk_prob"],
        scoring="sigmoid",
        scale=config["routed_scaling_factor"],
        epsilon=1e-6,
    )
    return replace(
        spec,
        layouts=tuple(replace(names, expert=expert).under("model.") for expert in _EXPERTS),
        layer_specs=tuple(
            replace(layer, sparse=index >= config["num_dense_layers"])
            for index, layer in enumerate(spec.layer_specs)
        ),
        experts=ExpertsSpec(config["num_experts"], config["moe_intermediate_size"], routing),
    )


def _like_lfm2(config: Fields, architecture: str, names: WeightNames) -> DecoderSpec:
    kinds = layer_types(config["layer_types"], "conv", "full_attention")
    renamed = {**config, "rms_norm_eps": config["norm_eps"], "hidden_act": "silu"}
    spec = like_llama(renamed, architecture, [0] * len(kinds), names, _ATTENTION)
    conv = LayerSpec(ShortConvSpec(spec.width, config["conv_L_cache"], config["conv_bias"]))
    layers = zip(kinds, spec.layer_specs, strict=True)
    return replace(spec, layer_specs=tuple(conv if kind == "conv" else own for kind, own in layers))
