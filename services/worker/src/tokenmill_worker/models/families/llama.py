"""Llama 2 and 3, SmolLM and TinyLlama, and what the families that descend from them share."""

from collections.abc import Sequence
from dataclasses import replace

from tokenmill_config import ConfigError
from tokenmill_worker.models.config_fields import Fields, activation, eos_token_ids, refuse_set
from tokenmill_worker.models.mixers.attention import ATTENTION, AttentionNames, AttentionSpec
from tokenmill_worker.models.rotary import read_rotary
from tokenmill_worker.models.spec import DecoderSpec, LayerSpec, MlpNames, WeightNames
from tokenmill_worker.ops.interface import Heads

NAMES = WeightNames(
    embedding="embed_tokens",
    final_norm="norm",
    output="lm_head",
    layer="layers.{}.",
    mixer_norm="input_layernorm",
    mlp_norm="post_attention_layernorm",
    mlp=MlpNames("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
)


def llama(config: Fields) -> DecoderSpec:
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        refuse_set(config, "layer_types")  # vLLM applies them, and transformers does not.
    spec = like_llama(config, "LlamaForCausalLM", [0] * config["num_hidden_layers"])
    return replace(with_attention_bias(spec, config), mlp_bias=config["mlp_bias"])


def like_llama(
    config: Fields,
    architecture: str,
    windows: Sequence[int],
    names: WeightNames = NAMES,
    attention: AttentionNames = ATTENTION,
    *,
    partial_rotary: bool = False,
) -> DecoderSpec:
    """Read the fields that Llama's descendants share. `windows` has each layer's window, or 0."""
    queries, positions = config["num_attention_heads"], config["max_position_embeddings"]
    dim = config.get("head_dim") or config["hidden_size"] // queries
    rope = config["rope_parameters"]
    # There is either one set of rope parameters for all layers, or one for each type of layer.
    ropes = [rope.get("sliding_attention" if w else "full_attention", rope) for w in windows]
    if not partial_rotary and any(own.get("partial_rotary_factor", 1) != 1 for own in ropes):
        raise ConfigError(f"partial_rotary_factor is not supported for {architecture}.")
    rotaries = [read_rotary(own, dim, positions) for own in ropes]
    longest = max([positions, *(rotary.context for rotary in rotaries)])
    if chunks := config.get("dual_chunk_attention_config"):  # Plain attention in its first chunk.
        longest = min(longest, chunks["chunk_size"] - chunks["local_size"])
    heads = Heads(queries, config["num_key_value_heads"], dim, dim**-0.5)
    return DecoderSpec(
        architecture=architecture,
        layouts=(names.under("model."),),
        vocab_size=config["vocab_size"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        layer_specs=tuple(
            LayerSpec(AttentionSpec(replace(heads, window=window), rotary, attention))
            for window, rotary in zip(windows, rotaries, strict=True)
        ),
        max_positions=longest,
        norm_epsilon=config["rms_norm_eps"],
        tied_output=config["tie_word_embeddings"],
        eos_token_ids=eos_token_ids(config),
        activation=activation(config["hidden_act"]),
    )


def with_attention_bias(spec: DecoderSpec, config: Fields) -> DecoderSpec:
    biased = config["attention_bias"]
    return spec.with_attention(lambda own: replace(own, bias=biased, output_bias=biased))
