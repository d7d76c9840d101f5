"""Have a quantisation library write a small model, and check that tokenmill reads its weights.

    python -m tools.check.quantized_formats gptqmodel

Install the library first. The libraries are too heavy for the tests, and their requirements may
conflict. The expected weights are those that the library itself reads from its files.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB = 512
# The libraries round to 16 bits. One level of 256 is over 0.015.
ALLOWED = 0.004


def save_plain(folder):
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for weight in weights_of(model).values():
        weight.data[3].abs_()  # Its zeros are then 0, which GPTQ's first version stores as -1.
    model.half().save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(token): token for token in range(VOCAB)}, "0")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    ).save_pretrained(folder)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def weights_of(model):
    return {name: module.weight for name, module in projections(model).items()}


def save_with(plain, folder, replacements, quantization_config):
    """For libraries that convert a layer, but cannot save a model of today's transformers."""
    tensors = load_file(plain / "model.safetensors")
    for name, own in replacements.items():
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in own.items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config))


def by_gptqmodel(plain, folder, **options):
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, **options)
    model = GPTQModel.load(str(plain), config)
    samples = torch.randint(0, VOCAB, (8, 128)).tolist()
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples])
    model.save(str(folder))
    backend = f"{options.get('method', 'gptq')}_torch"
    loaded = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16)
    return {
        name: module(torch.eye(module.in_features, dtype=torch.float16)).T
        for name, module in projections(loaded.model).items()
    }


def by_autoawq(plain, folder, group_size):
    # The package's __init__ imports models that transformers no longer has.
    if "awq" not in sys.modules:
        sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    packed, expected = {}, {}
    for name, linear in projections(transformers.LlamaForCausalLM.from_pretrained(plain)).items():
        low, high = linear.weight.data.view(linear.out_features, -1, group_size).aminmax(dim=2)
        low = low.clamp(max=0)
        scales = (high - low).T / 13
        zeros = (-low.T / scales).round() + 1
        layer = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales, zeros=zeros)
        packed[name] = layer.state_dict()
        expected[name] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group_size).T
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    save_with(plain, folder, packed, config)
    return expected


def by_auto_round(plain, folder, layout, **options):
    from auto_round import AutoRound

    rounder = AutoRound(str(plain), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
    model, _ = rounder.quantize()
    expected = {name: weight.clone() for name, weight in weights_of(model).items()}
    rounder.save_quantized(str(folder), format=layout)
    return expected


def by_transformers(plain, folder, block):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    convert = Fp8Quantize(types.SimpleNamespace(quantization_config=config)).convert
    packed = {
        name: {key[2:]: tensor for key, tensor in convert({"x.weight": weight.data}).items()}
        for name, weight in weights_of(transformers.LlamaForCausalLM.from_pretrained(plain)).items()
    }
    save_with(plain, folder, packed, config.to_dict())
    config = transformers.FineGrainedFP8Config(weight_block_size=block, dequantize=True)
    return weights_of(
        transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=config)
    )


