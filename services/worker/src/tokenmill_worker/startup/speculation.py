"""From `--speculative-config` and the placed models to a `Speculator`."""

from typing import Any

from tokenmill_config import Config
from tokenmill_worker.ops.interface import Batch, Ints, Ops
from tokenmill_worker.speculation.cost_model import time_steps
from tokenmill_worker.speculation.draft_model import DraftModel
from tokenmill_worker.speculation.ngram import Lookup
from tokenmill_worker.speculation.speculator import Speculator
from tokenmill_worker.startup.placement import Model


def start_speculator(
    config: Config, ops: Ops[Any], model: Model, shared_vocab: int
) -> Speculator | None:
    """Every rank must call it, because it runs the model."""
    wanted, block_size = config.scheduler.speculative_config, config.cache.block_size
    if wanted is None:
        return None
    times = time_steps(ops, model.forward, _most_rows(model), block_size)
    if (draft := model.draft) is None:
        return Speculator(Lookup(wanted.prompt_lookup_min, wanted.prompt_lookup_max), times)
    logits, plan = draft.logits, draft.plan
    assert logits, "A draft model is whole."

    def one_pass(batch: Batch[Ints]) -> Any:
        return logits(ops.take(draft.forward(batch), range(len(batch.tokens))[: ops.logit_rows]))

    drafter = DraftModel(
        ops,
        draft.forward,
        logits,
        time_steps(ops, one_pass, _most_rows(draft), block_size),
        shared_vocab,
        plan.max_model_len,
        plan.max_step_tokens,
        block_size,
    )
    return Speculator(drafter, times)


def _most_rows(model: Model) -> int:
    return min(model.plan.max_step_tokens, model.plan.max_model_len)
