"""Rotary position embeddings, and the ways of stretching them over a longer context."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill_config import ConfigError
from tokenmill_worker.models.missing_option import MissingOption
from tokenmill_worker.ops.arrays import Floats

# Other servers apply these keys and transformers ignores them, so they are refused.
_DISPUTED = (
    *("short_mscale", "long_mscale", "extrapolation_factor", "apply_yarn_scaling", "alpha"),
    "llama_4_scaling_beta",
)
_POSITIONS_AT_ONCE = 512


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...] = ()
    """Radians per position, for each pair of the dimensions that are rotated."""
    amplitude: float = 1.0
    short: "Rotary | None" = None
    """LongRoPE's short factors, for contexts of up to `short_context`."""
    short_context: int = 0
    context: int = 0
    """The context length that YaRN provides. `max_position_embeddings` is often less."""

    @property
    def bytes_per_position(self) -> int:
        return 2 * len(self.frequencies) * 4

    def table(self, positions: int) -> Floats:
        """It is filled piece by piece, so that building it takes no more memory than it does."""
        frequencies, pairs = np.array(self.frequencies, "f4"), len(self.frequencies)
        table = np.empty((positions, 2 * pairs), np.float32)
        for first in range(0, positions, _POSITIONS_AT_ONCE):
            rows = table[first : first + _POSITIONS_AT_ONCE]
            # In float32, as the models were trained: at far positions, exact angles would differ.
            angles = np.outer(np.arange(first, first + len(rows)).astype("f4"), frequencies)
            rows[:, :pairs], rows[:, pairs:] = np.cos(angles), np.sin(angles)
            rows *= np.float32(self.amplitude)
        return table


def read_rotary(parameters: Mapping[str, Any], head_dim: int, max_positions: int = 0) -> Rotary:
    """`parameters` are transformers' `rope_parameters`.

    M-RoPE's `mrope_section` and `mrope_interleaved` share the frequencies out among the axes of an
    image. A text token has the same position on every axis, so they change nothing here.
    """
    dim = int(head_dim * parameters.get("partial_rotary_factor", 1))
    if dim % 2 or not 0 < dim <= head_dim:
        # transformers rounds an odd number up, where the head has room for that.
        error = MissingOption if 0 < dim < head_dim else ConfigError
        raise error(f"Rotary embeddings cannot turn {dim} of a head's {head_dim} dimensions.")
    if disputed := [key for key in _DISPUTED if key in parameters]:
        raise ConfigError(f"The rope parameter {disputed[0]} is not supported.")
    exponents = np.arange(0, dim, 2, dtype=np.float32) / dim
    plain = np.reciprocal(np.float32(parameters["rope_theta"]) ** exponents, dtype=np.float32)
    kind = parameters.get("rope_type", "default")
    # For Gemma 3, transformers 5 fills in the default even where the older key names a type.
    match parameters.get("type", kind) if kind == "default" else kind:
        case "default" | "dynamic":  # The latter differs only past max_position_embeddings.
            return Rotary(_listed(plain))
        case "linear":
            return Rotary(_listed(plain / parameters["factor"]))
        case "llama3":
            return _llama3(plain, parameters)
        case "yarn":
            return _yarn(plain, parameters, max_positions)
        case "longrope":
            return _longrope(plain, parameters, max_positions)
        case other:
            raise MissingOption(
                f"The rope type {other!r} is not supported; default, dynamic, linear, llama3, yarn "
                "and longrope are."
            )


def proportional_rotary(parameters: Mapping[str, Any], head_dim: int) -> Rotary:
    """Pair the halves of the whole head, but leave the pairs with the lowest frequencies still."""
    share = parameters.get("partial_rotary_factor", 1)
    if not 0 <= share <= 1:
        raise ConfigError(f"partial_rotary_factor is {share}, and must be from 0 to 1.")
    linear = {"rope_type": "linear", "factor": parameters.get("factor", 1)}
    whole = read_rotary({**parameters, **linear, "partial_rotary_factor": 1}, head_dim).frequencies
    turning = int(share * head_dim // 2)
    return Rotary(whole[:turning] + (0.0,) * (len(whole) - turning))


def _llama3(plain: Floats, parameters: Mapping[str, Any]) -> Rotary:
    """Keep the high frequencies, divide the low ones by `factor`, and blend those between."""
    turns = parameters["original_max_position_embeddings"] * plain / (2 * np.pi)
    few, many = parameters["low_freq_factor"], parameters["high_freq_factor"]
    kept = np.clip((turns - few) / max(many - few, 1e-9), 0, 1)
    return Rotary(_listed(plain * (kept + (1 - kept) / parameters["factor"])))


def _yarn(plain: Floats, parameters: Mapping[str, Any], max_positions: int) -> Rotary:
    """Like llama3, but blend by a frequency's index, and scale attention to compensate."""
    trained = parameters["original_max_position_embeddings"]
    factor = parameters["factor"] or max_positions / trained

    def correction_index(turns: float) -> float:
        return len(plain) * math.log(trained / (2 * math.pi * turns), parameters["rope_theta"])

    def mscale(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    fast = correction_index(parameters.get("beta_fast") or 32)
    slow = correction_index(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain), dtype="f4") - fast) / (slow - fast or 0.001), 0, 1)

    amplitude = parameters.get("attention_factor")
    if amplitude is None:
        own, shared = parameters.get("mscale"), parameters.get("mscale_all_dim")
        amplitude = mscale(own) / mscale(shared) if own and shared else mscale(1)
        amplitude *= parameters.get("attn_factor", 1)  # The name in YaRN's own code, and vLLM's.
    frequencies = plain * (1 - stretched + stretched / factor)
    return Rotary(_listed(frequencies), amplitude, context=int(trained * factor))


def _longrope(plain: Floats, parameters: Mapping[str, Any], max_positions: int) -> Rotary:
    trained = parameters["original_max_position_embeddings"]
    factor = parameters.get("factor") or max_positions / trained
    amplitude = parameters.get("attention_factor")
    if amplitude is None:
        amplitude = math.sqrt(1 + math.log(max(factor, 1), trained))
    short, long = (np.array(parameters[key], "f4") for key in ("short_factor", "long_factor"))
    if not short.shape == long.shape == plain.shape:
        raise ConfigError(f"longrope's short_factor and long_factor need {len(plain)} values each.")
    return Rotary(
        _listed(plain / long), amplitude, Rotary(_listed(plain / short), amplitude), trained
    )


def _listed(frequencies: np.ndarray[Any, Any]) -> tuple[float, ...]:
    return tuple(frequencies.tolist())
