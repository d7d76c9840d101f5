"""The dense GLM-4 and GLM-Z1."""

from dataclasses import replace

from tokenmill_worker.models.config_fields import Fields
from tokenmill_worker.models.families.llama import NAMES, like_llama
from tokenmill_worker.models.spec import DecoderSpec, MlpNames

_NAMES = replace(
    NAMES,
    mlp=MlpNames("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj"),
    output_norms=("post_self_attn_layernorm", "post_mlp_layernorm"),
)


def glm4(config: Fields) -> DecoderSpec:
    windows, biased = [0] * config["num_hidden_layers"], config["attention_bias"]
    spec = like_llama(config, "Glm4ForCausalLM", windows, _NAMES, partial_rotary=True)
    return spec.with_attention(
        lambda own: replace(own, heads=replace(own.heads, interleaved=True), bias=biased)
    )
