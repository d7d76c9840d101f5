"""Finding out what a model asks of attention, by running it, and refusing what is not supported."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenmill_config import ConfigError
from tokenmill_worker.models.config_fields import Fields, eos_token_ids
from tokenmill_worker.models.mixers.attention import AttentionSpec
from tokenmill_worker.models.rotary import Rotary
from tokenmill_worker.models.spec import DecoderSpec, LayerSpec
from tokenmill_worker.models.transformers.pretrained import explained
from tokenmill_worker.models.transformers.sharding import count_parameters, divisible, find_layers
from tokenmill_worker.models.transformers.split_model import Call, Mask, SplitModel
from tokenmill_worker.ops.interface import Heads

_UNDERSTOOD = {"scaling", "softcap", "sliding_window", "is_causal", "dropout"}
# Models hand these down to every layer, and attention has no use for them.
_IGNORED = {"position_ids", "cache_position", "position_embeddings", "use_cache", "return_dict"}
_KNOWN_AS = {"s_aux": "attention sinks", "alibi": "ALiBi", "position_bias": "a bias on its scores"}


@dataclass(frozen=True)
class _TransformersLayer(LayerSpec):
    parameters: int = 0
    """The number of weights that every rank of its stage holds."""
    head_parameters: int = 0
    """The number of further weights for each attention head that a rank has."""


@dataclass(frozen=True)
class TransformersSpec(DecoderSpec):
    """Enough to plan memory and attention. Its layers are the model's calls of attention."""

    layer_specs: tuple[_TransformersLayer, ...]
    outer_parameters: int = 0

    @property
    def parameters(self) -> int:
        queries = self.attention[0].own_heads.queries
        return self.outer_parameters + sum(
            own.parameters + own.head_parameters * queries for own in self.layer_specs
        )


def probe_spec(split: SplitModel, max_model_len: int | None) -> TransformersSpec:
    model, name = split.model, type(split.model).__name__
    text = model.config.get_text_config()
    with explained(f"{name} does not run on transformers' attention interface alone"):
        hidden, calls = run_without_attention(split, [0, 1, 2])
        if not calls:
            raise ConfigError(
                f"{name} does not use transformers' attention interface, as with state-space "
                "models and those with ALiBi. It is not supported."
            )
        positions = _positions(text, max_model_len)
        asked = [_heads(call, min(max_model_len or positions, positions)) for call in calls]
        _check_isolation(split)
        vocab_size = split.logits(hidden).shape[1]
    heads = replace(asked[0], dim=max(own.dim for own in asked), window=0, scale=1.0)
    if any(replace(own, dim=heads.dim, window=0, scale=1.0) != heads for own in asked):
        raise ConfigError(f"The layers of {name} differ in their heads or caps: not supported.")
    mlp_width = getattr(text, "intermediate_size", None)
    layers = find_layers(model, len(asked))

    def layer_spec(index: int, own: Heads) -> _TransformersLayer:
        layer = layers[index : index + 1]
        divided = count_parameters(divisible(layer, heads.queries))
        counts = count_parameters(layer) - divided, divided // heads.queries
        mixer = AttentionSpec(replace(own, dim=heads.dim), Rotary())
        return _TransformersLayer(mixer, False, *counts)

    return TransformersSpec(
        architecture=name,
        layouts=(),
        vocab_size=min(vocab_size, model.get_input_embeddings().num_embeddings),
        width=hidden.shape[1],
        mlp_width=mlp_width if isinstance(mlp_width, int) else 4 * hidden.shape[1],
        layer_specs=tuple(layer_spec(index, own) for index, own in enumerate(asked)),
        max_positions=positions,
        norm_epsilon=1e-5,
        tied_output=False,
        eos_token_ids=eos_token_ids(model.config.to_dict()) or eos_token_ids(text.to_dict()),
        outer_parameters=max(count_parameters([model]) - count_parameters(layers), 0),
    )


def run_without_attention(split: SplitModel, positions: list[int]) -> tuple[Tensor, list[Call]]:
    """Run one token at each position, each attending only to itself, and record the calls."""
    calls = []

    def attend(call: Call) -> Tensor:
        calls.append(call)
        return call.values.repeat_interleave(call.queries.shape[1] // call.keys.shape[1], dim=1)

    token = split.model.get_input_embeddings().num_embeddings // 2
    tokens = torch.full([len(positions)], token)
    return split.hidden(tokens, torch.tensor(positions), attend), calls


def _check_isolation(split: SplitModel) -> None:
    """Check that only attention mixes rows, because a batch runs as if it were one sequence."""

    def poison(module: object, inputs: object, embedded: Tensor) -> None:
        embedded[:, 1:-1] = torch.nan

    name = type(split.model).__name__
    with split.model.get_input_embeddings().register_forward_hook(poison):
        hidden, calls = run_without_attention(split, [0, *range(14), 0])
    if not hidden[[0, -1]].isfinite().all():
        raise ConfigError(
            f"In {name} tokens also meet outside attention, as in state-space or convolution "
            "layers, or the weights are not finite. It is not supported."
        )
    for rows in (hidden.float(), *(call.keys.float() for call in calls)):
        if (rows[0] - rows[-1]).norm() > 0.05 * rows[0].norm():
            raise ConfigError(f"{name} does not go by position_ids, so it cannot be batched.")


def _positions(text: Any, asked: int | None) -> int:
    positions = getattr(text, "max_position_embeddings", None) or asked
    if not positions:
        raise ConfigError(
            "config.json does not say how long a context can be. Set --max-model-len."
        )
    rope: Fields = getattr(text, "rope_parameters", None) or {}
    for own in (rope, *(nested for nested in rope.values() if isinstance(nested, dict))):
        # Past this, transformers rotates each row by the frequencies of the batch's longest.
        if own.get("rope_type") == "longrope":
            positions = min(positions, own["original_max_position_embeddings"])
    return int(positions)


def _heads(call: Call, context: int) -> Heads:
    options = call.options
    for key in sorted(options.keys() - _UNDERSTOOD - _IGNORED):
        if options[key] is not None and options[key] is not False:
            raise ConfigError(
                f"The model's attention takes {_KNOWN_AS.get(key, repr(key))}, which paged "
                "attention does not implement. It is not supported."
            )
    (rows, queries, dim), (key_rows, keys, _) = call.queries.shape, call.keys.shape
    causal = options.get("is_causal") is not False and getattr(call.module, "is_causal", True)
    if key_rows != rows or not (causal or isinstance(call.mask, Mask)):
        raise ConfigError("The model's attention is not causal self-attention: not supported.")
    scale, cap = options.get("scaling") or dim**-0.5, options.get("softcap") or 0.0
    widest = max(dim, call.values.shape[2])
    widest += widest % 2
    return Heads(queries, keys, widest, float(scale), float(cap), _window(call, context))


def _window(call: Call, context: int) -> int:
    """Read the window off the mask, because not every model passes it to attention."""
    if call.mask is None:
        return int(call.options.get("sliding_window") or 0)
    if isinstance(call.mask, Mask):
        queries = torch.tensor([context - 1, max(context - 2, 0), context // 2, 0])[:, None]
        keys, zero = torch.arange(context), torch.tensor(0)
        seen = call.mask.rule(zero, zero, queries, keys[None])
        window = int(seen[0].sum())
        if torch.equal(seen, (keys <= queries) & (keys > queries - window)):
            return window if window < context else 0
    raise ConfigError(
        "The model masks its attention other than causally or by a sliding window, which is not "
        "supported. If it attends in chunks, set --max-model-len to the size of one."
    )