def by_old_compressed_tensors(plain, folder, bits, symmetric):
    """Reordered groups, which its later releases neither write nor read."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    args = QuantizationArgs(num_bits=bits, symmetric=symmetric, group_size=64, actorder="group")
    packed, expected = {}, {}
    for name, weight in weights_of(transformers.LlamaForCausalLM.from_pretrained(plain)).items():
        shape = (len(weight), weight.shape[1] // 64)
        scale = (torch.rand(shape) + 1) * 0.1 / 2**bits
        zero = torch.randint(-3, 4, shape, dtype=torch.int8) * (not symmetric)
        g_idx = torch.randperm(weight.shape[1], dtype=torch.int32) // 64
        given = {"scale": scale, "zero_point": zero, "g_idx": g_idx}
        own = PackedQuantizationCompressor().compress_weight(
            weight.data.float(), quantization_args=args, **given
        )
        packed[name] = own | {"weight_scale": scale, "weight_g_idx": g_idx}
        expected[name] = fake_quantize(weight.data.float(), args=args, **given)
    groups = {"group_0": {"targets": ["Linear"], "weights": args.model_dump(mode="json")}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    save_with(plain, folder, packed, config | {"config_groups": groups})
    return expected


def by_modelopt(plain, folder, recipe):
    if not hasattr(torch.jit, "script"):  # ModelOpt 0.49 still decorates a function with it.
        torch.jit.script = lambda function: function
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.LlamaForCausalLM.from_pretrained(plain, dtype=torch.float32)
    samples = torch.randint(0, VOCAB, (2, 16))
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(samples))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    return {name: modelopt_weight(tensors, name) for name in projections(model)}


def modelopt_weight(tensors, name):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    weight, scale = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"]
    if weight.dtype == torch.uint8:
        packed = NVFP4QTensor((len(weight), 2 * weight.shape[1]), torch.float32, weight)
        second = tensors[f"{name}.weight_scale_2"]
        return packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
    packed = FP8QTensor(weight.shape, torch.float32, weight)
    if scale.ndim < 2:
        return packed.dequantize(scale=scale.reshape(-1, 1))
    blocks = scale.reshape(len(scale), -1)
    return packed.dequantize(scale=blocks, block_sizes={-1: 128, -2: 128})


WRITERS = {
    "gptqmodel": [
        partial(by_gptqmodel, bits=4, group_size=32, sym=False, desc_act=True),
        partial(by_gptqmodel, bits=4, group_size=128, sym=False, format="gptq_v2"),
        partial(by_gptqmodel, bits=8, group_size=-1, act_group_aware=False),
        partial(by_gptqmodel, group_size=64, dynamic={r".*k_proj": {"bits": 8, "group_size": 32}}),
        partial(by_gptqmodel, method="awq", format="gemm", group_size=64, sym=False),
        partial(by_gptqmodel, method="fp8", format="fp8"),
    ],
    "autoawq": [partial(by_autoawq, group_size=size) for size in (32, 128)],
    "auto-round": [
        partial(by_auto_round, layout="auto_gptq", bits=4, group_size=32, sym=True),
        partial(by_auto_round, layout="auto_gptq", bits=8, group_size=128, sym=True),
        partial(by_auto_round, layout="auto_awq", bits=4, group_size=64, sym=False),
    ],
    "transformers": [partial(by_transformers, block=size) for size in ((128, 128), (32, 64), None)],
    "nvidia-modelopt": [
        partial(by_modelopt, recipe=recipe)
        for recipe in (
            "FP8_DEFAULT_CFG",
            "FP8_PER_CHANNEL_PER_TOKEN_CFG",
            "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
            "NVFP4_DEFAULT_CFG",
        )
    ],
    "compressed-tensors-0.12": [
        partial(by_old_compressed_tensors, bits=4, symmetric=False),
        partial(by_old_compressed_tensors, bits=8, symmetric=True),
    ],
}


def worst_error(folder, expected):
    """Return the largest error of any matrix, relative to its norm."""
    from tokenmill_worker.weights.checkpoint import Safetensors
    from tokenmill_worker.weights.formats.registry import open_format
    from tokenmill_worker.weights.formats.stored import Module
    from tokenmill_worker.weights.regrouping import dequantize

    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    _, find = open_format(written)
    errors = []
    for name, theirs in expected.items():
        theirs = theirs.detach().float().numpy()
        stored = find(Module(Safetensors(folder), name, *theirs.shape))
        levels = stored.read(*(slice(0, size) for size in theirs.shape))
        ours = dequantize(levels, stored.groups, stored.exponent_bits)
        errors.append(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    return max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("library", choices=WRITERS)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the checkpoints")
    arguments = parser.parse_args()
    lines, failed = [], False
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.keep or Path(temporary)
        save_plain(root / "plain")
        for index, write in enumerate(WRITERS[arguments.library]):
            expected = write(root / "plain", root / str(index))
            error = worst_error(next(root.glob(f"{index}/**/config.json")).parent, expected)
            failed |= not error <= ALLOWED
            lines.append(f"{'ok' if error <= ALLOWED else 'WRONG':5} {error:.5f} {write.keywords}")
    print("", *lines, sep="\n")
    sys.exit(failed)


if __name__ == "__main__":
    main()
