"""Naming the experts one by one, where a checkpoint stores all of a layer's in one tensor."""

from collections.abc import Collection
from typing import NamedTuple

_BOTH, _UP, _DOWN = ("gate_proj", "up_proj"), ("up_proj",), ("down_proj",)
# By the end of a stacked tensor's name: its matrices, its name in each, and its number of axes.
_STACKED = {
    ".experts.gate_up_proj": (_BOTH, "weight", 3),
    ".experts.up_proj": (_UP, "weight", 3),
    ".experts.down_proj": (_DOWN, "weight", 3),
    # Granite
    ".input_linear.weight": (_BOTH, "weight", 3),
    ".output_linear.weight": (_DOWN, "weight", 3),
    # gpt-oss
    ".experts.gate_up_proj_bias": (_BOTH, "bias", 2),
    ".experts.gate_up_proj_blocks": (_BOTH, "weight_blocks", 4),
    ".experts.gate_up_proj_scales": (_BOTH, "weight_scales", 3),
    ".experts.down_proj_bias": (_DOWN, "bias", 2),
    ".experts.down_proj_blocks": (_DOWN, "weight_blocks", 4),
    ".experts.down_proj_scales": (_DOWN, "weight_scales", 3),
}


class StackedPart(NamedTuple):
    """Where one expert's tensor lies in a stacked one."""

    expert: int
    transposed: bool
    outputs: range
    """Those of the expert's outputs, along the first axis after any transposing."""

    def shape(self, stacked: tuple[int, ...]) -> tuple[int, ...]:
        return len(self.outputs), *(stacked[1:2] if self.transposed else stacked[2:])


def unstack(name: str, shape: tuple[int, ...], names: Collection[str]) -> dict[str, StackedPart]:
    """Return the parts of a stacked tensor, or none for any other. `names` are all tensors'."""
    ending = "." + ".".join(name.split(".")[-2:])
    if ending not in _STACKED:
        return {}
    layer, (matrices, kind, axes) = name.removesuffix(ending), _STACKED[ending]
    # gpt-oss is known by its biases. Its gate and up alternate, and plain matrices are transposed.
    alternating = f"{layer}.experts.gate_up_proj_bias" in names
    transposed, count = alternating and kind == "weight", len(matrices)
    if len(shape) != axes or 0 in shape or (outputs := shape[2 if transposed else 1]) % count:
        return {}
    size = outputs // count
    rows = [
        range(index, outputs, count) if alternating else range(index * size, (index + 1) * size)
        for index in range(count)
    ]
    return {
        f"{layer}.experts.{expert}.{matrix}.{kind}": StackedPart(expert, transposed, own)
        for expert in range(shape[0])
        for matrix, own in zip(matrices, rows, strict=True)
    }
