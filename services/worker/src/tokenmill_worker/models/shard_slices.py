"""Which rectangles of which stored matrices make up a shard's projections."""

from tokenmill_worker.models.projections import Projections, Sublayer
from tokenmill_worker.models.shard import Shard
from tokenmill_worker.models.spec import MlpNames, WeightNames
from tokenmill_worker.weights.slices import WeightSlice


class ShardSlices:
    def __init__(self, shard: Shard, names: WeightNames) -> None:
        self._shard, self._spec, self._names = shard, shard.whole, names

    def table(self, module: str) -> WeightSlice:
        """Return the shard's rows of the embedding or of the output layer."""
        spec = self._spec
        return WeightSlice(
            module, (spec.vocab_size, spec.width), self._shard.vocab, range(spec.width)
        )

    def projections(self, layer: int) -> Projections:
        names = self._names
        return Projections(self._spec.width, names.layer.format(layer), names.transposed)

    def mlp(self, layer: int) -> Sublayer:
        return self._mlp(layer, self._names.mlp, 0, self._spec.mlp_width, self._shard.mlp)

    def expert(self, layer: int, expert: int) -> Sublayer:
        names, experts = self._names.expert, self._spec.experts
        assert names and experts, "Only a mixture of experts has sparse layers."
        return self._mlp(layer, names, expert, experts.width, self._shard.expert_mlp)

    def _mlp(self, layer: int, names: MlpNames, expert: int, width: int, own: range) -> Sublayer:
        inputs = [(name.format(expert), width, own) for name in (names.gate, names.up) if name]
        projections, biased = self.projections(layer), self._spec.mlp_bias
        return Sublayer(
            projections.column_parallel(inputs, biased),
            projections.row_parallel(names.down.format(expert), width, own, biased),
        )
