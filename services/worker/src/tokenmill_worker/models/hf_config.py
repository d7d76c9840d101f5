"""config.json as it is written, with `--hf-overrides` over it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenmill_config import ConfigError
from tokenmill_config.text_files import read_text


def read_config_json(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        written = dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None
    text = written.get("text_config")
    if not isinstance(text, dict):
        return _overridden(written, overrides)
    # The text model's keys may be given with or without their nesting.
    outer = {key: overrides[key] for key in overrides.keys() & written.keys() - {"text_config"}}
    inner = {key: value for key, value in overrides.items() if key not in {*outer, "text_config"}}
    text = _overridden(text, inner | dict(overrides.get("text_config") or {}))
    return written | outer | {"text_config": text}


def _overridden(written: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Of rope's two spellings, one in the file would silently undo an override in the other."""
    if not overrides.keys() & {"rope_theta", "rope_scaling", "rope_parameters"}:
        return written | dict(overrides)
    scaling = written.pop("rope_scaling", None) or written.get("rope_parameters") or {}
    written.pop("rope_parameters", None)
    if "full_attention" in scaling:
        if "rope_parameters" in overrides:
            return written | dict(overrides)
        raise ConfigError("This model has rope_parameters for each type of layer: override those.")
    # These belong to the model, whatever its scaling.
    kept = {
        key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling
    }
    if scaling and "rope_parameters" not in overrides:
        kept["rope_scaling"] = scaling
    return written | kept | dict(overrides)
