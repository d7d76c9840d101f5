"""Reading the fields of config.json that the families with convolutions or Mamba-2 share."""

import math
from collections.abc import Sequence

from tokenmill_config import ConfigError
from tokenmill_worker.models.config_fields import CHECK_CONFIG, Fields
from tokenmill_worker.models.missing_option import MissingOption

_LARGEST_FLOAT32 = 3.4e38


def layer_types(kinds: Sequence[str] | None, *supported: str) -> Sequence[str]:
    if not kinds:
        raise ConfigError(f"config.json does not give the layers' types. {CHECK_CONFIG}")
    if unknown := set(kinds) - set(supported):
        raise ConfigError(
            f"Layers of the type {min(unknown)!r} are not supported. "
            f"These are: {', '.join(supported)}."
        )
    return kinds


def require_silu(config: Fields, key: str) -> None:
    if config[key] not in ("silu", "swish"):
        raise MissingOption(f"{key} is {config[key]!r}, and Mamba layers support only silu.")


def time_steps(config: Fields) -> tuple[float, float]:
    least, most = config["time_step_limit"] or (0, math.inf)
    # Nemotron 3 Ultra writes 1e308 for no limit, which float32 cannot hold.
    return float(least), float(most) if most < _LARGEST_FLOAT32 else math.inf
