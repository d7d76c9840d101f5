"""Reading a PEFT adapter's folder."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors

from tokenmill_config.folders import user_path
from tokenmill_config.model_files import ADAPTER_FILES
from tokenmill_frontend.lora.peft_config import PeftConfig, read_peft_config
from tokenmill_protocol.adapters import VALUE_BYTES, Adapter, InvalidAdapter
from tokenmill_protocol.messages import Factors

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# A value's last byte holds the top of its exponent. With all of those bits set it is infinite, not
# a number, or above 1e38.
_FINITE = {
    dtype: bytes(byte for byte in range(256) if byte & exponent != exponent)
    for dtype, exponent in (("BF16", 0x7F), ("F16", 0x7C), ("F32", 0x7F))
}


class OutOfBounds(InvalidAdapter):
    pass


def read_adapter(folder: Path, within: Sequence[str] | None = None) -> Adapter:
    """Raises `InvalidAdapter`. No file is opened that is not `within` one of those folders."""
    try:
        config_file, weights_file = _find_files(folder, within)
        config = read_peft_config(config_file.read_bytes())
        tensors = safetensors.deserialize(weights_file.read_bytes())  # type: ignore[no-untyped-call]
    except OSError as error:
        raise InvalidAdapter(f"its files cannot be read: {error.strerror}") from None
    except safetensors.SafetensorError as error:
        raise InvalidAdapter(f"its {ADAPTER_FILES[1]} is truncated or damaged ({error})") from None
    modules: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in sorted(tensors, key=lambda named: named[0]):
        if not (found := _TENSOR.fullmatch(name)):
            raise InvalidAdapter(
                f"it holds {name}, and only lora_A and lora_B of linear layers are implemented. "
                "Merge it into the model, or train it without embeddings and saved modules"
            )
        modules[found[1]][found[2]] = tensor
    return Adapter.of([_factors(config, module, pair) for module, pair in modules.items()])


def _find_files(folder: Path, within: Sequence[str] | None) -> list[Path]:
    if "\0" in str(folder):
        raise InvalidAdapter("its path has a null character")
    paths = [Path(os.path.realpath(folder / name)) for name in ADAPTER_FILES]
    # Before any other answer, which would tell what exists elsewhere.
    if within is not None:
        roots = [os.path.realpath(user_path(root)) for root in within]
        # At a loop of links `realpath` gives up, and leaves the links after it as they are.
        unresolved = any(os.path.islink(part) for path in paths for part in (path, *path.parents))  # noqa: PTH114
        if unresolved or not all(any(map(path.is_relative_to, roots)) for path in paths):
            raise OutOfBounds("it is not in one of the server's --allowed-lora-dirs")
    for name, path in zip(ADAPTER_FILES, paths, strict=True):
        if not path.is_file():
            pickled = ". Pickled weights (.bin) are never loaded: save it with safetensors"
            raise InvalidAdapter(f"{folder} has no {name}{pickled * (path is paths[1])}")
    return paths


def _factors(config: PeftConfig, module: str, pair: dict[str, Any]) -> Factors:
    if len(pair) < 2:
        raise InvalidAdapter(f"it has only one of lora_A and lora_B for {module}")
    if not config.targets(module):
        raise InvalidAdapter(f"it has tensors for {module}, which adapter_config.json leaves out")
    down, up, (rank, scale) = pair["A"], pair["B"], config.rank_and_scale(module)
    if (down["shape"][:-1], up["shape"][1:]) != ([rank], [rank]):
        raise InvalidAdapter(
            f"adapter_config.json gives {module} the rank {rank}, but its tensors have the shapes "
            f"{down['shape']} and {up['shape']}"
        )
    if (dtype := down["dtype"]) not in VALUE_BYTES or up["dtype"] != dtype:
        raise InvalidAdapter(
            f"its {module} is stored as {dtype} and {up['dtype']}. "
            f"Save it in one of {', '.join(VALUE_BYTES)}"
        )
    size = VALUE_BYTES[dtype]
    if any(own["data"][size - 1 :: size].translate(None, _FINITE[dtype]) for own in (down, up)):
        raise InvalidAdapter(f"its {module} has values that are not finite")
    return Factors(module, rank, scale, dtype, bytes(down["data"]), bytes(up["data"]))
