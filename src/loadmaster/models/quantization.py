"""Quantized base weights: NF4 for QLoRA, and which stored formats can train."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig

from loadmaster.config.errors import InputError, require_package
from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.models.dequantization import is_dequantized

# The formats that stay quantized, pass a gradient to their inputs and take an adapter, with the packages they need.
_ADAPTABLE = {
    "bitsandbytes": ("bitsandbytes",),
    "gptq": ("gptqmodel", "optimum"),
    "awq": ("gptqmodel",),
    "aqlm": ("aqlm",),
    "hqq": ("hqq",),
    "torchao": ("torchao",),
    "compressed-tensors": ("compressed_tensors",),
}


def nf4_config(compute: torch.dtype) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute,
    )


def stored_bits(settings: dict[str, Any]) -> int | None:
    """Return 4 or 8 for a quantization config, as a dict, whose weights stay about that narrow on the GPU."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return 4 if settings.get("load_in_4bit") else 8
    bits = settings.get("bits")  # GPTQ's and AWQ's.
    return (4 if bits <= 4 else 8) if isinstance(bits, int) else None


def kept_quantization(source: ModelSource) -> dict[str, Any]:
    """Return the checkpoint's quantization config if its weights are loaded as they are stored; else nothing."""
    return {} if is_dequantized(source) else source.quantization


def check_stored_format(source: ModelSource, job: Job) -> None:
    """Refuse a checkpoint whose stored format cannot train with the job's method. It needs only the config."""
    settings = kept_quantization(source)
    if not settings:
        return
    bits = stored_bits(settings)
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    kind = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method") or "an unnamed format"
    stored = f"{source.name} is stored quantized by {kind}" + (f" in {bits} bits" if bits else "")
    dense = "give the model's 16-bit checkpoint"
    # BitNet's online mode stores dense weights, and quantizes them in each pass.
    if (settings.get("linear_class"), settings.get("quantization_mode")) != ("autobitlinear", "online"):
        if kind not in _ADAPTABLE:
            raise InputError(f"{stored}, whose layers cannot be trained through.", f"{dense}.")
        if job.method == "full":
            raise InputError(
                f"{stored}, and --method full cannot update quantized weights.", f"use --method lora, or {dense}."
            )
    if job.method == "qlora" and bits != 4:
        raise InputError(
            f"{stored}, which --method qlora cannot turn into NF4.",
            f"use --method lora to train on the weights as they are stored, or {dense}.",
        )
    for package in _ADAPTABLE.get(kind, ()):
        require_package(package, f"{stored}, which")


def keep_trainable_format(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking weights on the first evaluation on a CPU with AVX-512.

    The repacked weights compute in bf16 and pass no gradient, so training after it would be wrong.
    """
    from bitsandbytes.nn import Linear4bit

    for module in model.modules():
        if isinstance(module, Linear4bit):
            module.support_avx512bf16_for_cpu = False
