"""Cutting a transformers model down to one rank's share, whatever its layers compute.

A pipeline stage keeps its own layers. In those, every `nn.Linear` is column-parallel: a rank keeps
some outputs and gathers the rest from its peers. That sends more data than the native decoder does,
but needs no knowledge of the model.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill_config import ConfigError
from tokenmill_worker.models.collectives import Collectives
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.models.transformers.split_model import run_up_to


def find_layers(model: nn.Module, count: int) -> list[nn.Module]:
    """Return the largest `ModuleList` of `count` modules, or an empty list if there is none."""
    lists = [list(m) for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count]
    return max(lists, key=count_parameters, default=[])


def divisible(layers: list[nn.Module], heads: int) -> list[nn.Module]:
    modules = (module for layer in layers for module in layer.modules())
    return [m for m in modules if type(m) is nn.Linear and m.out_features >= heads]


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
    dtype = (returned[0] if in_tuple else returned).dtype

    def pass_by(index: int, hidden_states: Tensor, *inputs: object, **options: object) -> object:
        if index == shard.layers.start - 1:
            hidden_states = hidden_states.new_empty(hidden_states.shape, dtype=dtype)
            collectives.receive(hidden_states)
        elif index == shard.layers.stop:
            collectives.send(hidden_states.to(dtype).contiguous())
        return (hidden_states,) if in_tuple else hidden_states

    for index, layer in enumerate(layers):
        if index not in shard.layers:
            layer.forward = partial(pass_by, index)
            for weight in layer.parameters():
                weight.data = weight.data.new_empty(0)
    if shard.tensor_size > 1:
        own_layers = layers[shard.layers.start : shard.layers.stop]
        for linear in divisible(own_layers, shard.whole.attention[0].heads.queries):
            _divide_outputs(linear, shard, collectives)


def _divide_outputs(linear: Any, shard: Shard, collectives: Collectives[Any]) -> None:
    width = linear.out_features
    own = shard.share(width)
    for weight in linear.parameters():
        weight.data = torch.clone(weight.data[own.start : own.stop])
    linear.register_forward_hook(lambda module, inputs, out: collectives.joined(width, out))
