"""`activation(gate) * up` as one operation that keeps only its two inputs."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loadmaster.kernels.compiling import Fusible


class Activation(NamedTuple):
    value: Callable[[Tensor], Tensor]
    grad: Callable[[Tensor, Tensor], Tensor]  # From the output's gradient and the input.


def _gelu(approximate: str) -> Activation:
    functions = (functional.gelu, torch.ops.aten.gelu_backward)
    return Activation(*(functools.partial(each, approximate=approximate) for each in functions))


ACTIVATIONS = {
    "silu": Activation(functional.silu, torch.ops.aten.silu_backward),
    "gelu": _gelu("none"),
    "gelu-tanh": _gelu("tanh"),
}


def _product(gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor]:
    return (ACTIVATIONS[activation].value(gate).mul_(up),)


def _gradients(gradient: Tensor, gate: Tensor, up: Tensor, activation: str, with_product: bool) -> tuple[Tensor, ...]:
    """Compute both gradients, and perhaps the product, in an order that holds no more at once than the results."""
    grad_gate = ACTIVATIONS[activation].grad(gradient * up, gate)
    activated = ACTIVATIONS[activation].value(gate)
    product = (activated * up,) if with_product else ()
    return grad_gate, activated.mul_(gradient), *product


gated_product = Fusible("gated activation", _product)
gated_gradients = Fusible("gradient of the gated activation", _gradients)


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return gated_product(gate, up, activation=activation)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *gated_gradients(gradient, *ctx.saved_tensors, activation=ctx.activation, with_product=False), None
