"""Faster linear layers with the same arithmetic, applied from outside the model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from loadmaster.kernels.compat import dequantized, is_4bit, onednn_linear, set_forward

_MIN_NARROW_ROWS = 128  # With fewer, building oneDNN's kernels for a new shape costs more than they save.


def blas_is_slow_here() -> bool:
    """On AMD processors torch's BLAS, MKL, leaves AVX-512 unused; oneDNN does not, and is twice as fast."""
    processor = torch.cpu.get_capabilities()
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return bool(has_both and processor.get("avx512_f") and "AMD" in processor.get("cpu_name", ""))


def use_onednn(model: nn.Module) -> None:
    """For an fp32 model on the CPU, outside autocast."""
    for module in model.modules():
        if type(module) in {nn.Linear, Conv1D} or is_4bit(module):
            set_forward(module, functools.partial(_onednn_forward, module))


def matrix_of(layer: nn.Module, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs]. A 4-bit weight is dequantized to `dtype`, and lasts no longer than its product."""
    if is_4bit(layer):
        return dequantized(layer, weight, dtype)
    return weight.T if isinstance(layer, Conv1D) else weight


def narrow_product(rows: int, onednn: bool) -> Callable[..., Tensor]:
    """`F.linear` for an adapter's factors, with no gradient."""
    return _whole_onednn_linear if onednn and rows >= _MIN_NARROW_ROWS else nn.functional.linear


def _whole_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """oneDNN answers with a view, which a custom function's caller could not change in place."""
    return onednn_linear(inputs, weight, bias).detach()


def add_product(total: Tensor, rows: Tensor, weight: Tensor, onednn: bool) -> Tensor:
    """`total += rows @ weight.T`, with no gradient. cuBLAS adds as it writes, at no cost."""
    return total.add_(onednn_linear(rows, weight)) if onednn and len(rows) else total.addmm_(rows, weight.T)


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
        return _whole_onednn_linear(inputs, dequantized(quantized, weight, inputs.dtype) if quantized else weight, bias)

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
    """`left.T @ right`. oneDNN copies its first operand to transpose it, so that is the narrower one."""
    if left.shape[1] > 8 * right.shape[1]:
        return onednn_linear(right.T, left.T).T
    return onednn_linear(left.T, right.contiguous().T)
