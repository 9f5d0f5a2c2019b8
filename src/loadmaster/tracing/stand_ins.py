"""Shape-only stand-ins for bitsandbytes' layers and the flash-attn package, with their storage and work buffers.

Importing bitsandbytes would start CUDA.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

_BLOCK = 64  # Weights that share a one-byte scale.
_SCALE_BLOCK = 256  # Scales that share an fp32 one.
_CODE_BOOKS = 16 + 256


class Linear4bit(nn.Linear):
    """A 4-bit linear layer, to be built on the meta device. Like the real one, it is an `nn.Linear` to peft."""

    def __init__(
        self, in_features: int, out_features: int, bias: nn.Parameter | None, compute: torch.dtype, nested: bool = True
    ) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.compute = in_features, out_features, compute
        weights = in_features * out_features
        scales = -(-weights // _BLOCK)
        self.weight = nn.Parameter(torch.empty(-(-weights // 2), 1, dtype=torch.uint8), requires_grad=False)
        self.register_parameter("bias", bias)
        self.nested = nested  # The scales are quantized too.
        scale_bytes = scales + 4 * (scales // _SCALE_BLOCK + _CODE_BOOKS) if nested else 4 * scales
        self.register_buffer("scales", torch.empty(scale_bytes, dtype=torch.uint8))

    def forward(self, input: Tensor) -> Tensor:
        return _Dequantizing.apply(input.to(self.compute), self.bias, self).to(input.dtype)

    def dequantized(self) -> Tensor:
        scales = self.scales.float() if self.nested else None
        weight = self.weight.new_empty(self.out_features, self.in_features, dtype=self.compute).zero_()
        del scales
        return weight


class _Dequantizing(torch.autograd.Function):
    """The full weight exists only during each product."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, layer: Linear4bit) -> Tensor:
        ctx.layer = layer
        return nn.functional.linear(
            inputs, layer.dequantized(), None if bias is None else bias.to(inputs.dtype)
        ).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.layer.dequantized(), None, None


class Linear8bit(nn.Linear):
    """An 8-bit linear layer, to be built on the meta device."""

    def __init__(self, in_features: int, out_features: int, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.empty(out_features, in_features, dtype=torch.int8), requires_grad=False)
        self.register_parameter("bias", bias)
        self.register_buffer("scales", torch.empty(4 * out_features, dtype=torch.uint8))

    def forward(self, input: Tensor) -> Tensor:
        return _Int8Product.apply(input, self.weight)


class _Int8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        quantized = inputs.half().to(torch.int8)
        # The real layer keeps its input this way too, where recomputation cannot let go of it.
        ctx.weight, ctx.inputs = weight, inputs if ctx.needs_input_grad[0] else None
        with torch.autocast("cpu", enabled=False):
            product = nn.functional.linear(inputs, weight.new_empty(1, dtype=inputs.dtype).expand_as(weight))
        del quantized
        return product.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.weight.to(gradient.dtype), None


_NAME = "loadmaster_unmasked"


def flash_stand_in() -> str:
    """Register an attention for shape-only runs, and return its name. It has no mask function, so no mask is built."""
    AttentionInterface.register(_NAME, _attend)
    return _NAME


def _attend(*arguments: Any, softcap: float | None = None, **options: Any) -> Any:
    return AttentionInterface()["sdpa"](*arguments, **options)
