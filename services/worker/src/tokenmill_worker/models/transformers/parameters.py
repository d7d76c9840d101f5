"""Finding the parameters of a transformers model that the backend could hold."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tokenmill_worker.weights.slices import WeightSlice

NEVER_CALLED = ".dt_proj"
"""Mamba-1 takes this linear layer's weight and bias apart, so they stay whole and plain."""

_ROUTER = re.compile(r"(^|[._])(gate|router)(\.|$)")
_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": (), "down_proj": ()}


class MatrixParameter(NamedTuple):
    """A parameter that its module only multiplies by, or looks rows up in."""

    module: nn.Module
    name: str
    """The parameter's full name within the model."""
    matrices: list[list[WeightSlice]]
    """One matrix, or one for each expert, as slices with the names that checkpoints usually use."""

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def tensor(self) -> Tensor:
        return self.module.get_parameter(self.attribute)

    @property
    def parts(self) -> list[WeightSlice]:
        return [part for fused in self.matrices for part in fused]


def find_matrix_parameters(model: Any) -> Iterator[MatrixParameter]:
    for path, module in model.named_modules():
        left_alone = _ROUTER.search(path) or path.endswith(NEVER_CALLED)
        plain = type(module) in (nn.Linear, Conv1D) and not left_alone
        if plain or (isinstance(module, nn.Embedding) and module is model.get_input_embeddings()):
            transposed, biased = type(module) is Conv1D, getattr(module, "bias", None) is not None
            part = whole_matrix(path, *module.weight.shape[:: -1 if transposed else 1])
            part = part._replace(biased=biased, transposed=transposed)
            yield MatrixParameter(module, f"{path}.weight", [[part]])
        elif getattr(module, "is_transposed", None) is False:  # transformers' mark of experts.
            for name, stack in module.named_parameters(recurse=False):
                if name in _EXPERTS:
                    (count, outputs, inputs), kinds = stack.shape, _EXPERTS[name] or (name,)
                    matrices = [
                        [
                            whole_matrix(f"{path}.{i}.{k}", outputs // len(kinds), inputs)
                            for k in kinds
                        ]
                        for i in range(count)
                    ]
                    yield MatrixParameter(module, f"{path}.{name}", matrices)


def whole_matrix(module: str, outputs: int, inputs: int) -> WeightSlice:
    return WeightSlice(module, (outputs, inputs), range(outputs), range(inputs))
