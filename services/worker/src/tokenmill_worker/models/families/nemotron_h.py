"""Nemotron-H and Nemotron 3. Each layer is one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from tokenmill_config import ConfigError
from tokenmill_worker.models.config_fields import (
    CHECK_CONFIG,
    Fields,
    activation,
    eos_token_ids,
    grouped_routing,
    refuse_set,
)
from tokenmill_worker.models.families.hybrid_fields import layer_types, require_silu, time_steps
from tokenmill_worker.models.missing_option import MissingOption
from tokenmill_worker.models.mixers.attention import AttentionNames, AttentionSpec
from tokenmill_worker.models.mixers.mamba2 import Mamba2Spec
from tokenmill_worker.models.rotary import Rotary
from tokenmill_worker.models.spec import DecoderSpec, ExpertsSpec, LayerSpec, MlpNames, WeightNames
from tokenmill_worker.ops.interface import Heads
from tokenmill_worker.ops.mamba import ScanHeads


def _mlp(module: str) -> MlpNames:
    return MlpNames(None, f"{module}.up_proj", f"{module}.down_proj")


_NAMES = WeightNames(
    embedding="embeddings",
    final_norm="norm_f",
    output="lm_head",
    layer="layers.{}.",
    mixer_norm="norm",
    mlp_norm="norm",
    mlp=_mlp("mixer"),
    router="mixer.gate",
    choice_bias="mixer.gate.e_score_correction_bias",
    expert=_mlp("mixer.experts.{}"),
    shared_expert=_mlp("mixer.shared_experts"),
    expert_latent=("mixer.fc1_latent_proj", "mixer.fc2_latent_proj"),
    unused=("mtp.*",),
)
_ATTENTION = AttentionNames("mixer.q_proj", "mixer.k_proj", "mixer.v_proj", "mixer.o_proj")


def nemotron_h(config: Fields) -> DecoderSpec:
    refuse_set(config, "attention_bias", "sliding_window")
    require_silu(config, "mamba_hidden_act")
    dim = config["head_dim"]
    heads = Heads(config["num_attention_heads"], config["num_key_value_heads"], dim, dim**-0.5)
    sizes = "mamba_num_heads", "n_groups", "mamba_head_dim", "ssm_state_size"
    mamba = Mamba2Spec(
        "mixer",
        ScanHeads(*(config[key] for key in sizes)),
        taps=config["conv_kernel"],
        conv_bias=config["use_conv_bias"],
        bias=config["use_bias"],
        time_steps=time_steps(config),
    )
    layers = {
        "linear_attention": LayerSpec(mamba, feed_forward=False),
        "full_attention": LayerSpec(AttentionSpec(heads, Rotary(), _ATTENTION), feed_forward=False),
        "mlp": LayerSpec(None),
        "moe": LayerSpec(None, sparse=True),
    }
    kinds = layer_types(config["layers_block_type"], *layers)
    spec = DecoderSpec(
        architecture="NemotronHForCausalLM",
        layouts=(_NAMES.under("backbone."), _NAMES.under("model.")),
        vocab_size=config["vocab_size"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        layer_specs=tuple(layers[kind] for kind in kinds),
        max_positions=config["max_position_embeddings"],
        norm_epsilon=config["layer_norm_epsilon"],
        tied_output=config["tie_word_embeddings"],
        eos_token_ids=eos_token_ids(config),
        activation=activation(config["mlp_hidden_act"]),
        mlp_bias=config["mlp_bias"],
    )
    return replace(spec, experts=_experts(config)) if "moe" in kinds else spec


def _experts(config: Fields) -> ExpertsSpec:
    # The shared expert would have biases, and the others none.
    refuse_set(config, "mlp_bias", error=MissingOption)
    if config["moe_latent_size"] is not None and config["moe_latent_size"] < 1:
        raise ConfigError(f"moe_latent_size must be positive. {CHECK_CONFIG}")
    return ExpertsSpec(
        config["n_routed_experts"],
        config["moe_intermediate_size"],
        grouped_routing(config),
        shared_width=config["moe_shared_expert_intermediate_size"],
        latent_width=config["moe_latent_size"] or 0,
    )
