"""config.json as transformers reads it, so that defaults and renamed keys are theirs."""

import json
from collections.abc import Mapping
from typing import Any

from tokenmill_hub.hf.cache import Call, cached_result

# The worker reads these itself.
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")


def with_defaults(written: Mapping[str, Any]) -> dict[str, Any]:
    return dict(json.loads(cached_result(config_call(written))))


def config_call(written: Mapping[str, Any]) -> Call:
    fields = {key: value for key, value in written.items() if key not in _QUANTIZATION_KEYS}
    return Call("config", {"written": fields})
