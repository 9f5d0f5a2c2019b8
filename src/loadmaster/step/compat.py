"""Every private name and model quirk that this package relies on. tests/step/test_compat.py guards them."""

import sys
from collections.abc import Callable
from typing import Any

import torch

# Inside it, a tensor subclass acts as a plain tensor.
plain_tensor_functions = torch._C.DisableTorchFunctionSubclass


def attention_name(config: Any) -> str:
    return config.get_text_config()._attn_implementation


def set_attention(config: Any, name: str) -> None:
    """Unlike `set_attn_implementation`, this leaves a vision or audio tower alone."""
    config.get_text_config()._attn_implementation = name


def eager_attention(layer: torch.nn.Module) -> Callable[..., Any]:
    """Each modeling file defines its own, with its soft cap or sinks, and does not register it."""
    return sys.modules[type(layer).__module__].eager_attention_forward


def longest_exact_row(config: Any) -> int | None:
    """Llama 4 scales queries by their place in the row, not by `position_ids`, from this length on."""
    text = config.get_text_config()
    return int(text.floor_scale) - 1 if getattr(text, "attn_temperature_tuning", False) else None


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear` in full fp32 through oneDNN, on ordinary tensors. It has no gradient of its own."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
