"""Deciding what is quantised and how, from --quantization and config.json."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill_config import Config, ConfigError
from tokenmill_worker.host import usable_cores
from tokenmill_worker.models.loader import find_layout
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.models.shard_slices import Block, Parts
from tokenmill_worker.models.spec import Packing
from tokenmill_worker.ops.precision import Precision, choose_precision, exact_dtype
from tokenmill_worker.weights.checkpoint import Checkpoint
from tokenmill_worker.weights.formats.registry import open_format
from tokenmill_worker.weights.quantizer import Quantizer, Rounding, Unpacking
from tokenmill_worker.weights.reader import Part, Weights
from tokenmill_worker.weights.regrouping import Layout
from tokenmill_worker.weights.rounding import Rounder

_log = logging.getLogger(__name__)

_ROUNDED = {"int8": 8, "int4": 4}


class _Fused(NamedTuple):
    role: str
    parts: list[Part]

    @property
    def delicate(self) -> bool:
        """Measured: four more bits do the most good here. See docs/quantization.md."""
        return self.role in ("qkv", "embedding", "logits", "copy")


def take_scheme(written: dict[str, Any]) -> Any:
    """Removes from config.json what it says of quantisation, which is no part of the model."""
    scheme, older = (
        written.pop(key, None) for key in ("quantization_config", "compression_config")
    )
    return scheme or older or (written.get("text_config") or {}).get("quantization_config")


def open_quantizer(config: Config, declared: Any, checkpoint: Checkpoint) -> Quantizer | None:
    asked = config.model.quantization
    if not declared:
        if any(name.endswith((".qweight", ".weight_packed")) for name in checkpoint.names):
            raise ConfigError(
                "The weights are quantised, but config.json has no quantization_config to say how. "
                "Give one, with its quant_method, in --hf-overrides."
            )
        if asked and asked not in _ROUNDED:
            raise ConfigError(
                f"--quantization {asked} is for checkpoints that are stored that way, and this one "
                "is not quantised. Use --quantization int8 or int4, which quantise it as it loads."
            )
        rounder = Rounder(config.device.cpu_threads or usable_cores())
        return Quantizer(Rounding(_ROUNDED[asked], checkpoint, rounder)) if asked else None

    method, reader = open_format(declared)
    if config.model.load_format == "dummy":
        raise ConfigError(
            f"--load-format dummy cannot make {method} weights. Add --quantization int8 or int4, "
            """and --hf-overrides '{"quantization_config": null}'."""
        )
    if asked not in (None, method):
        raise ConfigError(
            f"--quantization {asked} does not fit this checkpoint, which is already quantised as "
            f"{method}. Leave the flag out."
        )
    return Quantizer(Unpacking(method, declared, checkpoint, reader))


def open_precision(dtype: str, checkpoint: Checkpoint, quantizer: Quantizer | None) -> Precision:
    precision = choose_precision(dtype, checkpoint.weights_by_dtype(), quantizer is not None)
    if quantizer and isinstance(quantizer.source, Rounding):
        return precision._replace(stored=frozenset())  # The user has asked for their rounding.
    return precision


def open_weights(
    shard: Shard, checkpoint: Checkpoint, quantizer: Quantizer | None, dtype: str = "auto"
) -> tuple[Shard, Weights]:
    """The shard comes back knowing how its matrices will be held."""
    precision = open_precision(dtype, checkpoint, quantizer)
    weights, tally = Weights(checkpoint, quantizer, precision), Tally(precision)
    if quantizer is None and (precision.asked or len(precision.stored) < 2):
        return tally.planned(shard), weights
    for fused in _fused_matrices(shard, weights):
        role, parts = fused
        layout = quantizer and quantizer.lay_out(parts, fused.delicate, role == "embedding")
        if role == "copy":
            continue
        if layout:
            tally.add_packed(role, parts, layout)
        elif quantizer and any(quantizer.source.find(part, fused.delicate) for part in parts):
            tally.add_widened(parts)
        else:
            tally.add_plain(parts, weights)
    return tally.planned(shard), weights


class Tally:
    """Counts a shard's matrices by how they will be held, and logs what a user would not expect."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self._packings: Counter[Packing] = Counter()
        self._widened: list[str] = []
        self._float32_parameters = 0

    def add_packed(self, role: str, parts: Sequence[Part], layout: Layout) -> None:
        sizes = sum(len(part.rows) for part in parts), layout.inputs, layout.depth
        reordered = layout.order is not None
        packing = Packing(role, *sizes, layout.bits, layout.group, reordered, layout.exponent_bits)
        self._packings[packing] += 1

    def add_widened(self, parts: Sequence[Part]) -> None:
        self._widened.append(parts[0].module)
        if not self._precision.asked:
            self._add_float32(parts)

    def add_plain(self, parts: Sequence[Part], weights: Weights) -> None:
        if not self._precision.asked and exact_dtype([*map(weights.plain, parts)]) == "float32":
            self._add_float32(parts)

    def planned(self, shard: Shard) -> Shard:
        precision = self._precision
        if self._widened:
            _log.warning(
                "%d quantised matrices, such as %s, are held unpacked, which takes more memory: "
                "each is fused with one of another kind, or has groups that the kernels cannot "
                "follow.",
                *(len(self._widened), self._widened[0]),
            )
        if precision.rounded and not precision.asked:
            _log.info(
                "The checkpoint's float32 matrices are rounded to bfloat16. --dtype float16 keeps "
                "3 more bits of each weight, and --dtype float32 all, on the reference backend."
            )
        return replace(
            shard,
            packings=tuple(self._packings.items()),
            float32_parameters=self._float32_parameters,
            precision=precision,
        )

    def _add_float32(self, parts: Sequence[Part]) -> None:
        self._float32_parameters += sum(len(part.rows) * len(part.columns) for part in parts)


def _fused_matrices(shard: Shard, weights: Weights) -> Iterator[_Fused]:
    spec, names = shard.whole, find_layout(shard.whole, weights)
    parts = Parts(shard, names)

    def both(block: Block, inward: str, outward: str) -> list[_Fused]:
        return [_Fused(inward, block.inward), _Fused(outward, [block.outward])]

    if shard.first or (shard.last and spec.tied_output):
        yield _Fused("embedding", [parts.table(names.embedding)])
    if shard.last and (not spec.tied_output or weights.has(names.output)):
        # A copy of a tied table is laid out in case it differs, but it nearly never does.
        yield _Fused("copy" if spec.tied_output else "logits", [parts.table(names.output)])
    for layer in shard.layers:
        yield from both(parts.attention(layer), "qkv", "attention output")
        if spec.experts and spec.layer_specs[layer].sparse:
            for expert in range(spec.experts.count):
                yield from both(parts.expert(layer, expert), "expert gate and up", "expert down")
        else:
            yield from both(parts.mlp(layer), "gate and up", "down")
