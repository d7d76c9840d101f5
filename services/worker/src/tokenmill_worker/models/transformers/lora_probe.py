"""Finding out which modules of a transformers model can take adapters, by running it."""

import contextlib
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenmill_worker.models.transformers.parameters import find_matrix_parameters
from tokenmill_worker.models.transformers.probe import run_without_attention
from tokenmill_worker.models.transformers.sharding import find_layers
from tokenmill_worker.models.transformers.split_model import SplitModel
from tokenmill_worker.weights.slices import WeightSlice


def adaptable_parts(split: SplitModel, layers: int) -> list[WeightSlice]:
    """Return the layers' matrices that see each row once and in order, which LoRA needs."""
    inner = {own for layer in find_layers(split.model, layers) for own in layer.modules()}
    # A second number in a name is an expert's.
    parameters = [
        s for s in find_matrix_parameters(split.model) if len(re.findall(r"\.\d+\.", s.name)) == 1
    ]
    parameters = [
        parameter
        for parameter in parameters
        if parameter.module in inner and parameter.attribute == "weight"
    ]
    rows: dict[object, list[int]] = {parameter.module: [] for parameter in parameters}

    def note(module: object, inputs: tuple[Tensor, ...]) -> None:
        rows[module].append(inputs[0].shape[:-1].numel())

    with contextlib.ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.module.register_forward_pre_hook(note))
        run_without_attention(split, [0, 1, 2])
    return [parameter.parts[0] for parameter in parameters if rows[parameter.module] == [3]]


def row_axes(split: SplitModel, modules: Sequence[torch.nn.Module]) -> dict[Any, int]:
    """Find the axis that holds the rows, for each module that maps one tensor to another once."""
    seen: dict[Any, list[set[int]]] = {module: [] for module in modules}

    def note(rows: int, module: object, inputs: tuple[Any, ...], options: Any, out: Any) -> None:
        plain = len(inputs) == 1 and not options and all(map(torch.is_tensor, (*inputs, out)))
        sizes = zip(inputs[0].shape, out.shape, strict=False) if plain else ()
        seen[module].append({axis for axis, both in enumerate(sizes) if both == (rows, rows)})

    for rows in (2, 3):  # Another axis may happen to have one of these sizes.
        with contextlib.ExitStack() as hooks:
            for module in modules:
                hook = module.register_forward_hook(partial(note, rows), with_kwargs=True)
                hooks.enter_context(hook)
            run_without_attention(split, list(range(rows)))
    found = {module: calls[0] & calls[1] for module, calls in seen.items() if len(calls) == 2}
    return {module: axes.pop() for module, axes in found.items() if len(axes) == 1}
