"""Finding a transformers model's matrices, and keeping it from loading those that we quantise."""

import re
import zlib
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tokenmill_config import ConfigError
from tokenmill_worker.weights.checkpoint import Safetensors
from tokenmill_worker.weights.quantizer import Quantizer, Rounding
from tokenmill_worker.weights.slices import WeightSlice

_ROUTER = re.compile(r"(^|[._])(gate|router)(\.|$)")
_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": (), "down_proj": ()}


class MatrixParameter(NamedTuple):
    """A parameter that its module only multiplies by, or looks rows up in."""

    module: nn.Module
    name: str
    """Of the parameter, within the model."""
    matrices: list[list[WeightSlice]]
    """One, or one for each expert, by the names that checkpoints usually have."""

    @property
    def attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def parameter(self) -> Tensor:
        return self.module.get_parameter(self.attribute)

    @property
    def parts(self) -> list[WeightSlice]:
        return [part for fused in self.matrices for part in fused]


def find_matrix_parameters(model: Any) -> Iterator[MatrixParameter]:
    for path, module in model.named_modules():
        plain = type(module) in (nn.Linear, Conv1D) and not _ROUTER.search(path)
        if plain or (isinstance(module, nn.Embedding) and module is model.get_input_embeddings()):
            transposed, biased = type(module) is Conv1D, getattr(module, "bias", None) is not None
            part = _whole(path, *module.weight.shape[:: -1 if transposed else 1])
            part = part._replace(biased=biased, transposed=transposed)
            yield MatrixParameter(module, f"{path}.weight", [[part]])
        elif getattr(module, "is_transposed", None) is False:  # transformers' mark of experts.
            for name, stack in module.named_parameters(recurse=False):
                if name in _EXPERTS:
                    (count, outputs, inputs), kinds = stack.shape, _EXPERTS[name] or (name,)
                    matrices = [
                        [_whole(f"{path}.{i}.{k}", outputs // len(kinds), inputs) for k in kinds]
                        for i in range(count)
                    ]
                    yield MatrixParameter(module, f"{path}.{name}", matrices)


def stand_ins(outline: Any, checkpoint: Safetensors, quantizer: Quantizer) -> dict[str, Tensor]:
    """For the matrices that we can read from the files. They take no memory."""
    # Whether plain tables are tied is for transformers to say, by their values.
    tables = outline.get_input_embeddings(), outline.get_output_embeddings()
    found, rounds = {}, isinstance(quantizer.source, Rounding)
    for site in find_matrix_parameters(outline):
        packed = [quantizer.is_packed(part) for part in site.parts]
        named = all(f"{part.module}.weight" in checkpoint.names for part in site.parts)
        if any(packed) or (rounds and named and site.module not in tables):
            shape = site.parameter.shape
            random = torch.Generator().manual_seed(zlib.crc32(site.name.encode()))
            values = torch.randn(sum(shape), generator=random) * shape[-1] ** -0.5
            found[site.name] = values.to(site.parameter.dtype).as_strided(shape, [1] * len(shape))
            quantizer.source.used.update(f"{part.module}.weight" for part in site.parts)
    return found


def other_tensors(
    outline: Any, checkpoint: Safetensors, quantizer: Quantizer | None, stood_in: Collection[str]
) -> dict[str, Any]:
    """What transformers is to load beside the stand-ins."""
    tensors = dict(_unpacked(outline, checkpoint, quantizer, stood_in)) if quantizer else {}
    used, unused = (quantizer.source.used, quantizer.source.unused) if quantizer else ((), ())
    ignored = outline._keys_to_ignore_on_load_unexpected or ()
    integers = {name for name, own in outline.state_dict().items() if not own.is_floating_point()}
    for path in checkpoint.files:
        file: Any = safetensors.safe_open(path, "pt")
        for name in sorted({*file.keys()} - {*used, *stood_in}):
            if any(fnmatchcase(name, pattern) for pattern in unused):
                continue
            tensor = file.get_slice(name)
            if name in integers or not tensor.get_dtype().startswith(("F8", "I8", "I32")):
                tensors[name] = tensor
            elif not any(re.search(pattern, name) for pattern in ignored):
                raise ConfigError(
                    f"The quantised tensor {name} lacks its scales, or {type(outline).__name__} "
                    "has no matrix of that name. Serve the unquantised model with --quantization "
                    "int8 or int4."
                )
    return tensors


def _unpacked(
    outline: Any, checkpoint: Safetensors, quantizer: Quantizer, stood_in: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """The matrices that come quantised and that transformers has to hold, such as routers."""
    for name, weight in outline.named_parameters():
        module, _, kind = name.rpartition(".")
        if kind == "weight" and weight.dim() == 2 and name not in stood_in:
            part = _whole(module, *weight.shape)
            if quantizer.is_packed(part):
                yield name, torch.from_numpy(quantizer.unpacked(part))


def _whole(module: str, outputs: int, inputs: int) -> WeightSlice:
    return WeightSlice(module, (outputs, inputs), range(outputs), range(inputs))
