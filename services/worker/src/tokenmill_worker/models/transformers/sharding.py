"""Cutting a transformers model down to one rank's share, whatever its layers compute.

A pipeline stage keeps its own layers. In those, every `nn.Linear` is column-parallel: a rank keeps
some outputs and gathers the rest from its peers. That sends more data than the native decoder does,
but needs no knowledge of the model.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill_config import ConfigError
from tokenmill_worker.models.collectives import Collectives
from tokenmill_worker.models.mixers.attention import AttentionSpec
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.models.transformers.parameters import NEVER_CALLED
from tokenmill_worker.models.transformers.split_model import run_up_to


def find_layers(model: nn.Module, count: int) -> list[nn.Module]:
    """Return the largest `ModuleList` of `count` modules, or an empty list if there is none."""
    lists = [list(m) for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count]
    return max(lists, key=count_parameters, default=[])


def divisible(layers: list[nn.Module], attention: Sequence[AttentionSpec]) -> list[nn.Module]:
    """Return the linear layers that leave some outputs to each rank, however many there are."""
    ranks = min((own.max_ranks for own in attention), default=8)
    named = (pair for layer in layers for pair in layer.named_modules())
    modules = (module for name, module in named if not name.endswith(NEVER_CALLED))
    return [m for m in modules if type(m) is nn.Linear and m.out_features >= 2 * ranks]


def count_parameters(modules: list[nn.Module]) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())


def divide(
    layers: list[nn.Module], shard: Shard, collectives: Collectives[Any], run: Callable[[], object]
) -> None:
    """Keep only the shard's weights. `run` calls the whole model, to show what a layer returns."""
    if not layers:
        raise ConfigError(
            f"{shard.whole.architecture} has no list of layers to divide. Run it on one worker."
        )
    returned = run_up_to(layers[0], run)
    in_tuple = isinstance(returned, tuple)
    others = len(returned) - 1  # Such as attention weights, which a layer may leave out.
    dtype = (returned[0] if in_tuple else returned).dtype

    def pass_by(index: int, hidden_states: Tensor, *inputs: object, **options: object) -> object:
        if index == shard.layers.start - 1:
            hidden_states = hidden_states.new_empty(hidden_states.shape, dtype=dtype)
            collectives.receive(hidden_states)
        elif index == shard.layers.stop:
            collectives.send(hidden_states.to(dtype).contiguous())
        return (hidden_states, *[None] * others) if in_tuple else hidden_states

    own_layers = layers[shard.layers.start : shard.layers.stop]
    kept = {weight for layer in own_layers for weight in layer.parameters()}  # Layers may share.
    for index, layer in enumerate(layers):
        if index not in shard.layers:
            layer.forward = partial(pass_by, index)
            for weight in set(layer.parameters()) - kept:
                weight.data = weight.data.new_empty(0)
    if shard.tensor_size > 1:
        for linear in dict.fromkeys(divisible(own_layers, shard.whole.attention)):
            _divide_outputs(linear, shard, collectives)


def _divide_outputs(linear: Any, shard: Shard, collectives: Collectives[Any]) -> None:
    width = linear.out_features
    own = shard.share(width)
    for weight in linear.parameters():
        if len(weight) == width:  # Otherwise it is tied to one that has been divided.
            weight.data = torch.clone(weight.data[own.start : own.stop])
    join = partial(collectives.joined, lambda peer: len(peer.share(width)))
    linear.register_forward_hook(lambda module, inputs, out: join(out))
