"""Which part of the model each rank holds."""

import math
from dataclasses import dataclass, field, replace

from tokenmill_config import ConfigError, ParallelConfig
from tokenmill_worker.models.spec import DecoderSpec, Packing
from tokenmill_worker.ops.precision import Precision


@dataclass(frozen=True)
class Shard:
    """One rank's part of the model: a pipeline stage's layers, and a share of each of them.

    Ranks are numbered stage by stage, so that those that communicate most are on one machine.
    """

    whole: DecoderSpec
    layers: range
    tensor_rank: int
    query_heads: range
    key_heads: range
    mlp: range
    expert_mlp: range
    vocab: range
    packings: tuple[tuple[Packing, int], ...] = ()
    float32_parameters: int = 0
    precision: Precision = field(default_factory=Precision)

    @property
    def first(self) -> bool:
        return self.layers.start == 0

    @property
    def last(self) -> bool:
        return self.layers.stop == self.whole.layers

    def share(self, width: int) -> range:
        """Return this rank's part of `range(width)`, in proportion to its attention heads."""
        own, whole = self.query_heads, self.whole.heads.queries
        return range(width * own.start // whole, width * own.stop // whole)

    @property
    def spec(self) -> DecoderSpec:
        """The spec of a model that is the size of this shard."""
        whole = self.whole
        return replace(
            whole,
            vocab_size=len(self.vocab) if self.first or self.last else 0,
            tied_output=whole.tied_output or self.first != self.last,
            mlp_width=len(self.mlp),
            layer_specs=whole.layer_specs[self.layers.start : self.layers.stop],
            experts=whole.experts and replace(whole.experts, width=len(self.expert_mlp)),
            heads=replace(whole.heads, queries=len(self.query_heads), keys=len(self.key_heads)),
            packings=self.packings,
            float32_parameters=self.float32_parameters,
        )


def cut_shards(spec: DecoderSpec, parallel: ParallelConfig) -> list[Shard]:
    """Return each rank's shard."""
    ranks, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    expert_width = spec.experts.width if spec.experts else spec.mlp_width
    most = min(spec.heads.queries, spec.mlp_width, expert_width, spec.vocab_size)
    if ranks > most:
        raise ConfigError(
            f"--tensor-parallel-size {ranks} leaves a rank with nothing of a model that has "
            f"{spec.heads.queries} attention heads. Use {most} or less, and "
            "--pipeline-parallel-size for more workers."
        )
    if stages > spec.layers:
        raise ConfigError(
            f"--pipeline-parallel-size {stages} is more than the model's {spec.layers} layers. "
            f"Use {spec.layers} or less, and --tensor-parallel-size for more workers."
        )
    heads = _split_heads(spec.heads.queries, spec.heads.keys, ranks)
    mlp, vocab = _split_aligned(spec.mlp_width, ranks), _split_aligned(spec.vocab_size, ranks)
    expert_mlp = _split_aligned(expert_width, ranks)
    return [
        Shard(spec, layers, rank, *heads[rank], mlp[rank], expert_mlp[rank], vocab[rank])
        for layers in _split(range(spec.layers), stages)
        for rank in range(ranks)
    ]


def _split_heads(queries: int, keys: int, ranks: int) -> list[tuple[range, range]]:
    """Return each rank's query heads and KV heads.

    With more ranks than KV heads, a KV head is replicated and its query heads are divided.
    """
    group = queries // keys
    if ranks <= keys:
        return [(scaled(own, group), own) for own in _split(range(keys), ranks)]
    return [
        (own, range(key, key + 1))
        for key, sharers in enumerate(_split(range(ranks), keys))
        for own in _split(range(key * group, (key + 1) * group), len(sharers))
    ]


def _split_aligned(size: int, parts: int) -> list[range]:
    """Cut where the kernels' tiles end, as far as that leaves the parts about equal."""
    unit = math.gcd(size, 128)
    while unit > 1 and size // unit < 4 * parts:
        unit //= 2
    return [scaled(units, unit) for units in _split(range(size // unit), parts)]


def _split(whole: range, parts: int) -> list[range]:
    """The longer parts come first, because the last stage also has the logits to compute."""
    ends = [math.ceil(len(whole) * part / parts) for part in range(parts + 1)]
    return [whole[ends[part] : ends[part + 1]] for part in range(parts)]


def scaled(units: range, size: int) -> range:
    return range(units.start * size, units.stop * size)
