"""GPT-2."""

from tokenmill_worker.models.config_fields import Fields, activation, eos_token_ids
from tokenmill_worker.models.rotary import Rotary
from tokenmill_worker.models.spec import DecoderSpec, LayerSpec, MlpNames, WeightNames
from tokenmill_worker.ops.interface import Heads

_NAMES = WeightNames(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    output="lm_head",
    layer="h.{}.",
    attention_norm="ln_1",
    query="attn.c_attn",
    key="attn.c_attn",
    value="attn.c_attn",
    attention_output="attn.c_proj",
    mlp_norm="ln_2",
    mlp=MlpNames(None, "mlp.c_fc", "mlp.c_proj"),
    transposed=True,
    unused=("*.attn.bias", "*.attn.masked_bias"),  # The causal mask.
)


def gpt2(config: Fields) -> DecoderSpec:
    width, heads = config["n_embd"], config["n_head"]
    dim, by_layer = width // heads, config["scale_attn_by_inverse_layer_idx"]
    return DecoderSpec(
        architecture="GPT2LMHeadModel",
        layouts=(_NAMES.under("transformer."), _NAMES),
        vocab_size=config["vocab_size"],
        width=width,
        mlp_width=config["n_inner"] or 4 * width,
        layer_specs=tuple(
            LayerSpec(Rotary(), score_factor=1 / (index + 1) if by_layer else 1.0)
            for index in range(config["n_layer"])
        ),
        heads=Heads(heads, heads, dim, dim**-0.5 if config["scale_attn_weights"] else 1.0),
        max_positions=config["n_positions"],
        norm_epsilon=config["layer_norm_epsilon"],
        tied_output=config["tie_word_embeddings"],
        eos_token_ids=eos_token_ids(config),
        activation=activation(config["activation_function"]),
        norm="layer",
        attention_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
    )
