"""Reading LoRA adapters, refusing damaged ones, and sending them to engines."""

import json
import os
import shutil
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tokenmill_config import Config, ConfigError, from_json, to_json, with_settings
from tokenmill_frontend.fleet.adapter_sender import AdapterSender
from tokenmill_frontend.lora import files
from tokenmill_frontend.lora.files import OutOfBounds, read_adapter
from tokenmill_protocol.adapters import Assembler, InvalidAdapter
from tokenmill_protocol.messages import DropAdapter
from tokenmill_protocol.sockets import encode, to_engine_decoder

A, B = (f"base_model.model.model.layers.0.self_attn.q_proj.lora_{f}.weight" for f in "AB")
ROWS = "wte.token_adapter.trainable_tokens_delta"
IN_BLOCKS = {"layers_to_transform": [0], "layers_pattern": "blocks"}
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def write(folder, tensors=(), **config):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {A: np.ones((2, 6), "f4"), B: np.ones((4, 2), "f4"), **dict(tensors)}
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps({"r": 2, "lora_alpha": 4, **config}))
    return folder


def test_the_digest_follows_the_arithmetic_and_nothing_else(tmp_path):
    def digest(name, *tensors, **config):
        return read_adapter(write(tmp_path / name, *tensors, **config)).digest

    assert digest("a") == digest("b", lora_dropout=0.1, base_model_name_or_path="x", new=None)
    others = digest("a", lora_alpha=5), digest("a", {B: np.full((4, 2), 2, "f4")}), digest("a")
    assert len(set(others)) == 3
    rows, head = {ROWS: np.ones((1, 6), "f4")}, {"lm_head.weight": np.ones((1, 6), "f4")}
    others += tuple(digest("a", rows, trainable_token_indices=[token]) for token in (1, 2))
    others += digest("a", head), digest("a", head, modules_to_save=["lm_head"])
    others += (digest("a", {"lm_head.weight": np.zeros((1, 6), "f4")}),)
    assert len(set(others)) == 8


@pytest.mark.parametrize(
    ("tensors", "config", "reason"),
    [
        ({B: None}, {}, "only one of lora_A and lora_B"),
        ({}, {"r": 3}, r"the rank 3, but its tensors have the shapes \[2, 6\]"),
        ({A: np.ones((2, 6, 1), "f4")}, {}, "shapes"),
        ({A: np.ones((2, 6), "i4"), B: np.ones((4, 2), "i4")}, {}, "stored as I32"),
        ({"q_proj.lora_magnitude_vector": np.ones(2, "f4")}, {}, "holds q_proj.lora_magnitude"),
        ({"q_proj.lora_B.bias": np.ones(2, "f4")}, {}, "holds q_proj.lora_B.bias"),
        ({"lm_head.weight": np.full((2, 2), np.inf, "f4")}, {}, "lm_head has values that are not"),
        ({A.replace(".lora_A", ""): np.ones((4, 6), "f4")}, {}, "both factors and"),
        ({}, {"trainable_token_indices": [1]}, "lacks the rows"),
        ({ROWS: np.ones((2, 6), "f4")}, {"trainable_token_indices": [1]}, "wte 1 tokens"),
        ({}, {"target_modules": "(.*)*(.*)*(.*)*x"}, "patterns that take over 0.7 seconds"),
        pytest.param(
            {},
            {"rank_pattern": {"(.*)*(.*)*x": 2}},
            "patterns that take over",
            marks=pytest.mark.slow,
        ),
        ({}, {"exclude_modules": "(" * 9999 + ")" * 9999}, "malformed pattern"),
        ({}, {"target_modules": ["q_proj"], **IN_BLOCKS}, "leaves out"),
        ({}, {"r": 0}, "malformed"),
        ({}, {"lora_alpha": float("nan")}, "malformed"),
        ({}, {"lora_alpha": None}, "missing required field `lora_alpha`"),
        ({}, {"rank_pattern": {"(": 2}}, "malformed pattern"),
        ({}, {"peft_type": "IA3"}, "IA3, not LORA"),
        ({}, {"bias": "all"}, "bias=all"),
        ({}, {"use_something_new": True}, "use_something_new, which is not implemented"),
        ({}, {"target_modules": ["v_proj"]}, "q_proj, which adapter_config.json leaves out"),
        ({}, {"target_modules": ["q_proj"], "layers_to_transform": 1}, "leaves out"),
    ],
)
def test_a_wrong_adapter_is_refused_with_the_reason(tmp_path, tensors, config, reason):
    with pytest.raises(InvalidAdapter, match=reason):
        read_adapter(write(tmp_path, tensors, **config))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_one_value_that_is_not_finite_is_found(tmp_path, dtype):
    down, up = np.full((2, 6), -60000, dtype), np.full((4, 2), 1e-7, dtype)
    assert read_adapter(write(tmp_path, {A: down, B: up})).factors[0].down == down.tobytes()
    for value in (np.nan, np.inf, -np.inf):
        up[3, 1] = value
        with pytest.raises(InvalidAdapter, match="not finite"):
            read_adapter(write(tmp_path, {A: down, B: up}))


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_file_cut_at_any_byte_is_refused(tmp_path, name):
    whole = (write(tmp_path) / name).read_bytes()
    for size in range(len(whole)):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(InvalidAdapter, match=f"{name} is (truncated|malformed)"):
            read_adapter(tmp_path)


