"""Tiny checkpoints in the formats that are dequantized, each beside the dense checkpoint that it stands for."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_CHANNELS = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}, "targets": ["Linear"]}
_COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"0": _CHANNELS}}
# name: (architecture, quantization config, the ending of the scales' names, a block's rows and columns)
FORMATS = {
    "mxfp4": ("gpt-oss-sinks", {"quant_method": "mxfp4"}, None, None),
    "fp8": ("llama-tied", {"quant_method": "fp8", "weight_block_size": [16, 16]}, "_scale_inv", (16, 16)),
    "fp8-experts": ("qwen3-moe", {"quant_method": "fp8", "weight_block_size": [8, 8]}, "_scale_inv", (8, 8)),
    "fp8-ragged": ("llama-untied", {"quant_method": "fp8", "weight_block_size": [24, 24]}, "_scale_inv", (24, 24)),
    "fbgemm": ("llama-untied", {"quant_method": "fbgemm_fp8"}, "_scale", (1, 64)),
    "compressed-channel": ("qwen2", _COMPRESSED, "_scale", (1, 64)),
    "compressed-tensor": ("qwen2", _COMPRESSED, "_scale", (64, 64)),
}


def with_quantization(original, folder, settings):
    """A copy of a model's folder whose config names a format."""
    shutil.copytree(original, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


def save_pair(name, model_folder, folder):
    """The quantized folder and the dense one."""
    architecture, settings, ending, block = FORMATS[name]
    original = model_folder(architecture)
    stored, dense = (load_file(original / "model.safetensors") for _ in range(2))
    torch.manual_seed(0)
    for key, weight in list(stored.items()):
        if name == "mxfp4" and key.endswith(("gate_up_proj", "down_proj")):
            del stored[key]
            stored[f"{key}_blocks"], stored[f"{key}_scales"], dense[key] = _mxfp4(*weight.shape)
        elif name != "mxfp4" and key.endswith("_proj.weight"):
            stored[key], scales, dense[key] = _fp8(weight, block)
            stored[key + ending] = scales.flatten() if scales.numel() == 1 else scales
    folders = with_quantization(original, folder / name, settings), shutil.copytree(original, folder / "dense")
    for tensors, each in zip((stored, dense), folders, strict=True):
        save_file(tensors, each / "model.safetensors", {"format": "pt"})
    return folders


def _mxfp4(experts, inputs, outputs):
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    dense = (FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponents + 127).byte(), dense


def _fp8(weight, block):
    scales = (1 + torch.rand([-(-size // length) for size, length in zip(weight.shape, block, strict=True)])) / 300
    spread = torch.kron(scales, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread
