"""What every format's reader is given, and what it gives back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from tokenmill_config import ConfigError
from tokenmill_worker.ops.interface import Floats, Ints
from tokenmill_worker.weights.checkpoint import Checkpoint

Bytes = NDArray[np.uint8]
FLOATS = ("bfloat16", "float16", "float32")


class Levels(NamedTuple):
    """weight[row, input] = (level - zero) * scale, with the zero and scale of the input's group."""

    levels: Bytes
    scales: Floats
    zeros: Bytes
    """Like the scales, [rows, groups] for all of the matrix's groups."""


class Stored(NamedTuple):
    """A quantised matrix whose size is known, and whose bulk has not been read."""

    bits: int
    groups: Ints
    """Each input's group. They may have any sizes, and be in any order."""
    read: Callable[[slice, slice], Levels]
    """Some outputs by some inputs."""
    exponent_bits: int = 0
    """As in `Quantized`."""


@dataclass(frozen=True)
class Module:
    """The tensors that together stand for one matrix."""

    checkpoint: Checkpoint
    name: str
    outputs: int
    inputs: int
    used: set[str] = field(default_factory=set)
    """Gathers the names of the tensors that are looked at."""

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.checkpoint.names

    def tensor(self, part: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> NDArray[Any]:
        """Of one of these types and, if any are given, shapes."""
        self.used.add(f"{self.name}.{part}")
        tensor = self.checkpoint.raw(f"{self.name}.{part}")
        if tensor.dtype.name not in dtypes:
            self.refuse(f"its {part} is of type {tensor.dtype.name}, not {' or '.join(dtypes)}")
        if shapes and tensor.shape not in shapes:
            expected = " or ".join(map(str, shapes))
            self.refuse(f"its {part} has the shape {tensor.shape}, not {expected}")
        return tensor

    def refuse(self, reason: str) -> NoReturn:
        raise ConfigError(
            f"{self.name} is not stored as config.json says: {reason}. "
            "Check config.json and --hf-overrides, or download the model again."
        )


Reader = Callable[[Module], Stored | None]
"""Gives None for a matrix that was left unquantised."""


def require(written: Mapping[str, Any], key: str, *supported: object) -> Any:
    """The key's value. Where it is absent, it has the first that is supported."""
    value = written.get(key)
    if value is None:
        return supported[0]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        unsupported(f"{key} {value!r}", f"; it can be {' or '.join(map(str, supported))}")
    return value


def forbid(written: Mapping[str, Any], **meanings: str) -> None:
    for key, meaning in meanings.items():
        if written.get(key):
            unsupported(f"{meaning} ({key})")


def unsupported(what: str, limit: str = "") -> NoReturn:
    raise ConfigError(
        f"The checkpoint's quantization_config has {what}, which is not supported{limit}. "
        "Serve the unquantised model with --quantization int8 or int4."
    )


def runs_of(size: int, count: int) -> Ints:
    """The groups of `count` things that are taken `size` at a time."""
    return np.arange(count, dtype=np.int32) // size


def split_words(words: NDArray[np.int32], bits: int) -> Bytes:
    """Each row's fields of 4 or 8 bits, lowest first."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype(np.uint16)
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def group_index(module: Module, part: str, groups: int) -> Ints:
    index = np.array(module.tensor(part, ("int32", "int64"), (module.inputs,)), np.int32)
    if index.min() < 0 or index.max() >= groups:
        module.refuse(f"its {part} names groups other than the {groups} that have scales")
    return index
