"""The gated delta rule in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from tokenmill_worker.ops.batch import DeltaRecurrence
from tokenmill_worker.ops.delta_rule import DeltaRule
from tokenmill_worker.ops.reference.states import recurrence


def delta_rule(rule: DeltaRule, device: torch.device | str) -> DeltaRecurrence[Tensor]:
    heads = rule.heads
    rates, time_biases, gains, columns = (
        torch.tensor(array, device=device)
        for array in (rule.rates, rule.time_biases, rule.gains, heads.first_columns())
    )
    sizes = heads.key_dim, heads.key_dim, heads.value_dim, heads.value_dim
    spans = [columns[:, [i]] + torch.arange(size, device=device) for i, size in enumerate(sizes)]
    b_and_a = columns[:, 4:].T + sum(heads.widths)

    def step(row: Tensor, pieces: list[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        queries, keys, values, gates = (row[span] for span in spans)
        queries, keys = _unit(queries) / heads.key_dim**0.5, _unit(keys)
        b, a = row[b_and_a]
        decays = torch.exp(-rates * functional.softplus(a + time_biases))
        state = torch.stack(pieces) * decays[:, None, None]
        changes = b.sigmoid()[:, None] * (values - (keys[:, None] @ state)[:, 0])
        state += keys[:, :, None] * changes[:, None]
        results = (queries[:, None] @ state)[:, 0]
        normed = functional.rms_norm(results, gains.shape, gains, rule.epsilon)
        return (normed * gates).flatten(), state.unbind()

    bind = recurrence([(heads.key_dim, heads.value_dim)] * heads.values, step)
    return lambda state: lambda x, ba, batch: bind(state)(torch.cat([x, ba], dim=1), batch)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)
