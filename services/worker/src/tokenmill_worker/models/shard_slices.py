"""Which rectangles of which stored matrices make up a shard's projections."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenmill_worker.models.shard import Shard, scaled
from tokenmill_worker.models.spec import MlpNames, WeightNames
from tokenmill_worker.weights.slices import WeightSlice


class Sublayer(NamedTuple):
    """The projections of attention or of an MLP: those that read the residual, and its output's."""

    inputs: list[WeightSlice]
    output: WeightSlice


class ShardSlices:
    def __init__(self, shard: Shard, names: WeightNames) -> None:
        self._shard, self._spec, self._names = shard, shard.whole, names

    def table(self, module: str) -> WeightSlice:
        """Return the shard's rows of the embedding or of the output layer."""
        spec = self._spec
        return WeightSlice(
            module, (spec.vocab_size, spec.width), self._shard.vocab, range(spec.width)
        )

    def attention(self, layer: int) -> Sublayer:
        spec, names, shard, heads = self._spec, self._names, self._shard, self._spec.heads
        queries = heads.queries * heads.dim, scaled(shard.query_heads, heads.dim)
        keys = heads.keys * heads.dim, scaled(shard.key_heads, heads.dim)
        inputs = [(names.query, *queries), (names.key, *keys), (names.value, *keys)]
        return Sublayer(
            self._column_parallel(layer, inputs, spec.attention_bias),
            self._row_parallel(layer, names.attention_output, *queries, spec.attention_output_bias),
        )

    def mlp(self, layer: int) -> Sublayer:
        return self._mlp(layer, self._names.mlp, 0, self._spec.mlp_width, self._shard.mlp)

    def expert(self, layer: int, expert: int) -> Sublayer:
        names, experts = self._names.expert, self._spec.experts
        assert names and experts, "Only a mixture of experts has sparse layers."
        return self._mlp(layer, names, expert, experts.width, self._shard.expert_mlp)

    def _mlp(self, layer: int, names: MlpNames, expert: int, width: int, own: range) -> Sublayer:
        inputs = [(name.format(expert), width, own) for name in (names.gate, names.up) if name]
        biased = self._spec.mlp_bias
        return Sublayer(
            self._column_parallel(layer, inputs, biased),
            self._row_parallel(layer, names.down.format(expert), width, own, biased),
        )

    def _column_parallel(
        self, layer: int, projections: Sequence[tuple[str, int, range]], biased: bool
    ) -> list[WeightSlice]:
        """Split by outputs. A projection is a name, a number of outputs, and the shard's share."""
        width, parts = self._spec.width, []
        for index, (name, _, own) in enumerate(projections):
            together = [outputs if other == name else 0 for other, outputs, _ in projections]
            before = sum(together[:index])
            rows = range(before + own.start, before + own.stop)
            parts.append(
                self._part(layer, name, (sum(together), width), rows, range(width), biased)
            )
        return parts

    def _row_parallel(
        self, layer: int, name: str, inputs: int, own: range, biased: bool
    ) -> WeightSlice:
        width = self._spec.width
        return self._part(layer, name, (width, inputs), range(width), own, biased)

    def _part(
        self, layer: int, name: str, shape: tuple[int, int], rows: range, columns: range, bias: bool
    ) -> WeightSlice:
        module = self._names.layer.format(layer) + name
        return WeightSlice(module, shape, rows, columns, bias, self._names.transposed)
