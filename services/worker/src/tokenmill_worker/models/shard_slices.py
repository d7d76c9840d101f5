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

    def mlp(self, layer: int) -> Sublayer | None:
        """Return the MLP that every token goes through: the dense one, or the shared expert."""
        spec, shard, own = self._spec, self._shard, self._spec.layer_specs[layer]
        if own.dense:
            return self._mlp(layer, self._names.mlp, spec.mlp_width, shard.mlp, spec.mlp_bias)
        if not (own.sparse and spec.experts and spec.experts.shared_width):
            return None
        names = self._names.shared_expert
        assert names, "A family with a shared expert names it."
        return self._mlp(layer, names, spec.experts.shared_width, shard.shared_mlp, spec.mlp_bias)

    def expert(self, layer: int, expert: int) -> Sublayer:
        names, experts = self._names.expert, self._spec.experts
        assert names and experts, "Only a mixture of experts has sparse layers."
        gate = names.gate and names.gate.format(expert)
        own = MlpNames(gate, names.up.format(expert), names.down.format(expert))
        return self._mlp(layer, own, experts.width, self._shard.expert_mlp, experts.biased)

    def _mlp(self, layer: int, names: MlpNames, width: int, own: range, biased: bool) -> Sublayer:
        inputs = [(name, width, own) for name in (names.gate, names.up) if name]
        projections = self.projections(layer)
        return Sublayer(
            projections.column_parallel(inputs, biased),
            projections.row_parallel(names.down, width, own, biased),
        )
