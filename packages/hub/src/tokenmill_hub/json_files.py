"""The optional JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from tokenmill_config.errors import ConfigError
from tokenmill_config.text_files import read_text


def read_optional_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path} is not valid JSON: {error}. Repair it, or download the model again."
        ) from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object. Repair it, or download it again.")
    return content
