"""SmolLM3: a Llama in which some layers have no rotary embedding."""

from dataclasses import replace

from tokenmill_config import ConfigError
from tokenmill_worker.models.config_fields import CHECK_CONFIG, Fields, windows
from tokenmill_worker.models.families.llama import like_llama, with_attention_bias
from tokenmill_worker.models.rotary import Rotary
from tokenmill_worker.models.spec import DecoderSpec, LayerSpec


def smollm3(config: Fields) -> DecoderSpec:
    spec = with_attention_bias(like_llama(config, "SmolLM3ForCausalLM", windows(config)), config)
    rotated = config["no_rope_layers"]  # Despite its name, 1 marks a layer that has the embedding.
    if len(rotated) < spec.layers:
        raise ConfigError(f"no_rope_layers needs a value for each layer. {CHECK_CONFIG}")
    layers = (
        LayerSpec(own if rotated[index] else replace(own, rotary=Rotary()))
        for index, own in enumerate(spec.attention)
    )
    return replace(spec, layer_specs=tuple(layers), mlp_bias=config["mlp_bias"])
