"""Writers of quantised checkpoints. Each returns the weights that its files mean.

compressed-tensors writes its own. The other layouts are written here, a field at a time, and
tools/check/quantized_formats.py holds the readers to the libraries that define them.
"""

import json
import zlib
from functools import partial

import ml_dtypes
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file


def edit(folder, tensors=lambda tensors: None, config=lambda config: None):
    stored = load_file(folder / "model.safetensors")
    written = json.loads((folder / "config.json").read_text())
    tensors(stored)
    config(written)
    save_file({k: v.contiguous().clone() for k, v in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(written))


def _convert(folder, declared, convert, skip=("embed", "lm_head")):
    meant = {}

    def replace_weights(tensors):
        for name, weight in list(tensors.items()):
            if weight.ndim == 2 and not any(word in name for word in skip):
                module = name.removesuffix(".weight")
                own, meant[name] = convert(module, tensors.pop(name).float().numpy())
                tensors |= {f"{module}.{part}": torch.as_tensor(own[part]) for part in own}

    edit(folder, replace_weights, lambda config: config.update(quantization_config=declared))
    return meant


def _grid(module, weight, bits, groups):
    """Random levels, zeros and scales."""
    random = np.random.default_rng(zlib.crc32(module.encode()))
    by_group = (len(weight), groups.max() + 1)
    levels, zeros = (random.integers(0, 2**bits, shape) for shape in (weight.shape, by_group))
    scales = (random.uniform(0.1, 0.3, by_group) / 2**bits).astype(np.float16)
    return levels, zeros, scales, (levels - zeros[:, groups]) * scales[:, groups].astype("f4")


def _words(fields, bits, order=None):
    """A sum, so that a field of -1 borrows from the next, as it does in GPTQModel's files."""
    by_word = fields.reshape(len(fields), -1, 32 // bits)
    return sum(
        by_word[..., i] << place * bits for place, i in enumerate(order or range(32 // bits))
    )


def gptq(folder, skip=("embed", "lm_head"), zero_bias=False, index=True, **declared):
    declared = {"quant_method": "gptq", "bits": 4, "group_size": 32, **declared}

    def convert(module, weight):
        rules = [rule for name, rule in declared.get("dynamic", {}).items() if name in module]
        own = declared | (rules[0] if rules else {})
        bits, inputs = own["bits"], weight.shape[1]
        groups = np.arange(inputs) // (own["group_size"] if own["group_size"] > 0 else inputs)
        if own.get("desc_act"):
            groups = np.random.default_rng(own.get("shuffle", 0)).permutation(groups)
        levels, zeros, scales, meant = _grid(module, weight, bits, groups)
        ones = 0 if own.get("checkpoint_format") == "gptq_v2" else 1
        tensors = {
            "qweight": _words(levels, bits).T.astype(np.int32),
            "qzeros": _words(zeros.T - ones, bits).astype(np.int32),
            "scales": scales.T,
        }
        tensors |= {"g_idx": groups.astype(np.int32)} if index else {}
        tensors |= {"bias": np.zeros(len(weight), np.float16)} if zero_bias else {}
        return tensors, meant

    return _convert(folder, declared, convert, skip)


def awq(folder, group_size):
    def convert(module, weight):
        levels, zeros, scales, meant = _grid(
            module, weight, 4, np.arange(weight.shape[1]) // group_size
        )
        qweight, qzeros = (
            _words(fields.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]).astype(np.int32)
            for fields in (levels, zeros)
        )
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, meant

    declared = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    return _convert(folder, declared, convert)


def fp8(folder, scale_shape=(), skip=("embed", "lm_head"), dtype=torch.float8_e4m3fn, **declared):
    block = declared.get("weight_block_size")

    def convert(module, weight):
        shape = -(-np.array(weight.shape) // block) if block else scale_shape
        shape = [len(weight) if size == -1 else size for size in shape]
        scales = np.random.default_rng(0).uniform(0.002, 0.01, shape).astype(np.float32)
        spread = np.kron(scales, np.ones(block, "f4")) if block else scales.reshape(-1, 1)
        spread = spread[: len(weight), : weight.shape[1]]
        stored = torch.tensor(weight / spread).clamp(-240, 240).to(dtype)
        meant = stored.float().numpy() * spread
        if declared.get("weight_scale_semantics"):
            return {"weight": stored, "weight_scale_inv": 1 / scales}, meant
        if block:
            return {"weight": stored, "weight_scale_inv": scales}, meant
        return {"weight": stored, "weight_scale": scales, "input_scale": np.float32(3)}, meant

    return _convert(folder, {"quant_method": "fp8", **declared}, convert, skip)


def modelopt(folder, algorithm, layers=None, own_file=False, skip=("embed", "lm_head")):
    """`layers` has other algorithms for the modules whose names contain its keys."""
    schemes = {}

    def convert(module, weight):
        own = next((layers[word] for word in layers or () if word in module), algorithm)
        schemes[module] = {"quant_algo": own}
        random = np.random.default_rng(zlib.crc32(module.encode()))
        unused = {"input_scale": np.float32(3)}
        if module.endswith(("k_proj", "v_proj")):
            unused |= {f"{module[-6]}_{what}": np.float32(2) for what in ("scale", "bias")}
        tensors, meant = _nvfp4(random, weight) if "NVFP4" in own else _fp8(random, weight, own)
        return tensors | unused, meant

    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    if layers:
        settings |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": schemes}
    if not own_file:
        declared = {"quant_method": "modelopt", "ignore": ["lm_head"], **settings}
        return _convert(folder, declared, convert, skip)
    meant = _convert(folder, None, convert, skip)
    declared = {"quantization": settings | {"exclude_modules": ["lm_head"]}}
    (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    return meant


def _nvfp4(random, weight):
    levels = random.integers(0, 16, weight.shape, np.uint8)
    scales = random.uniform(100, 448, (len(weight), weight.shape[1] // 16))
    scales = torch.tensor(scales).to(torch.float8_e4m3fn)
    second = np.float32(random.uniform(0.7, 1.3) * weight.std() / 850)
    spread = (scales.float().numpy() * second).repeat(16, axis=1)
    pairs = levels[:, ::2] | levels[:, 1::2] << 4
    tensors = {"weight": pairs, "weight_scale": scales, "weight_scale_2": second}
    return tensors, levels.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * spread


def _fp8(random, weight, algorithm):
    rows, columns = weight.shape
    shape = {"FP8": (), "FP8_PB_WO": (-(-rows // 128), 1, -(-columns // 128), 1)}
    scales = random.uniform(0.002, 0.01, shape.get(algorithm, rows)).astype(np.float32)
    spread = scales.reshape(-1, 1)
    if scales.ndim == 4:
        spread = np.kron(scales[:, 0, :, 0], np.ones((128, 128), "f4"))[:rows, :columns]
    stored = torch.tensor(weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": stored, "weight_scale": scales}, stored.float().numpy() * spread


def compressed(folder, *groups, ignore=("lm_head",), **declared):
    """Each group is the fields of a QuantizationScheme."""
    from compressed_tensors import ModelCompressor, quantization

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    schemes = {f"group_{i}": {"targets": ["Linear"], **group} for i, group in enumerate(groups)}
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=list(ignore), **declared)
    quantization.apply_quantization_config(model, config)
    torch.manual_seed(0)
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for module in modules.values():
        weights = module.quantization_scheme.weights
        largest = 448 if weights.type == "float" else 2 ** (weights.num_bits - 1)
        module.weight_scale.data.uniform_(0.3 / largest, 0.6 / largest)
        if weights.strategy == "tensor_group":
            module.weight_global_scale.data.uniform_(5000, 9000)
            module.weight_scale.data = (module.weight_scale * 3e5).to(torch.float8_e4m3fn).float()
        elif weights.type == "float" and weights.num_bits == 4:
            module.weight_scale.data = torch.randint(-5, -3, module.weight_scale.shape).exp2()
        if hasattr(module, "weight_zero_point"):
            zeros = torch.randint(-3, 4, module.weight_zero_point.shape) * (not weights.symmetric)
            module.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({k: v.clone() for k, v in model.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(folder)
    # The library would round these to bfloat16.
    exact = {n: _library_nvfp4(m) for n, m in modules.items() if hasattr(m, "weight_global_scale")}
    compressor.decompress_model(model)
    meant = {name: module.weight for name, module in modules.items()} | exact
    return {f"{name}.weight": weight.detach().float().numpy() for name, weight in meant.items()}


def _library_nvfp4(module):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    shape = module.out_features, module.in_features
    return dequantize(
        unpack_fp4_from_uint8(module.weight_packed, *shape, torch.float32),
        module.weight_scale.float(),
        args=module.quantization_scheme.weights,
        global_scale=module.weight_global_scale,
    )


# Three ranks cut the attention at 32 and 48 of its 96 inputs, and the MLP at 96 and 192 of 288.
SIZES = {
    "vocab_size": 256,
    "hidden_size": 192,
    "intermediate_size": 288,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": None,
}
INT8_INPUTS = {"num_bits": 8, "strategy": "token", "dynamic": True}
FP8 = {"num_bits": 8, "type": "float"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
# VNNI and AVX2 round activations to 8 bits, which moves a logprob as much as int8 weights do.
PRECISE = {"cpu_isa": "portable"}


def weights(bits, strategy="group", **fields):
    return {"weights": {"num_bits": bits, "strategy": strategy, **fields}}


def by_library(*groups, **fields):
    return lambda folder: compressed(folder, *groups, **fields)


WRITERS = {
    "awq": partial(awq, group_size=96),
    "gptq from AutoGPTQ": partial(gptq, zero_bias=True, index=False),
    "gptq reordered": partial(gptq, desc_act=True, group_size=64),
    "gptq v2 with its output": partial(
        gptq, bits=8, group_size=-1, checkpoint_format="gptq_v2", skip=["embed"]
    ),
    "gptq of mixed widths": partial(gptq, dynamic={"k_proj": {"bits": 8, "group_size": 48}}),
    "gptq of mixed orders": partial(gptq, desc_act=True, dynamic={"up_proj": {"shuffle": 1}}),
    "fp8 by tensor": fp8,
    "fp8 by block": partial(fp8, weight_block_size=[64, 128]),
    "fp8 by row, dividing": partial(fp8, scale_shape=[-1], weight_scale_semantics="inverse"),
    "packed": by_library(weights(4, group_size=32), ignore=["lm_head", "re:.*v_proj"]),
    "packed with zeros": by_library(
        weights(4, group_size=96, symmetric=False),
        weights(8, "channel", symmetric=False) | {"targets": ["re:.*k_proj", "Embedding"]},
        ignore=[],
    ),
    "int8 with activations": by_library(
        weights(8, "channel", symmetric=False) | {"input_activations": INT8_INPUTS}
    ),
    "float with a cache": by_library(
        weights(8, "block", type="float", block_structure=[32, 32]) | {"input_activations": FP8},
        weights(8, "channel", type="float") | {"input_activations": FP8, "targets": ["re:.*o_pr"]},
        kv_cache_scheme=FP8,
    ),
    "nvfp4": by_library({"weights": NVFP4, "input_activations": NVFP4 | {"dynamic": "local"}}),
    "mxfp4": by_library({"weights": MXFP4}),
    "fp4 among others": by_library(
        {"weights": NVFP4},
        {"weights": MXFP4, "targets": ["re:.*up_proj"]},
        weights(4, group_size=32) | {"targets": ["re:.*down_proj"]},
        {"weights": FP8, "input_activations": FP8, "targets": ["re:.*o_proj"]},
    ),
    "modelopt nvfp4": partial(modelopt, algorithm="NVFP4", own_file=True),
    "modelopt fp8": partial(modelopt, algorithm="FP8"),
    "modelopt mixed": partial(
        modelopt,
        algorithm="W4A16_NVFP4",
        layers={"o_proj": "FP8_PER_CHANNEL_PER_TOKEN", "gate_proj": "FP8_PB_WO", "up_proj": "FP8"},
        skip=(),
    ),
}


def save(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        gain = "norm" in name or ("ln_" in name and name.endswith("weight"))
        weight.data = torch.normal(float(gain), 0.08, weight.shape).bfloat16().float()
    model.save_pretrained(folder)
    (folder / "tokenizer.json").touch()
    return folder
