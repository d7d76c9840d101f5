"""GLM-4.5 to 4.7, mixtures of experts that route as DeepSeek-V3 does."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields, grouped_routing, mtp_layers, refuse_set
from tokenmill_worker.models.families.llama import NAMES, like_llama
from tokenmill_worker.models.families.qwen import EXPERT
from tokenmill_worker.models.mixers.attention import ATTENTION, NORMED_ATTENTION
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec, MlpNames

_NAMES = replace(
    NAMES,
    router="mlp.gate",
    expert=EXPERT,
    choice_bias="mlp.gate.e_score_correction_bias",
    shared_expert=MlpNames(*(f"mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down"))),
)


def glm4_moe(config: Fields) -> DecoderSpec:
    refuse_set(config, "sliding_window")
    layers, width = config["num_hidden_layers"], config["moe_intermediate_size"]
    names = replace(_NAMES, unused=(*NAMES.unused, *mtp_layers(config, "num_nextn_predict_layers")))
    attention = NORMED_ATTENTION if config["use_qk_norm"] else ATTENTION
    spec = like_llama(
        config, "Glm4MoeForCausalLM", [0] * layers, names, attention, partial_rotary=True
    ).with_attention(lambda own: replace(own, bias=config["attention_bias"]))
    shared_width = width * config["n_shared_experts"]
    return replace(
        spec,
        layer_specs=tuple(
            replace(layer, sparse=index >= config["first_k_dense_replace"])
            for index, layer in enumerate(spec.layer_specs)
        ),
        experts=ExpertsSpec(
            config["n_routed_experts"], width, grouped_routing(config), shared_width
        ),
    )
