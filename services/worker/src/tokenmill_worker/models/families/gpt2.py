"""GPT-2."""

from tokenmill_worker.models.config_fields import Fields, activation, eos_token_ids
from tokenmill_worker.models.mixers.attention import AttentionNames, AttentionSpec
from tokenmill_worker.models.rotary import Rotary
from tokenmill_worker.models.spec import DecoderSpec, LayerSpec, MlpNames, WeightNames
from tokenmill_worker.ops.interface import Heads

_NAMES = WeightNames(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    output="lm_head",
    layer="h.{}.",
    mixer_norm="ln_1",
    mlp_norm="ln_2",
    mlp=MlpNames(None, "mlp.c_fc", "mlp.c_proj"),
    transposed=True,
    unused=("*.attn.bias", "*.attn.masked_bias"),  # The causal mask.
)
_ATTENTION = AttentionNames("attn.c_attn", "attn.c_attn", "attn.c_attn", "attn.c_proj")


def gpt2(config: Fields) -> DecoderSpec:
    width, heads = config["n_embd"], config["n_head"]
    dim, by_layer = width // heads, config["scale_attn_by_inverse_layer_idx"]
    scale = dim**-0.5 if config["scale_attn_weights"] else 1.0

    def layer(index: int) -> LayerSpec:
        own = Heads(heads, heads, dim, scale * (1 / (index + 1) if by_layer else 1.0))
        return LayerSpec(AttentionSpec(own, Rotary(), _ATTENTION, bias=True, output_bias=True))

    return DecoderSpec(
        architecture="GPT2LMHeadModel",
        layouts=(_NAMES.under("transformer."), _NAMES),
        vocab_size=config["vocab_size"],
        width=width,
        mlp_width=config["n_inner"] or 4 * width,
        layer_specs=tuple(map(layer, range(config["n_layer"]))),
        max_positions=config["n_positions"],
        norm_epsilon=config["layer_norm_epsilon"],
        tied_output=config["tie_word_embeddings"],
        eos_token_ids=eos_token_ids(config),
        activation=activation(config["activation_function"]),
        norm="layer",
        mlp_bias=True,
    )
