"""MTP and EAGLE-3 heads on an emulated GPU."""

import pytest

from tests.support.in_process import InProcess
from tokenmill_protocol.messages import Generate, Sampling
from tokenmill_worker.speculation.cost_model import StepTimes

from ..support.eagle3_heads import Eagle3Head
from ..support.mtp_heads import WithHead


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_a_head_drafts_from_graphs_and_changes_no_answer(tmp_path, machine, monkeypatch, method):
    drafting = {"method": method, "num_speculative_tokens": 2}
    if method == "eagle3":
        head = Eagle3Head(tmp_path, predictive=True)
        folder, drafting["model"] = head.model_folder, str(head.folder)
    else:
        folder = WithHead(tmp_path, "qwen3_5_text", predictive=True).folder
    times = (StepTimes([1, 2], [seconds] * 2) for seconds in (1, 0.001))
    monkeypatch.setattr("tokenmill_worker.startup.speculation.time_steps", lambda *_: next(times))
    small = {"max_num_batched_tokens": 5, "max_cudagraph_capture_size": 1, "max_model_len": 16}
    plain, served = (
        InProcess(folder, speculative_config=how, async_scheduling=False, **small)
        for how in (None, drafting)
    )
    requests = [Generate(0, [5, 9, 7], 4, Sampling(seed=3, logprobs=0))]
    assert served.answer_all(requests) == plain.answer_all(requests)
    assert served.facts.backend.startswith("cuda") and served.accepted == served.drafted == 2
