"""EAGLE-3 heads, which are published apart from their models.

A head reads the inputs of three of the model's layers. It is a Llama layer whose attention sees the
token's embedding beside the hidden state, and it has logits for only the commonest tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tokenmill_config import ConfigError
from tokenmill_worker.models.config_fields import Fields
from tokenmill_worker.models.decoder import Decoder, Layer
from tokenmill_worker.models.describe import describe
from tokenmill_worker.models.draft_head import DraftHead, HeadSource
from tokenmill_worker.models.loader import load_rms_norm
from tokenmill_worker.models.mixers.mixer import Mix
from tokenmill_worker.models.projections import Projections
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.models.spec import DecoderSpec
from tokenmill_worker.models.weight_plan import FormatCounts
from tokenmill_worker.ops.arrays import Ints, Tensor
from tokenmill_worker.ops.batch import Batch
from tokenmill_worker.ops.interface import Linear, Ops
from tokenmill_worker.weights.checkpoint import Checkpoint
from tokenmill_worker.weights.quantization import open_precision
from tokenmill_worker.weights.quantizer import Quantizer
from tokenmill_worker.weights.reader import Weights
from tokenmill_worker.weights.slices import WeightSlice

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# Options that are supported only at these values.
_FIXED = {
    "num_hidden_layers": 1,
    "model_type": "llama",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "logit_scale": 1,
    "norm_before_fc": False,
    "norm_output": False,
    "parallel_drafting": False,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
}


class Eagle3Source(HeadSource):
    """Reads the authors' and SpecForge's format, and that of the speculators library."""

    def __init__(
        self,
        written: Fields,
        model: DecoderSpec,
        checkpoint: Checkpoint,
        quantizer: Quantizer | None,
        dtype: str,
    ) -> None:
        self.spec = spec = _describe(written, model)
        self._layers = _layers_read(written, model.layers)
        self._norms_residual = bool(written.get("norm_before_residual"))
        precision = open_precision(dtype, checkpoint, quantizer)
        self._weights = weights = Weights(checkpoint, quantizer, precision)
        if checkpoint.names and not weights.has("fc"):
            raise ConfigError("The draft model is not an EAGLE-3 head: it lacks fc.weight.")
        self._prefix = "layers.0." if weights.has("layers.0") else "midlayer."
        size = written.get("draft_vocab_size") or spec.vocab_size
        self._vocabulary = _vocabulary(checkpoint, size, model.vocab_size)
        self._matmuls = self._slices(size)

        counts = FormatCounts(precision)
        for role, parts in self._matmuls.items():
            sensitive = role not in ("gate and up", "down", "attention output")
            if layout := quantizer and quantizer.lay_out(parts, sensitive, role == "embedding"):
                counts.add_packed(role, parts, layout)
            else:
                counts.add_plain(parts, weights)
        beyond_a_layer = 3 * spec.width + sum(spec.attention[0].heads.widths) + size
        table = range(beyond_a_layer + spec.vocab_size * ("embedding" in self._matmuls))
        whole = Shard(spec, range(1), 0, 1, range(spec.mlp_width), range(0), table)
        self.shard = counts.planned(whole)

    def load(
        self, ops: Ops[Tensor], model: Decoder[Tensor], max_rows: int
    ) -> tuple[Decoder[Tensor], DraftHead[Tensor]]:
        assert model.tables, "One rank has the whole model."
        spec, weights, matmuls, at = self.spec, self._weights, self._matmuls, self._prefix

        def linear(role: str) -> Linear[Tensor]:
            return ops.linear(*map(weights.projection, matmuls[role]))

        def norm(module: str) -> Callable[[Tensor], Tensor]:
            return load_rms_norm(spec, module, weights, ops)

        own = matmuls.get("embedding")
        lookup = (ops.embedding(weights.matrix(own[0])) if own else model.tables).lookup
        embedding_norm, hidden_norm = norm(at + "input_layernorm"), norm(at + "hidden_norm")
        mlp_norm, final_norm = norm(at + "post_attention_layernorm"), norm("norm")
        from_embedding, from_hidden = linear("qkv 0"), linear("qkv 1")
        output, down, logits = linear("attention output"), linear("down"), linear("logits")
        gate_and_up = map(weights.projection, matmuls["gate and up"])
        activated = ops.activated_linear(spec.activation, *gate_and_up)
        fuse = [linear(f"fc {index}") for index in range(3)]
        weights.refuse_unread(["d2t", "t2d", "*rotary_emb.inv_freq"])
        previous, norms_residual = ops.overlay(max_rows, spec.width), self._norms_residual
        kept = [ops.upload(np.zeros((max_rows, spec.width), np.float32)) for _ in fuse]

        def run(mix: Mix[Tensor], batch: Batch[Tensor], outputs: bool) -> Tensor:
            rows = lookup(batch.tokens)
            qkv = from_embedding(embedding_norm(rows))
            hidden = previous(rows)
            normed = hidden_norm(hidden)
            mixed = mix(from_hidden(normed, qkv), batch)
            if not outputs:
                return mixed
            x = output(mixed, normed if norms_residual else hidden)
            return down(activated(mlp_norm(x)), x)

        def from_model(_: Tensor, rows: Sequence[int]) -> Tensor:
            low, middle, high = (ops.take(inputs, rows) for inputs in kept)
            return fuse[2](high, fuse[1](middle, fuse[0](low)))

        layers, attention = list(model.layers), spec.attention[0]
        for index, inputs in zip(self._layers, kept, strict=True):
            layers[index] = _keeping_input(layers[index], inputs, ops)
        return replace(model, layers=layers), DraftHead(
            lambda cache, binding: attention.bind(ops, cache, binding),
            run,
            lambda hidden: logits(final_norm(hidden)),
            previous,
            from_model,
            self._vocabulary,
        )

    def _slices(self, draft_vocab_size: int) -> dict[str, list[WeightSlice]]:
        """A matrix whose input is several vectors side by side becomes a matmul for each."""
        spec, width = self.spec, self.spec.width
        layer, top = Projections(width, self._prefix), Projections(width)
        qkv, output = spec.attention[0].sublayer(layer)
        inner = range(spec.mlp_width)
        gate_and_up = [(f"mlp.{name}_proj", len(inner), inner) for name in ("gate", "up")]
        matmuls = {
            "attention output": [output],
            "gate and up": layer.column_parallel(gate_and_up),
            "down": [layer.row_parallel("mlp.down_proj", len(inner), inner)],
            "logits": top.row_ranges("lm_head", draft_vocab_size, [range(draft_vocab_size)]),
        }
        thirds = [range(index * width, (index + 1) * width) for index in range(3)]
        for index, columns in enumerate(thirds):
            matmuls[f"fc {index}"] = [top.row_parallel("fc", 3 * width, columns)]
        for index, columns in enumerate(thirds[:2]):
            matmuls[f"qkv {index}"] = [
                part._replace(shape=(part.shape[0], 2 * width), columns=columns) for part in qkv
            ]
        if self._weights.has("embed_tokens"):
            size = spec.vocab_size
            matmuls["embedding"] = top.row_ranges("embed_tokens", size, [range(size)])
        return matmuls


def _describe(written: Fields, model: DecoderSpec) -> DecoderSpec:
    layer = written.get("transformer_layer_config") or written
    options = {**written, **layer, **(written.get("eagle_config") or {})}
    for key, value in _FIXED.items():
        if options.get(key) not in (None, value):
            raise ConfigError(f"An EAGLE-3 head whose {key} is {options[key]!r} is not supported.")
    spec = describe({**layer, "architectures": None}, None)
    reads = written.get("target_hidden_size") or spec.width
    if (spec.width, reads, spec.vocab_size) != (model.width, model.width, model.vocab_size):
        raise ConfigError(
            f"The EAGLE-3 head has a hidden size of {spec.width}, reads one of {reads} and knows "
            f"{spec.vocab_size} tokens, but the model has {model.width} and {model.vocab_size}. "
            "Give --speculative-config a head that was trained for this model."
        )
    return replace(spec, tied_output=True, max_positions=model.max_positions)


def _layers_read(written: Fields, layers: int) -> list[int]:
    """Return the model's layers whose inputs the head reads."""
    nested = (written.get("eagle_config") or {}).get(_LAYER_IDS)
    ids = nested or written.get(_LAYER_IDS) or [2, layers // 2, layers - 3]
    if not (isinstance(ids, list) and len(ids) == 3 and all(isinstance(id, int) for id in ids)):
        raise ConfigError(f"The EAGLE-3 head's {_LAYER_IDS} must be three numbers, not {ids!r}.")
    # `eagle_config` names the layers whose outputs are read.
    read = [id + bool(nested) for id in ids]
    if min(read) < 0 or max(read) >= layers:
        raise ConfigError(
            f"The EAGLE-3 head reads the inputs of the layers {read}, but the model has {layers}."
        )
    return read


def _vocabulary(checkpoint: Checkpoint, size: int, model_size: int) -> Ints | None:
    if size == model_size:
        return None
    # d2t holds each token's number in the model, less its number in the head.
    offsets = checkpoint.raw("d2t") if checkpoint.names else np.zeros(size, np.int64)
    tokens = offsets.ravel() + np.arange(offsets.size)
    if len(tokens) != size or tokens.min() < 0 or tokens.max() >= model_size:
        raise ConfigError(
            f"The EAGLE-3 head's d2t does not lead from its {size} tokens to the model's "
            f"{model_size}."
        )
    return np.array(tokens, np.int32)


def _keeping_input(layer: Layer[Tensor], kept: Tensor, ops: Ops[Tensor]) -> Layer[Tensor]:
    """Return a layer that also copies its input to `kept`."""
    first = layer.mixing or layer.feed_forward
    assert first, "A layer has a mixer or a feed-forward part."

    def norm(x: Tensor) -> Tensor:
        ops.copy_rows(x, kept)
        return first.norm(x)

    if layer.mixing:
        return replace(layer, mixing=replace(layer.mixing, norm=norm))
    return replace(
        layer, feed_forward=layer.feed_forward and replace(layer.feed_forward, norm=norm)
    )
