"""A real tokenizer, shared by the tests of grammars."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from .random_model import Model


@pytest.fixture(scope="session")
def tokenizer_json():
    return Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))


@pytest.fixture(scope="session")
def model(tokenizer_json):
    return Model(tokenizer_json)
