"""The tensors that transformers loads: all but the matrices that the backend holds quantised."""

import re
import zlib
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from typing import Any

import safetensors
import torch
from torch import Tensor

from tokenmill_config import ConfigError
from tokenmill_worker.models.transformers.parameters import find_matrix_parameters, whole_matrix
from tokenmill_worker.weights.checkpoint import Safetensors
from tokenmill_worker.weights.quantizer import QuantizeOnLoad, Quantizer


def placeholder_parameters(
    meta_model: Any, checkpoint: Safetensors, quantizer: Quantizer
) -> dict[str, Tensor]:
    """Return placeholders, which take almost no memory, for the matrices that are read apart."""
    # transformers loads plain tables itself, because it decides from their values if they are tied.
    tables = meta_model.get_input_embeddings(), meta_model.get_output_embeddings()
    found, rounds = {}, isinstance(quantizer.source, QuantizeOnLoad)
    for parameter in find_matrix_parameters(meta_model):
        packed = [quantizer.is_packed(part) for part in parameter.parts]
        named = all(f"{part.module}.weight" in checkpoint.names for part in parameter.parts)
        if any(packed) or (rounds and named and parameter.module not in tables):
            shape = parameter.tensor.shape
            random = torch.Generator().manual_seed(zlib.crc32(parameter.name.encode()))
            values = torch.randn(sum(shape), generator=random) * shape[-1] ** -0.5
            found[parameter.name] = values.to(parameter.tensor.dtype).as_strided(
                shape, [1] * len(shape)
            )
            quantizer.source.used.update(f"{part.module}.weight" for part in parameter.parts)
    return found


def other_tensors(
    meta_model: Any, checkpoint: Safetensors, quantizer: Quantizer | None, deferred: Collection[str]
) -> dict[str, Any]:
    """Return the tensors that transformers is to load, besides the placeholders."""
    tensors = dict(_unpacked(meta_model, checkpoint, quantizer, deferred)) if quantizer else {}
    used, unused = (quantizer.source.used, quantizer.source.unused) if quantizer else ((), ())
    ignored = meta_model._keys_to_ignore_on_load_unexpected or ()
    integers = {
        name for name, own in meta_model.state_dict().items() if not own.is_floating_point()
    }
    for path in checkpoint.files:
        file: Any = safetensors.safe_open(path, "pt")
        for name in sorted({*file.keys()} - {*map(checkpoint.name_in_file, used), *deferred}):
            if any(fnmatchcase(name, pattern) for pattern in unused):
                continue
            tensor = file.get_slice(name)
            if name in integers or not tensor.get_dtype().startswith(("F8", "I8", "I32")):
                tensors[name] = tensor
            elif not any(re.search(pattern, name) for pattern in ignored):
                raise ConfigError(
                    f"The quantised tensor {name} lacks its scales, or {type(meta_model).__name__} "
                    "has no matrix of that name. Serve the unquantised model with --quantization "
                    "int8 or int4."
                )
    return tensors


def _unpacked(
    meta_model: Any, checkpoint: Safetensors, quantizer: Quantizer, deferred: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """Dequantise the matrices that transformers must hold itself, such as routers."""
    for name, weight in meta_model.named_parameters():
        module, _, kind = name.rpartition(".")
        if kind == "weight" and weight.dim() == 2 and name not in deferred:
            part = whole_matrix(module, *weight.shape)
            if quantizer.is_packed(part):
                yield name, torch.from_numpy(quantizer.unpacked(part))
