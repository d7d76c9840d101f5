"""Choosing each row's experts, in plain torch."""

import torch
from torch import Tensor

from tokenmill_worker.ops.interface import Routing


def choose_experts(routing: Routing, logits: Tensor, choice_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's experts and their weights."""
    scores = logits.sigmoid() if routing.scoring == "sigmoid" else logits.softmax(-1)
    keys = scores + choice_bias
    if routing.chosen_groups < routing.groups:
        grouped = keys.view(len(keys), routing.groups, -1)
        dropped = _ranked(grouped.topk(2).values.sum(-1))[:, routing.chosen_groups :]
        grouped[torch.arange(len(keys), device=keys.device)[:, None], dropped] = -torch.inf
    chosen = _ranked(keys)[:, : routing.chosen]
    weights = scores.gather(1, chosen)
    if routing.normalized:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.epsilon)
    return chosen, weights * routing.scale


def _ranked(keys: Tensor) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)
