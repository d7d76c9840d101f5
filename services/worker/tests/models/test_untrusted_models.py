"""A model's folder cannot have a pickle loaded or code fetched, even by transformers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations import hub_kernels

from tokenmill_config import ConfigError

from ..support.tiny_checkpoints import ours, save


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("honest"), "granite")
    return folder, ours(folder, dtype="float32")


@pytest.fixture
def folder(honest, tmp_path, monkeypatch):
    """With the weights as pickles too. Loading one, or asking for a kernel, fails the test."""
    folder = shutil.copytree(honest[0], tmp_path / "model")
    for name in ("adapter_model.bin", "pytorch_model.bin"):
        torch.save(load_file(folder / "model.safetensors"), folder / name)
    monkeypatch.setattr(torch, "load", lambda path, **_: pytest.fail(f"Unpickled {path}."))
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: pytest.fail(f"Ran {name}."))
    return folder


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("config.json", {"transformers_weights": "adapter_model.bin"}),
        ("config.json", {"attn_implementation": "some/kernel"}),
        ("adapter_config.json", {"peft_type": "LORA", "target_modules": ["q_proj"]}),
    ],
)
def test_a_file_that_points_to_a_pickle_or_to_code_is_not_followed(honest, folder, file, keys):
    written = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(written | keys))
    assert ours(folder, dtype="float32") == pytest.approx(honest[1], abs=1e-4)


def test_a_config_cannot_name_weights_outside_its_folder(honest, folder):
    named = {"transformers_weights": str(honest[0] / "model.safetensors")}
    written = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(written | named))
    with pytest.raises(ConfigError, match="inside the folder"):
        ours(folder, dtype="float32")


@pytest.mark.parametrize("indexed", [False, True])
def test_pickles_alone_are_refused(folder, indexed):
    (folder / "model.safetensors").unlink()
    if indexed:
        index = {"metadata": {}, "weight_map": {"lm_head.weight": "pytorch_model.bin"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ConfigError, match="unreadable" if indexed else "never loaded"):
        ours(folder)
