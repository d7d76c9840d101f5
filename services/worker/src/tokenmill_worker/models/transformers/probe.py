"""Finding out how a model mixes its tokens, by running it, and refusing what is not supported."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenmill_config import ConfigError
from tokenmill_worker.cache.layout import CacheSpec, StateSpec
from tokenmill_worker.models.config_fields import Fields, eos_token_ids
from tokenmill_worker.models.mixers.attention import AttentionNames, AttentionSpec
from tokenmill_worker.models.rotary import Rotary
from tokenmill_worker.models.spec import DecoderSpec, LayerSpec
from tokenmill_worker.models.transformers.pretrained import explained
from tokenmill_worker.models.transformers.recurrent import RecurrentModule, Run
from tokenmill_worker.models.transformers.sharding import count_parameters, divisible, find_layers
from tokenmill_worker.models.transformers.split_model import Call, Mask, SplitModel
from tokenmill_worker.ops.interface import Heads, Ops

_UNDERSTOOD = {"scaling", "softcap", "sliding_window", "is_causal", "dropout", "s_aux"}
# Models hand these down to every layer, and attention has no use for them.
_IGNORED = {"position_ids", "cache_position", "position_embeddings", "use_cache", "return_dict"}
_KNOWN_AS = {"alibi": "ALiBi", "position_bias": "a bias on its scores"}


@dataclass(frozen=True)
class _TransformersLayer(LayerSpec):
    parameters: int = 0
    """The number of weights that every rank of its stage holds."""
    divided_parameters: int = 0
    """The number of further weights, which the ranks divide as they would an MLP."""
    sinks: tuple[float, ...] = ()
    """A score for each query head of its attention, or none."""
    states: tuple[tuple[int, StateSpec], ...] = ()
    """For each of its recurrent modules, the index in `SplitModel.recurrent` and the state."""


@dataclass(frozen=True)
class TransformersSpec(DecoderSpec):
    """Enough to plan memory, attention and states.

    Its layers are the model's calls of attention, unless the model has recurrent modules. Then they
    are the model's own layers, each with at most one such call.
    """

    layer_specs: tuple[_TransformersLayer, ...]
    outer_parameters: int = 0
    whole_mlp_width: int = 1
    """What `mlp_width` is before it is divided among ranks."""

    @property
    def parameters(self) -> int:
        return self.outer_parameters + sum(
            own.parameters + own.divided_parameters * self.mlp_width // self.whole_mlp_width
            for own in self.layer_specs
        )

    @property
    def states(self) -> dict[int, StateSpec]:
        return dict(state for layer in self.layer_specs for state in layer.states)

    def caches(self, ops: Ops[Any]) -> list[CacheSpec | StateSpec | None]:
        """A layer may have both attention and states, so the states follow the last layer."""
        return [*super().caches(ops), *self.states.values()]


def probe_spec(split: SplitModel, max_model_len: int | None) -> TransformersSpec:
    model, name = split.model, type(split.model).__name__
    text = model.config.get_text_config()
    with explained(f"{name} does not run on transformers' attention and cache interfaces alone"):
        split.find_recurrent_modules()
        hidden, calls = run_without_attention(split, [0, 1, 2])
        if not calls and not split.recurrent:
            raise ConfigError(
                f"{name} does not use transformers' attention interface, as with models that have "
                "ALiBi, and keeps no recurrent state in its cache. It is not supported."
            )
        positions = _positions(text, max_model_len)
        context = min(max_model_len or positions, positions)
        layers = find_layers(model, text.num_hidden_layers if split.recurrent else len(calls))
        by_layer = _calls_by_layer(split, layers) if split.recurrent else dict(enumerate(calls))
        mixers = {index: _attention(call, context) for index, call in by_layer.items()}
        _check_isolation(split)
        vocab_size = split.logits(hidden).shape[1]
    mlp_width = getattr(text, "intermediate_size", None)
    mlp_width = mlp_width if isinstance(mlp_width, int) else 4 * hidden.shape[1]

    def layer_spec(index: int) -> _TransformersLayer:
        layer = layers[index : index + 1]
        divided = count_parameters(divisible(layer, list(mixers.values())))
        inner = {module for own in layer for module in own.modules()}
        return _TransformersLayer(
            mixers.get(index),
            parameters=count_parameters(layer) - divided,
            divided_parameters=divided,
            sinks=_sinks(by_layer[index]) if index in by_layer else (),
            states=tuple(
                (at, own.state) for at, own in enumerate(split.recurrent) if own.module in inner
            ),
        )

    return TransformersSpec(
        architecture=name,
        layouts=(),
        vocab_size=min(vocab_size, model.get_input_embeddings().num_embeddings),
        width=hidden.shape[1],
        mlp_width=mlp_width,
        whole_mlp_width=mlp_width,
        layer_specs=tuple(map(layer_spec, range(len(layers) or len(calls)))),
        max_positions=positions,
        norm_epsilon=1e-5,
        tied_output=False,
        eos_token_ids=eos_token_ids(model.config.to_dict()) or eos_token_ids(text.to_dict()),
        outer_parameters=max(count_parameters([model]) - count_parameters(layers), 0),
    )


def run_without_attention(
    split: SplitModel, positions: list[int], on_call: Callable[[Call], None] | None = None
) -> tuple[Tensor, list[Call]]:
    """Run one token at each position, each as a sequence of its own, and record the calls."""
    calls = []

    def attend(call: Call) -> Tensor:
        calls.append(call)
        if on_call:
            on_call(call)
        return call.values.repeat_interleave(call.queries.shape[1] // call.keys.shape[1], dim=1)

    def recur(own: RecurrentModule, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return own.call(inputs, options, [Run(slice(i, i + 1)) for i in range(len(positions))])

    token = split.model.get_input_embeddings().num_embeddings // 2
    tokens = torch.full([len(positions)], token)
    return split.hidden(tokens, torch.tensor(positions), attend, recur), calls


def _calls_by_layer(split: SplitModel, layers: list[torch.nn.Module]) -> dict[int, Call]:
    """Find each layer's call of attention, in a model that also has recurrent modules."""
    name, inner = type(split.model).__name__, {m for layer in layers for m in layer.modules()}
    if outside := [own.module for own in split.recurrent if own.module not in inner]:
        raise ConfigError(
            f"{name} keeps a state in {type(outside[0]).__name__}, which is not inside one of its "
            "layers. It is not supported."
        )
    entered: list[int] = []
    calls: dict[int, Call] = {}

    def enter(index: int, *_: object) -> None:
        entered.append(index)

    def note(call: Call) -> None:
        if calls.setdefault(entered[-1], call) is not call:
            raise ConfigError(
                f"Layer {entered[-1]} of {name} attends more than once, or within a module that "
                "keeps a recurrent state. It is not supported."
            )

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(enter, index)))
        run_without_attention(split, [0, 1, 2], note)
    return calls


def _check_isolation(split: SplitModel) -> None:
    """Check that only attention and the recurrent modules mix rows, since a batch runs as one."""

    def poison(module: object, inputs: object, embedded: Tensor) -> None:
        embedded[:, 1:-1] = torch.nan

    name = type(split.model).__name__
    with split.model.get_input_embeddings().register_forward_hook(poison):
        hidden, calls = run_without_attention(split, [0, *range(14), 0])
    if not hidden[[0, -1]].isfinite().all():
        raise ConfigError(
            f"In {name} tokens also meet outside attention and the states in transformers' "
            "cache, or the weights are not finite. It is not supported."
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


def _attention(call: Call, context: int) -> AttentionSpec:
    names = AttentionNames(sinks="s_aux" if _sinks(call) else "")
    return AttentionSpec(_heads(call, context), Rotary(), names)


def _sinks(call: Call) -> tuple[float, ...]:
    if (sinks := call.options.get("s_aux")) is None:
        return ()
    if sinks.shape != call.queries.shape[1:2]:
        raise ConfigError("The model's attention sinks are not one for each head: not supported.")
    return tuple(sinks.tolist())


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
