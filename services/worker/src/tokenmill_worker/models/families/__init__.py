"""The families that the decoder runs, by their `model_type`. Each turns a config into a spec."""

from collections.abc import Callable

from tokenmill_worker.models.config_fields import Fields
from tokenmill_worker.models.families import (
    deepseek,
    gemma,
    glm4,
    glm4_moe,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mimo,
    minimax_m2,
    mistral,
    nemotron_h,
    phi3,
    qwen,
    qwen_hybrid,
    smollm3,
)
from tokenmill_worker.models.spec import DecoderSpec

FAMILIES: dict[str, Callable[[Fields], DecoderSpec]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3_text,
    "glm4": glm4.glm4,
    "glm4_moe": glm4_moe.glm4_moe,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt2": gpt2.gpt2,
    "gpt_oss": gpt_oss.gpt_oss,
    "granitemoehybrid": granite.granitemoehybrid,
    "kimi_k25": deepseek.kimi_k25,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "llama": llama.llama,
    "mimo_v2_flash": mimo.mimo_v2_flash,
    "minimax_m2": minimax_m2.minimax_m2,
    "mistral": mistral.mistral,
    "mistral3": deepseek.mistral3,
    "mistral4": deepseek.mistral4,
    "mixtral": mistral.mixtral,
    "nemotron_h": nemotron_h.nemotron_h,
    "phi3": phi3.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5": qwen_hybrid.qwen3_5,
    "qwen3_5_moe": qwen_hybrid.qwen3_5_moe,
    "qwen3_5_moe_text": qwen_hybrid.qwen3_5_moe_text,
    "qwen3_5_text": qwen_hybrid.qwen3_5_text,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_next": qwen_hybrid.qwen3_next,
    "smollm3": smollm3.smollm3,
}
