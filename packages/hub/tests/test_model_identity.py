"""A model is its files' content: every byte of them, and nothing else."""

import json
import os
import random
import shutil
import time

import pytest

from tokenmill_config import Config, ConfigError, with_settings
from tokenmill_hub import file_digests
from tokenmill_hub.model_files import tokenizer_origin
from tokenmill_hub.model_identity import (
    ModelChanged,
    ResolvedModel,
    differences,
    resolve_for_frontend,
    resolve_model,
)

INDEX = "model.safetensors.index.json"
SHARDS = ["model-1.safetensors", "more/model-2.safetensors"]
PARTS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "modeling.py",
    "layers.py",
    *SHARDS,
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in PARTS:
        (file := tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"name": name}))
    (tmp_path / "model/config.json").write_text('{"auto_map": {"AutoModel": "modeling.Model"}}')
    (tmp_path / "model/modeling.py").write_text("# The model.\nfrom .layers import Layer")
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(SHARDS))}))
    return tmp_path / "model"


def configured(folder, **settings):
    return with_settings(Config(), {"model": folder, "trust_remote_code": True} | settings)


def resolved(folder, **settings):
    return ResolvedModel.from_json(resolve_model(configured(folder, **settings)).to_json())


def flip_a_bit(file, at=3):
    """In place, with its size and its modification time kept."""
    before, content = file.stat(), bytearray(file.read_bytes())
    content[at] ^= 1
    with file.open("r+b") as opened:
        opened.write(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_digest_that_batch_outputs_store_never_changes(folder):
    digest = resolved(folder).digest
    assert digest == "2517ee105d6d1541621f92c7dd9123b92360aa8f0c0dac7441bddd9abd51ccd1"


@pytest.mark.parametrize("name", PARTS)
def test_one_bit_of_any_part_makes_another_model(folder, name):
    model = resolved(folder)
    flip_a_bit(folder / name)
    with pytest.raises(ModelChanged, match=f"{folder / name} has other content"):
        model.checked()
    other = resolved(folder)
    assert other.digest != model.digest and differences(other.identity, model.identity)
    (folder / name).unlink()
    with pytest.raises(ModelChanged, match=name):
        model.checked()


def test_every_byte_of_a_file_of_several_pieces_counts(folder, monkeypatch):
    monkeypatch.setattr(file_digests, "_PIECE_BYTES", 8)
    monkeypatch.setattr(file_digests, "_READ_BYTES", 4)
    files = [folder / str(at) for at in range(36)]
    for at, file in enumerate(files):
        file.write_bytes(bytes(index == at for index in range(35)))
    assert len({each.digest for each in file_digests.file_digests(files).values()}) == 36


@pytest.mark.parametrize("name", ["model.safetensors", "added_tokens.json", "chat_template.json"])
def test_a_new_file_that_would_be_read_makes_another_model(folder, name):
    model = resolved(folder)
    (folder / name).write_text("{}")
    with pytest.raises(ModelChanged):
        model.checked()


def test_a_copy_elsewhere_with_other_times_and_stray_files_is_the_same_model(folder, tmp_path):
    model = resolved(folder)
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    for name in (
        "README.md",
        "train.py",
        "old.safetensors",
        "._modeling.py",
        "chat_template.jinja~",
    ):
        (copy / name).write_text("stray")
    assert resolved(copy, seed=5).digest == model.digest
    shutil.rmtree(folder)
    with pytest.raises(ModelChanged, match=f"the folder {folder} is gone"):
        model.checked()
    copy.rename(folder)
    assert model.checked().digest == model.digest


def test_code_that_only_an_override_names_is_held_too(folder):
    (code := folder / "patched.py").write_text("# The model.")
    model = resolved(folder, hf_overrides={"auto_map": {"AutoModel": "patched.Model"}})
    flip_a_bit(code)
    with pytest.raises(ModelChanged, match=f"{code} has other content"):
        model.checked()


def test_a_file_that_links_elsewhere_now_is_noticed(folder):
    (link := folder / SHARDS[0]).rename(folder / "first")
    link.symlink_to("first")
    model = resolved(folder)
    link.unlink()
    link.symlink_to("tokenizer.json")
    with pytest.raises(ModelChanged, match=SHARDS[0]):
        model.checked()


@pytest.mark.parametrize("name", ["tokenizer.json", SHARDS[1]])
def test_a_separate_tokenizer_and_a_draft_model_are_held_too(folder, tmp_path, name):
    other = shutil.copytree(folder, tmp_path / "other")
    flag = {"speculative_config": {"model": str(other)}} if name in SHARDS else {"tokenizer": other}
    model = resolved(folder, **flag)
    assert model.digest == resolved(folder).digest
    flip_a_bit(other / name)
    with pytest.raises(ModelChanged, match=f"{other / name} has other content"):
        model.checked()


def test_a_change_that_is_undone_during_a_read_is_still_refused(folder):
    with (
        pytest.raises(ModelChanged, match="while the model was loading"),
        resolved(folder).reading(),
    ):
        flip_a_bit(folder / SHARDS[0])
        flip_a_bit(folder / SHARDS[0])


def test_a_change_is_named_in_place_of_the_error_that_it_causes(folder):
    with pytest.raises(ModelChanged, match="is not an index"), resolved(folder).reading():
        (folder / INDEX).write_text("")
        raise ValueError


@pytest.fixture
def deferred(folder, monkeypatch):
    """Resolved with weights that count as large."""
    monkeypatch.setattr(file_digests, "_PIECE_BYTES", 8)
    monkeypatch.setattr(file_digests, "_READ_BYTES", 4)
    return resolve_model(configured(folder), defer_hashing=True)


def test_large_weights_can_be_read_after_the_model_is_resolved(folder, deferred):
    whole = resolved(folder)
    assert whole.identity.items() - deferred.identity.items() == {
        (mark := "the digest of the weights", whole.identity[mark])
    }
    assert not differences(deferred.checked().identity, whole.identity)
    assert deferred.with_weights_hashed() == whole


@pytest.mark.parametrize("change", [flip_a_bit, os.unlink])
def test_weights_that_change_before_they_are_read_do_not_become_the_model(folder, deferred, change):
    change(folder / SHARDS[0])
    for model in (deferred, deferred.with_weights_hashed()):
        with pytest.raises(ModelChanged, match=SHARDS[0]):
            model.checked()


def test_a_missing_shard_is_named(folder):
    (folder / SHARDS[1]).unlink()
    with pytest.raises(ConfigError, match=f"{SHARDS[1]} is missing"):
        resolved(folder)


def test_dummy_weights_are_known_by_their_seed(folder):
    digests = [resolved(folder, load_format="dummy", seed=seed).digest for seed in (None, 0, 1)]
    assert digests[0] == digests[1] and len({*digests, resolved(folder).digest}) == 3


def test_a_frontend_compares_the_weights_only_if_it_has_them_all(folder):
    engine = resolved(folder).identity
    flip_a_bit(folder / SHARDS[0])

    def differing():
        return differences(resolve_for_frontend(configured(folder), weights=True).identity, engine)

    assert "weights" in differing()
    (folder / SHARDS[1]).unlink()
    assert not differing()


@pytest.mark.parametrize(("age", "writable", "reads"), [(9, True, 1), (0, True, 2), (9, False, 2)])
def test_a_large_file_is_read_once_unless_it_is_young_or_there_is_no_cache(
    folder, monkeypatch, age, writable, reads
):
    (file := folder / SHARDS[0]).write_bytes(random.Random(0).randbytes(2**20))
    pieces, hash_piece = [], file_digests._hash_piece
    monkeypatch.setattr(file_digests, "_hash_piece", lambda p: pieces.append(p) or hash_piece(p))
    monkeypatch.setattr(time, "time_ns", lambda: file.stat().st_ctime_ns + age * 10**9)
    if not writable:
        monkeypatch.setenv("XDG_CACHE_HOME", __file__)
    first = resolved(folder).digest
    assert resolved(folder).digest == first and pieces.count((file, 0)) == reads
    time.sleep(0.02)  # The clock above hid the tick that the write fell in.
    flip_a_bit(file, at=500_001)
    assert resolved(folder).digest != first


def test_a_download_that_has_just_finished_is_read_once(folder, monkeypatch):
    (download := folder / "incomplete").write_bytes(bytes(2**20))
    time.sleep(0.02)
    download.rename(file := folder / SHARDS[0])
    first = file_digests.file_digests([file])
    monkeypatch.setattr(file_digests, "_hash_piece", None)
    assert file_digests.file_digests([file]) == first


@pytest.mark.parametrize(
    ("settings", "origin"),
    [
        ({}, None),
        ({"model": "org/model"}, "org/model"),
        ({"tokenizer": "org/tokenizer"}, "org/tokenizer"),
        ({"tokenizer_origin": "org/copied"}, "org/copied"),
    ],
)
def test_a_tokenizers_hub_name_outlives_the_change_to_folders(folder, settings, origin):
    applied = resolved(folder).applied_to(configured(folder, **settings))
    assert (applied.model.tokenizer, tokenizer_origin(applied.model)) == (str(folder), origin)
