"""The CUDA backend's gated delta rule."""

from collections.abc import Callable

from torch import Tensor

from tokenmill_kernels.cuda import delta
from tokenmill_kernels.cuda.gpu import Gpu
from tokenmill_kernels.cuda.states import States
from tokenmill_worker.ops.batch import Batch, DeltaRecurrence, LayerState
from tokenmill_worker.ops.delta_rule import DeltaRule


def delta_rule(gpu: Gpu, rule: DeltaRule) -> DeltaRecurrence[Tensor]:
    weights = delta.DeltaWeights(
        columns=gpu.upload(rule.heads.first_columns()),
        rates=gpu.upload(rule.rates),
        time_biases=gpu.upload(rule.time_biases),
        gains=gpu.upload(rule.gains),
        width=sum(rule.heads.widths),
        key_dim=rule.heads.key_dim,
        epsilon=rule.epsilon,
    )

    def bind(state: LayerState[Tensor]) -> Callable[[Tensor, Tensor, Batch[Tensor]], Tensor]:
        cache = state.memory, state.page_bytes, gpu.upload(state.pieces)

        def run(x: Tensor, ba: Tensor, batch: Batch[Tensor]) -> Tensor:
            tables = batch.tables[state.table : state.table + 3]
            states = States(*cache, tables, batch.blocks, batch.positions)
            return delta.delta_rule(gpu, weights, x, ba, states)

        return run

    return bind
