"""MiniMax-M2: Mixtral's experts with sigmoid routing, and query and key norms over all heads."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields, mtp_layers, refuse_set, require_value
from tokenmill_worker.models.families.llama import like_llama
from tokenmill_worker.models.families.mistral import MIXTRAL_LAYOUTS
from tokenmill_worker.models.mixers.attention import NORMED_ATTENTION
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec
from tokenmill_worker.ops.interface import Routing


def minimax_m2(config: Fields) -> DecoderSpec:
    refuse_set(config, "sliding_window")
    require_value(config, "scoring_func", "sigmoid")
    windows = [0] * config["num_hidden_layers"]
    spec = like_llama(
        config, "MiniMaxM2ForCausalLM", windows, attention=NORMED_ATTENTION, partial_rotary=True
    ).with_attention(lambda own: replace(own, norm_all_heads=True))
    layouts = (
        replace(
            names,
            choice_bias=names.router.removesuffix("gate") + "e_score_correction_bias",
            unused=(*names.unused, *mtp_layers(config, "num_mtp_modules")),
        )
        for names in MIXTRAL_LAYOUTS
    )
    routing = Routing(config["num_experts_per_tok"], normalized=True, scoring="sigmoid")
    return replace(
        spec,
        layouts=tuple(names.under("model.") for names in layouts),
        layer_specs=tuple(replace(layer, sparse=True) for layer in spec.layer_specs),
        experts=ExpertsSpec(config["num_local_experts"], spec.mlp_width, routing),
    )
