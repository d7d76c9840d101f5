"""Adapters' own tables and norms in a transformers model.

A copy of the module, with the adapter's tensors, runs on the adapter's rows and overwrites what the
model's own gave them. So whatever else the module does, such as scaling, it does for them too.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional

from tokenmill_protocol.adapter_fit import EMBEDDING, OUTPUT, Change, vocabulary_of
from tokenmill_protocol.messages import LoraFacts, SavedTensor
from tokenmill_worker.lora.adapters import Adapters
from tokenmill_worker.lora.changes import (
    TableChange,
    table_changes,
    trained_rows,
    update_of,
    values_of,
)
from tokenmill_worker.models.transformers.lora_probe import row_axes
from tokenmill_worker.models.transformers.split_model import SplitModel
from tokenmill_worker.ops.arrays import Weight
from tokenmill_worker.ops.interface import Ops

_COPIED_ROWS = 4096

_Apply = Callable[[Tensor, Tensor], Tensor]
"""Takes some rows' inputs and their outputs so far, and returns their new outputs."""


class AdaptedModules:
    def __init__(self, split: SplitModel, adapters: Adapters[Any]) -> None:
        """Hook the modules and add them to `adapters.facts`. Call it before sharding the model."""
        model, facts = split.model, adapters.facts
        self._model, self._selection = model, adapters.selection
        self._modules: dict[str, Any] = {}
        self._own: dict[str, dict[int, list[_Apply]]] = {}
        self._vocab_sizes: dict[int, int] = {}
        embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
        self._tied = getattr(output, "weight", None) is embedding.weight
        lookups = [embedding] if isinstance(embedding, nn.Embedding) else []
        axes = row_axes(split, [*lookups, *filter(_is_norm, model.modules())])
        tables = {embedding: EMBEDDING, output: OUTPUT}
        shape = [embedding.num_embeddings, embedding.embedding_dim] if embedding in axes else []
        if type(output) is nn.Linear and shape == [output.out_features, output.in_features]:
            axes[output] = 1
        elif self._tied:  # A change to the embedding would have to reach it too.
            axes.pop(embedding, None)

        outer: dict[str, str] = {}
        replaceable, (prefix,) = dict(facts.replaceable), facts.prefixes
        for name, module in model.named_modules():
            if module in axes:
                key = tables.get(module) or name.removeprefix(prefix)
                outer |= {name: key} if not name.startswith(prefix) else {}
                replaceable[f"{key}.weight"] = shape if module in tables else [len(module.weight)]
                if getattr(module, "bias", None) is not None:
                    replaceable[f"{key}.bias"] = [len(module.bias)]
                self._modules[key], self._own[key] = module, {}
                module.register_forward_hook(partial(self._overwrite, key, axes[module]))
        adapters.facts = replace(facts, outer=outer, replaceable=replaceable)
        adapters.saved_modules.append(self)

    def clear(self, slot: int) -> None:
        self._vocab_sizes.pop(slot, None)
        for by_slot in self._own.values():
            by_slot.pop(slot, None)

    def store(
        self, slot: int, changes: Mapping[str, Change], facts: LoraFacts, ops: Ops[Any]
    ) -> None:
        tables = table_changes(changes, self._tied)
        for key, module in self._modules.items():
            bias = changes[key].saved.get("bias") if key in changes else None
            if key == EMBEDDING and key in tables:
                self._own[key][slot] = self._embedding(module, tables[key])
            elif key == OUTPUT and key in tables:
                self._own[key][slot] = self._output(module, tables[key], bias)
            elif key in changes:
                self._own[key][slot] = [_running(self._copy(module, changes[key].weight, bias))]
        if sizes := vocabulary_of(changes):
            self._vocab_sizes[slot] = max(sizes)

    def shorten(self, logits: Tensor) -> None:
        """Rule out the tokens that an adapter's vocabulary lacks."""
        for rows, size in self._selection.groups(self._vocab_sizes):
            logits[rows.tolist(), size:] = -torch.inf

    def _overwrite(
        self, key: str, axis: int, module: object, inputs: tuple[Tensor, ...], out: Tensor
    ) -> None:
        for rows, steps in self._selection.groups(self._own[key]):
            index = torch.from_numpy(rows).to(out.device, torch.long)
            x, own = (each.index_select(axis, index) for each in (inputs[0], out))
            for step in steps:
                own = step(x, own)
            out.index_copy_(axis, index, own.to(out.dtype))

    def _embedding(self, module: Any, change: TableChange) -> list[_Apply]:
        steps = self._whole_table(module, change.weight, None)
        if change.rows:
            tokens, values = trained_rows(change.rows, range(module.num_embeddings))
            row_of = torch.full([module.num_embeddings], -1)
            row_of[tokens.tolist()] = torch.arange(len(tokens))
            row_of, few = row_of.to(self._device), _with(module, weight=self._tensor(values))

            def replace_rows(ids: Tensor, x: Tensor) -> Tensor:
                found = row_of[ids]
                return torch.where(found[..., None] < 0, x, few.forward(found.clamp(min=0)))

            steps.append(replace_rows)
        if change.factors:
            down, up = update_of(change.factors)
            short = self._tensor(down.T, module.num_embeddings, torch.float32)
            wide = self._tensor(up, dtype=torch.float32) * getattr(module, "embed_scale", 1)
            steps.append(lambda ids, x: x + short[ids] @ wide.T)
        return steps

    def _output(self, module: Any, change: TableChange, bias: SavedTensor | None) -> list[_Apply]:
        steps = self._whole_table(module, change.weight, bias)
        if change.rows:
            tokens, values = trained_rows(change.rows, range(module.out_features))
            columns, few = (
                torch.from_numpy(tokens).to(self._device, torch.long),
                self._tensor(values),
            )
            biases = self._tensor(values_of(bias)) if bias else module.bias
            own_biases = None if biases is None else biases[columns]
            steps.append(
                lambda x, out: out.index_copy(-1, columns, functional.linear(x, few, own_biases))
            )
        if change.factors:
            down, up = update_of(change.factors)
            shrink = self._tensor(down, dtype=torch.float32)
            expand = self._tensor(up, module.out_features, torch.float32)
            steps.append(lambda x, out: out + x.float() @ shrink.T @ expand.T)
        return steps

    def _whole_table(
        self, module: Any, weight: SavedTensor | None, bias: SavedTensor | None
    ) -> list[_Apply]:
        rows = module.out_features if isinstance(module, nn.Linear) else module.num_embeddings
        tensors = {}
        for name, saved in (("weight", weight), ("bias", bias)):
            if saved:
                own, base = self._tensor(values_of(saved), rows), getattr(module, name)
                # peft saves a copy of a table whenever it adapts one.
                if not (isinstance(base, Tensor) and torch.equal(own, base)):
                    tensors[name] = own
        return [_running(_with(module, **tensors))] if tensors else []

    def _copy(self, norm: Any, weight: SavedTensor | None, bias: SavedTensor | None) -> Any:
        saved = {"weight": weight, "bias": bias}
        dtype = norm.weight.dtype
        tensors = {k: self._tensor(values_of(own), dtype=dtype) for k, own in saved.items() if own}
        return _with(norm, **tensors)

    def _tensor(self, values: Weight, rows: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        """Copy the values to the device, padded with zeros to at least `rows` rows."""
        shape = max(rows, len(values)), *values.shape[1:]
        tensor = torch.zeros(shape, dtype=dtype or self._model.dtype, device=self._device)
        for first in range(0, len(values), _COPIED_ROWS):
            some = torch.from_numpy(np.array(values[first : first + _COPIED_ROWS], np.float32))
            tensor[first : first + len(some)] = some
        return tensor

    @property
    def _device(self) -> torch.device:
        return torch.device(self._model.device)


def _is_norm(module: nn.Module) -> bool:
    own = dict(module.named_parameters())
    return "weight" in own and own.keys() <= {"weight", "bias"} and own["weight"].dim() == 1


def _with(module: Any, **tensors: Tensor) -> Any:
    """Return a shallow copy of the module that has these tensors. Its `forward` runs no hooks."""
    other = copy.copy(module)
    vars(other).update(tensors, padding_idx=None)  # Attributes come before parameters.
    return other


def _running(module: nn.Module) -> _Apply:
    return lambda x, out: module.forward(x)
