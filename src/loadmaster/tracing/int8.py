"""A shape-only stand-in for bitsandbytes' 8-bit layer, as `nf4` has one for the 4-bit layer."""

from typing import Any

import torch
from torch import Tensor, nn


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
