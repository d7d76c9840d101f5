"""Sampling defaults and end-of-sequence ids, from generation_config.json and the flags over it."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from tokenmill_config import ConfigError, FrontendConfig
from tokenmill_config.folders import user_path
from tokenmill_config.json_files import read_optional_object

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
    max_new_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """The length of an answer whose request gives none."""
    eos_token_id: int | list[int] = []
    max_tokens_ceiling: int | None = None
    """A `max_new_tokens` that the operator chose also caps the requests that give a length."""

    @property
    def eos_token_ids(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id


def load_generation_config(model_folder: Path, config: FrontendConfig) -> GenerationConfig:
    models = read_optional_object(model_folder / _FILE)
    chosen: dict[str, Any] = {}
    if config.generation_config != "auto":
        # Without its end-of-sequence ids the model would never stop, so those always count.
        models = {"eos_token_id": models.get("eos_token_id")}
    if config.generation_config not in ("auto", "vllm"):
        file = user_path(config.generation_config) / _FILE
        if not file.is_file():
            raise ConfigError(
                f"--generation-config: there is no {file}. "
                "Give `auto`, `vllm`, or a folder that has that file."
            )
        chosen = read_optional_object(file)
    chosen |= config.override_generation_config
    values = models | chosen | {"max_tokens_ceiling": chosen.get("max_new_tokens")}
    try:
        return msgspec.convert({k: v for k, v in values.items() if v is not None}, GenerationConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"The generation config has a wrong value: {error}. "
            "Set it right with --override-generation-config."
        ) from error
