"""Linear layers through oneDNN, for CPU workers on processors where torch's BLAS is slow."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from loadmaster.kernels.checks import KernelTarget, require_same, sample
from loadmaster.kernels.compat import dequantized, is_4bit, onednn_linear, set_forward


def blas_is_slow_here() -> bool:
    """Say whether this is an AMD processor, where MKL leaves AVX-512 unused and oneDNN is twice as fast."""
    processor = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(has_both and processor.get("avx512_f") and "AMD" in processor.get("cpu_name", ""))


def find(model: nn.Module, target: KernelTarget) -> list[nn.Module]:
    if target.is_gpu or target.precision.compute != torch.float32 or not blas_is_slow_here():
        return []
    return [module for module in model.modules() if type(module) in {nn.Linear, Conv1D} or is_4bit(module)]


def apply(layers: list[nn.Module], target: KernelTarget) -> None:
    for layer in layers:
        set_forward(layer, functools.partial(_onednn_forward, layer))
        vars(layer)["add_product"] = _add_product


def check(layers: list[nn.Module], target: KernelTarget, device: torch.device) -> None:
    inputs = [sample(37, 96), sample(48, 96, seed=1)]
    require_same(lambda *both: _OneDnnLinear.apply(*both, None, None), nn.functional.linear, inputs, torch.float32)


def _add_product(total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    return total.add_(onednn_linear(rows, weight)) if len(rows) else total


def _onednn_forward(layer: Any, inputs: Tensor) -> Tensor:
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    in_fp32 = inputs.dtype == torch.float32 and (is_4bit(layer) or weight.dtype == torch.float32)
    if inputs.numel() == 0 or inputs.ndim < 2 or not in_fp32:
        return (
            type(layer).forward(layer, inputs) if is_4bit(layer) else nn.functional.linear(inputs, weight, layer.bias)
        )
    return _OneDnnLinear.apply(inputs, weight, layer.bias, layer if is_4bit(layer) else None)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, quantized: nn.Module | None) -> Tensor:
        ctx.quantized = quantized
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        weight = dequantized(quantized, weight, inputs.dtype) if quantized else weight
        return onednn_linear(inputs, weight, bias).detach()  # Else it is a view, which could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        weight = dequantized(ctx.quantized, weight, gradient.dtype) if ctx.quantized else weight
        grad_inputs, grad_weight, grad_bias, _ = ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            onednn_linear(gradient, weight.T) if grad_inputs else None,
            _outer_sum(rows, inputs.reshape(len(rows), -1)) if grad_weight else None,
            rows.sum(0) if grad_bias else None,
            None,
        )


def _outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left.T @ right`. oneDNN copies its first operand to transpose it, so that is the narrower one."""
    if left.shape[1] > 8 * right.shape[1]:
        return onednn_linear(right.T, left.T).T
    return onednn_linear(left.T, right.contiguous().T)
