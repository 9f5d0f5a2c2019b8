"""A shape-only stand-in for bitsandbytes' NF4 layer, with its storage and its work buffers.

Importing bitsandbytes starts CUDA, and a planner must leave the GPUs alone.
"""

from typing import Any

import torch
from torch import Tensor, nn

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
