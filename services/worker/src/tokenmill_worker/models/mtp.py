"""The multi-token prediction (MTP) heads that some checkpoints hold beside the model.

A head is a layer like the model's, and shares the model's embedding and output layer.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tokenmill_config import ConfigError, ParallelConfig
from tokenmill_worker.models.decoder import Decoder
from tokenmill_worker.models.draft_head import OTHER_METHODS, DraftHead, HeadSource
from tokenmill_worker.models.loader import find_layout, load_layers, load_rms_norm
from tokenmill_worker.models.mixers.gated_delta import GatedDeltaSpec
from tokenmill_worker.models.shard import cut_shards
from tokenmill_worker.models.spec import DecoderSpec, LayerSpec
from tokenmill_worker.models.weight_plan import open_weights
from tokenmill_worker.ops.arrays import Tensor
from tokenmill_worker.ops.batch import Batch
from tokenmill_worker.ops.interface import Ops, Projection
from tokenmill_worker.weights.checkpoint import Checkpoint, RandomWeights
from tokenmill_worker.weights.quantizer import Quantizer
from tokenmill_worker.weights.reader import Weights


class _Names(NamedTuple):
    """`root` has `{}` for the model's number of layers. The other names are relative to it."""

    root: str
    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    """Its inputs are the normed embedding, and then the normed hidden state."""
    final_norm: str


_DEEPSEEK = _Names("model.layers.{}.", "", "enorm", "hnorm", "eh_proj", "shared_head.norm")
_QWEN = _Names("mtp.", "layers.0.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
_HEADS = {
    "DeepseekV3ForCausalLM": _DEEPSEEK,
    "Glm4MoeForCausalLM": _DEEPSEEK,
    "Glm4MoeLiteForCausalLM": _DEEPSEEK,
    "Qwen3NextForCausalLM": _QWEN,
    "Qwen3_5ForCausalLM": _QWEN,
    "Qwen3_5ForConditionalGeneration": _QWEN,
    "Qwen3_5MoeForCausalLM": _QWEN,
    "Qwen3_5MoeForConditionalGeneration": _QWEN,
}


class MtpSource(HeadSource):
    """The first head in a model's checkpoint. Its matrices are held as the model's are."""

    def __init__(
        self, model: DecoderSpec, checkpoint: Checkpoint, quantizer: Quantizer | None, dtype: str
    ) -> None:
        if model.architecture not in _HEADS:
            raise ConfigError(
                f"The method mtp is not supported for {model.architecture}, only for "
                f"{', '.join(_HEADS)}. {OTHER_METHODS}"
            )
        self._names = names = _HEADS[model.architecture]
        self._root = root = names.root.format(model.layers)
        stored = Weights(checkpoint)
        if not stored.has(root + names.projection) and not isinstance(checkpoint, RandomWeights):
            raise ConfigError(
                f"The checkpoint has no MTP head: it lacks {root}{names.projection}.weight. "
                f"{OTHER_METHODS}"
            )
        attention = [own for own in model.mixers if not isinstance(own, GatedDeltaSpec)]
        if not attention:
            raise ConfigError(f"An MTP head needs a model with attention layers. {OTHER_METHODS}")
        self.spec = replace(
            model,
            layouts=(replace(find_layout(model, stored), layer=root + names.layer),),
            layer_specs=(LayerSpec(attention[-1], model.layer_specs[-1].sparse),),
            tied_output=True,
        )
        (whole,) = cut_shards(self.spec, ParallelConfig())
        planned, self._weights = open_weights(whole, checkpoint, quantizer, dtype)
        packings = tuple(own for own in planned.packings if own[0].role != "embedding")
        self.shard = replace(planned, vocab=range(2 * model.width), packings=packings)

    def load(
        self, ops: Ops[Tensor], model: Decoder[Tensor], max_rows: int
    ) -> tuple[Decoder[Tensor], DraftHead[Tensor]]:
        tables = model.tables
        assert tables, "One rank has the whole model."
        names, root, width = self._names, self._root, self.spec.width

        def norm(module: str) -> Callable[[Tensor], Tensor]:
            return load_rms_norm(self.spec, module, self._weights, ops)

        embedding_norm = norm(root + names.embedding_norm)
        hidden_norm = norm(root + names.hidden_norm)
        matrix = self._weights.tensor(f"{root}{names.projection}.weight", width, 2 * width)
        from_embedding = ops.linear(Projection(matrix[:, :width]))
        from_hidden = ops.linear(Projection(matrix[:, width:]))
        previous = ops.overlay(max_rows, width)

        def enter(batch: Batch[Tensor]) -> Tensor:
            rows = tables.lookup(batch.tokens)
            x = from_embedding(embedding_norm(rows))
            # The embeddings are overwritten, so that even a graph's padding rows hold numbers.
            return from_hidden(hidden_norm(previous(rows)), x)

        (layer,) = load_layers(self.shard, self._weights, ops)
        assert layer.mixing, "The head's layer attends."
        decoder = Decoder(enter, [layer], norm(root + names.final_norm), None)
        model_norm = norm(self.spec.layouts[0].final_norm)
        return model, DraftHead(
            layer.mixing.mixer.bind,
            lambda mix, batch, outputs: decoder.forward([mix], batch, outputs),
            tables.tied_output,
            previous,
            from_model=lambda hidden, rows: model_norm(ops.take(hidden, rows)),
        )
