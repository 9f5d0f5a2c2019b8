"""Quantized base weights for QLoRA."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig


def nf4_config(compute: torch.dtype) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=compute,
    )


def stored_bits(settings: dict[str, Any]) -> int | None:
    """4 or 8 for a quantization config, as a dict, whose weights stay about that narrow on the card."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return 4 if settings.get("load_in_4bit") else 8
    bits = settings.get("bits")  # GPTQ's and AWQ's.
    return None if not isinstance(bits, int) else 4 if bits <= 4 else 8


def keep_trainable_format(model: torch.nn.Module) -> None:
    """Stop bitsandbytes from repacking weights on the first evaluation on a CPU with AVX-512.

    The repacked weights compute in bf16 and pass no gradient, so training after it would be wrong.
    """
    from bitsandbytes.nn import Linear4bit

    for module in model.modules():
        if isinstance(module, Linear4bit):
            module.support_avx512bf16_for_cpu = False