def test_a_pickle_or_a_pipe_is_never_opened(tmp_path):
    (write(tmp_path) / WEIGHTS).rename(tmp_path / "adapter_model.bin")
    os.mkfifo(tmp_path / WEIGHTS)
    with pytest.raises(InvalidAdapter, match=r"Pickled weights \(.bin\) are never loaded"):
        read_adapter(tmp_path)


def test_nothing_outside_the_allowed_folders_is_read_or_revealed(tmp_path):
    root, outside = tmp_path / "allowed", write(tmp_path / "allowed-not")
    assert read_adapter(write(root / "good"), [str(root)])
    (root / "linked").symlink_to(outside)
    (write(root / "half") / WEIGHTS).unlink()
    (root / "half" / WEIGHTS).symlink_to(outside / WEIGHTS)
    (root / "loop").symlink_to(root / "loop")
    for path in ("../allowed-not", "../missing", "linked", "half", "loop/../linked"):
        with pytest.raises(OutOfBounds):
            read_adapter(root / path, [str(root)])
    with pytest.raises(OutOfBounds):
        read_adapter(root / "good", [])
    for name in ("\0", "x" * 300):
        with pytest.raises(InvalidAdapter):
            read_adapter(root / name, [str(root)])


def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path, monkeypatch):
    inside, outside, find = write(tmp_path / "in/a"), write(tmp_path / "out"), files._find_files

    def find_and_swap(*arguments):
        found = find(*arguments)
        shutil.rmtree(inside)
        inside.symlink_to(outside)
        return found

    monkeypatch.setattr(files, "_find_files", find_and_swap)
    with pytest.raises(InvalidAdapter, match="cannot be read"):
        read_adapter(inside, [str(tmp_path / "in")])


def test_files_that_change_while_they_are_read_are_refused(tmp_path, monkeypatch):
    parse = files.read_peft_config

    def parse_and_save(text):
        write(tmp_path, {B: np.zeros((4, 2), "f4")}, lora_alpha=400)
        return parse(text)

    monkeypatch.setattr(files, "read_peft_config", parse_and_save)
    with pytest.raises(InvalidAdapter, match="changed while they were read"):
        read_adapter(write(tmp_path))


def test_each_of_a_large_models_modules_can_have_a_pattern(tmp_path):
    kinds = [f"{kind}_proj" for kind in ("q", "k", "v", "o", "gate", "up", "down")]
    ranks = {f"model.layers.{i}.x.{kind}": 1 + i % 3 for i in range(80) for kind in kinds}
    tensors = {A: None, B: None}
    for module, rank in ranks.items():
        tensors[f"{module}.lora_A.weight"] = np.ones((rank, 1), "f4")
        tensors[f"{module}.lora_B.weight"] = np.ones((1, rank), "f4")
    adapter = read_adapter(write(tmp_path, tensors, rank_pattern=ranks, alpha_pattern=ranks))
    assert {own.module: own.rank for own in adapter.factors} == ranks
    assert {own.scale for own in adapter.factors} == {1}


def test_a_large_table_travels_in_small_messages(tmp_path):
    table = np.arange(9_000_000, dtype="f4").reshape(-1, 90)
    adapter = read_adapter(write(tmp_path, {"lm_head.weight": table, "wte.weight": table[:9]}))
    assembler, decoder, frames = Assembler(), to_engine_decoder(), [*map(encode, adapter.parts())]
    assert max(map(len, frames)) < table.nbytes / 2
    *early, joined = (assembler.add(decoder.decode([frame])) for frame in frames)
    assert not any(early)
    assert (joined.factors, joined.saved) == (adapter.factors, adapter.saved)
    assert joined.saved[0].data == table.tobytes()


def test_lora_modules_takes_vllms_spellings():
    def modules(value, enable_lora=True):
        config = with_settings(Config(), {"enable_lora": enable_lora, "lora_modules": value})
        return from_json(to_json(config)).lora.modules

    both, entry = [("a", "/x=y", None), ("b", "c/d", "e")], {"name": "b", "path": "c/d"}
    entry["base_model_name"] = "e"
    for value in (["a=/x=y", entry], ["a=/x=y", json.dumps(entry)], json.dumps(["a=/x=y", entry])):
        assert modules(value) == both
    for wrong in ("a", "a=", "{", {"name": "a"}, {"name": 1, "path": "b"}, entry | {"x": 1}):
        with pytest.raises(ConfigError, match="Write NAME=PATH"):
            modules(wrong)
    with pytest.raises(ConfigError, match="two adapters called a"):
        modules(["a=b", "a=c"])
    with pytest.raises(ConfigError, match="needs --enable-lora"):
        modules("a=b", enable_lora=False)


def test_an_engine_is_sent_an_adapter_once_and_told_when_it_is_gone(tmp_path):
    connection, adapter = mock.Mock(), read_adapter(write(tmp_path))
    sender = AdapterSender(connection, None)
    expected = [*adapter.parts(), DropAdapter(adapter.digest)]
    for _ in range(2):
        sender.send(adapter)
        sender.drop_unused()
    assert connection.send.call_count == 1
    del adapter
    sender.drop_unused()
    assert [call.args[0] for call in connection.send.call_args_list] == expected
