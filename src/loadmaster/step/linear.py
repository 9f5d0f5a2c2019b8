"""Faster linear layers with the same arithmetic, applied from outside the model."""

import functools
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from loadmaster.step.compat import onednn_linear


def blas_is_slow_here() -> bool:
    """On AMD processors torch's BLAS, MKL, leaves AVX-512 unused; oneDNN does not, and is twice as fast."""
    processor = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(has_both and processor.get("avx512_f") and "AMD" in processor.get("cpu_name", ""))


def use_onednn(model: nn.Module) -> None:
    """For an fp32 model on the CPU, outside autocast."""
    for module in model.modules():
        if type(module) in {nn.Linear, Conv1D}:
            module.forward = functools.partial(_onednn_forward, module)


def fuse_lora(model: nn.Module) -> None:
    """Let the adapter's second product add into the layer's output, which saves two passes over it."""
    for module in model.modules():
        if isinstance(module, lora.LoraLayer) and _is_plain(module):
            module.forward = functools.partial(_lora_forward, module, module.active_adapters[0])


def _is_plain(layer: Any) -> bool:
    # By name, since importing bitsandbytes starts CUDA.
    kinds = {type(layer).__name__, type(layer.base_layer).__name__}
    return kinds <= {"Linear", "Linear4bit", "Conv1D"} and not layer.lora_variant and not any(layer.lora_bias.values())


def _lora_forward(layer: Any, adapter: str, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = layer.base_layer(rows)
    down, up = layer.lora_A[adapter], layer.lora_B[adapter].weight
    low_rank = down(layer.lora_dropout[adapter](rows.to(outputs.dtype)))
    # Autocast leaves in-place products alone, and a 4-bit layer answers fp32 inputs in fp32.
    outputs = outputs.addmm_(low_rank.to(outputs.dtype), up.to(outputs.dtype).T, alpha=layer.scaling[adapter])
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _onednn_forward(layer: Any, inputs: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    if inputs.numel() == 0 or inputs.ndim < 2 or not inputs.dtype == weight.dtype == torch.float32:
        return nn.functional.linear(inputs, weight, layer.bias)
    return _OneDnnLinear.apply(inputs, weight, layer.bias)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        # oneDNN answers with a view, which a custom function's caller could not change in place.
        return onednn_linear(inputs, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        of_inputs, of_weight, of_bias = ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            onednn_linear(gradient, weight.T) if of_inputs else None,
            _outer_sum(rows, inputs.reshape(len(rows), -1)) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def _outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`. oneDNN copies its first operand to transpose it, so that is the narrower one."""
    if left.shape[1] > 8 * right.shape[1]:
        return onednn_linear(right.T, left.T).T
    return onednn_linear(left.T, right.contiguous().T)
