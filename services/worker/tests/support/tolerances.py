"""How far each CPU kernel path may be from float32, because of how it rounds activations.

| path | inputs of an integer matmul | inputs of a bf16 matmul |
| --- | --- | --- |
| portable, avx512 | int16 | float32 |
| avx2 | int8, on a scale 2 to 4 times coarser for int8 weights | float32 |
| avx512-vnni | int8 | float32 |
| avx512-bf16 | int8 | bf16 |
| amx | int8 for int4 weights, and bf16 for int8 ones | bf16 |

Every path also rounds the KV cache to 16 bits.
"""

from typing import NamedTuple


class Tolerance(NamedTuple):
    int8_matmul: float
    """The relative error of one matmul with int8 weights."""
    int4_matmul: float
    quantized_experts: float
    """The relative error of a mixture of experts, which is two such matmuls."""
    quantized_mean: float
    """The mean error of a logprob, in a tiny random model with integer weights."""
    quantized_median: float
    bf16_median: float
    """The median error of a logprob, in a tiny random model with bf16 weights and an adapter."""


_INT16_INPUTS = Tolerance(0.01, 0.01, 0.008, 0.025, 0.01, 0.01)
_INT8_INPUTS = Tolerance(0.01, 0.01, 0.016, 0.025, 0.01, 0.01)
TOLERANCES = {
    "portable": _INT16_INPUTS,
    "avx512": _INT16_INPUTS,
    "avx2": Tolerance(0.015, 0.01, 0.024, 0.0475, 0.025, 0.01),
    "avx512-vnni": _INT8_INPUTS,
    "avx512-bf16": _INT8_INPUTS._replace(bf16_median=0.015),
    "amx": _INT8_INPUTS._replace(bf16_median=0.015),
}
