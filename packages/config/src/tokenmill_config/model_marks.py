"""Telling whether two services have the same model, when a frontend may lack the weights."""

import zlib
from collections.abc import Mapping
from pathlib import Path

from tokenmill_config.folders import user_path
from tokenmill_config.model_files import locate, locate_tokenizer
from tokenmill_config.settings import ModelConfig

_WEIGHT_SAMPLES = 16
_SAMPLE_BYTES = 1024


def model_marks(model: ModelConfig, *, weights: bool) -> dict[str, str]:
    """Checksums of the files at hand, by name. They catch mistakes, and add little to a start."""
    folder = locate(model, weights=weights)
    marks = {
        file.name: f"{zlib.crc32(file.read_bytes()):08x}"
        for file in (folder / "config.json", locate_tokenizer(model) / "tokenizer.json")
        if file.is_file()
    }
    if folder != user_path(model.model):
        marks["name"] = model.model.lower()
    shards = [file for file in folder.glob("*.safetensors") if file.is_file()]
    if shards and model.load_format != "dummy":
        marks[min(shards).name] = _sample(min(shards))
    return marks


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """In words, or nothing if the marks that both have agree."""
    return "; ".join(
        f"{key} is {mark} here and {theirs[key]} there"
        for key, mark in ours.items()
        if theirs.get(key, mark) != mark
    )


def _sample(path: Path) -> str:
    size, checksum = path.stat().st_size, 0
    with path.open("rb", buffering=0) as file:
        for part in range(_WEIGHT_SAMPLES):
            file.seek(size * (2 * part + 1) // (2 * _WEIGHT_SAMPLES))
            checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return f"{checksum:08x}"
