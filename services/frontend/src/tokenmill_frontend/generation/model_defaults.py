"""Sampling defaults and end-of-sequence ids, from generation_config.json and the flags over it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenmill_config import Config, ConfigError
from tokenmill_config.folders import user_path
from tokenmill_hub.json_files import read_optional_object

_FILE = "generation_config.json"
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Penalty = Annotated[float, msgspec.Meta(ge=-2, le=2)]


class GenerationConfig(msgspec.Struct, frozen=True):
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_p: _Share = 1.0
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = 0
    min_p: _Share = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    skip_special_tokens: bool = True
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """The length of an answer whose request gives none."""
    eos_token_ids: list[int] = msgspec.field(name="eos_token_id", default_factory=list)
    """Where there are none, those of config.json count."""
    max_tokens_ceiling: int | None = None
    """A `max_new_tokens` that the operator chose also caps the requests that give a length."""


def load_generation_config(model_folder: Path, config: Config) -> GenerationConfig:
    source = config.frontend.generation_config
    models = read_optional_object(model_folder / _FILE)
    folders = {} if source in ("auto", "vllm") else _read_chosen_folder(source)
    overrides = config.frontend.override_generation_config
    chosen = folders | overrides
    # Without its end-of-sequence ids the model would never stop, so those count from any source.
    eos = next((ids for file in (overrides, folders, models) if (ids := _eos_ids(file))), [])
    # An operator who changes config.json's ids means them, though that file is only the fallback.
    hf_overrides = config.model.hf_overrides
    eos += _eos_ids(hf_overrides) or _eos_ids(hf_overrides.get("text_config"))
    values = (models if source == "auto" else {}) | chosen
    values |= {"eos_token_id": eos, "max_tokens_ceiling": chosen.get("max_new_tokens")}
    try:
        return msgspec.convert({k: v for k, v in values.items() if v is not None}, GenerationConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"The generation config has a wrong value: {error}. "
            "Set it right with --override-generation-config."
        ) from error


def _read_chosen_folder(folder: str) -> dict[str, Any]:
    file = user_path(folder) / _FILE
    if not file.is_file():
        raise ConfigError(
            f"--generation-config: there is no {file}. "
            "Give `auto`, `vllm`, or a folder that has that file."
        )
    return read_optional_object(file)


def _eos_ids(fields: object) -> list[Any]:
    ids = fields.get("eos_token_id") if isinstance(fields, Mapping) else None
    if ids is None:
        return []
    return list(ids) if isinstance(ids, list | tuple) else [ids]
