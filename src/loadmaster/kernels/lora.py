"""A LoRA layer as one operation: no copy of its input, and no sum or scaling over its output."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from loadmaster.config.precision import Precision
from loadmaster.kernels.activations import Gated, gated_gradients, gated_product
from loadmaster.kernels.checks import KernelTarget, require_same, sample
from loadmaster.kernels.compat import dequantized, is_4bit, own_forward, set_forward, small_4bit_layer


@dataclass(frozen=True)
class FusedLora:
    """The forward of a frozen layer with an adapter. Weights are read at each call, since sharding swaps them."""

    base: Any
    lora_A: Any
    lora_B: Any
    scale: float
    dropout: Callable[[Tensor], Tensor] | None
    compute: torch.dtype

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).to(self.compute)
        outputs = self._apply(rows.detach(), None, rows, self.dropout(rows) if self.dropout else None)
        outputs = outputs.view(*inputs.shape[:-1], outputs.shape[-1])
        return outputs.to(inputs.dtype) if is_4bit(self.base) else outputs  # As bitsandbytes answers.

    def of_gated(self, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        """Apply the layer to `activation(gate) * up`, which is not kept: the backward pass works it out again."""
        if self.dropout:
            return self(Gated.apply(gate, up, activation))
        return self._apply(gated_product(gate, up, activation=activation)[0], activation, gate, up)

    def _apply(self, rows: Tensor, activation: str | None, first: Tensor, second: Tensor | None) -> Tensor:
        weight = self.base.weight
        outputs = _LoraFunction.apply(
            self, activation, rows, weight, self.lora_A.weight, self.lora_B.weight, first, second
        )
        # Recomputation stops once the last tensor is saved, so with the frozen product after that, it skips a
        # block's last one. The gradient above is already that of the sum.
        _add_product(self.base, outputs.detach(), rows, _matrix_of(self.base, weight.detach(), self.compute))
        return outputs


class _LoraFunction(torch.autograd.Function):
    """The adapter's term and the bias, with the gradient of the whole layer.

    With an activation, `first` and `second` are the gate and its values. Without, they are the rows and, if there
    is dropout, what it leaves of them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        layer: FusedLora,
        activation: str | None,
        rows: Tensor,
        weight: Tensor,
        lora_A: Tensor,
        lora_B: Tensor,
        first: Tensor,
        second: Tensor | None,
    ) -> Tensor:
        lora_A, lora_B, bias = lora_A.to(rows.dtype), lora_B.to(rows.dtype), layer.base.bias
        seen = rows if activation or second is None else second
        low_rank = linear(seen, lora_A).mul_(layer.scale)
        ctx.layer, ctx.activation = layer, activation
        ctx.save_for_backward(weight, lora_A, lora_B, low_rank, *((first, second) if activation else (seen,)))
        return linear(low_rank, lora_B, None if bias is None else bias.to(rows.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, (weight, lora_A, lora_B, low_rank, *kept) = ctx.layer, ctx.saved_tensors
        gradient = gradient.contiguous()
        grad_low_rank = linear(gradient, lora_B.T).mul_(layer.scale)
        grad_first, grad_second, seen = None, None, kept[0]
        if ctx.activation or ctx.needs_input_grad[-2]:
            grad_first = linear(grad_low_rank, lora_A.T)
            if layer.dropout:
                grad_first, grad_second = torch.zeros_like(grad_first), grad_first
            _add_product(layer.base, grad_first, gradient, _matrix_of(layer.base, weight, layer.compute).T)
            if ctx.activation:
                grad_first, grad_second, seen = gated_gradients(
                    grad_first, *kept, activation=ctx.activation, with_product=True
                )
        grad_A, grad_B = linear(grad_low_rank.T, seen.T), linear(low_rank.T, gradient.T).T
        return None, None, None, None, grad_A, grad_B, grad_first, grad_second


def find(model: nn.Module, target: KernelTarget) -> list[Any]:
    """List the plain LoRA layers in blocks. Elsewhere, hooks on the frozen layer may move inputs between devices."""
    layers = (each for block in target.blocks for each in block.modules() if isinstance(each, lora.LoraLayer))
    return [layer for layer in layers if _is_plain(layer, target.precision.compute)]


def apply(layers: list[Any], target: KernelTarget) -> None:
    for layer in layers:
        name = layer.active_adapters[0]
        dropout = None if isinstance(layer.lora_dropout[name], nn.Identity) else layer.lora_dropout[name]
        parts = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.scaling[name], dropout
        set_forward(layer, FusedLora(*parts, target.precision.compute))


def fused_adapter(layer: nn.Module) -> FusedLora | None:
    forward = own_forward(layer)
    return forward if isinstance(forward, FusedLora) else None


def check(layers: list[Any], target: KernelTarget, device: torch.device) -> None:
    check_adapters(any(is_4bit(layer.base_layer) for layer in layers), target.precision, device)


def check_adapters(quantized: bool, precision: Precision, device: torch.device) -> None:
    """Check the kernel on a layer of its own, since the model's may be sharded."""
    inputs, outputs, rank, scale, compute = 128, 192, 8, 1.5, precision.compute
    weight, bias = sample(outputs, inputs, dtype=compute) / 8, sample(outputs, dtype=compute, device=device)
    if quantized:
        base = small_4bit_layer(weight, device)
    else:
        base = nn.Linear(inputs, outputs, device="meta")
        base.weight = nn.Parameter(weight.to(device), requires_grad=False)
    base.bias = nn.Parameter(bias, requires_grad=False)

    def fast(rows: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
        layers = SimpleNamespace(weight=lora_A), SimpleNamespace(weight=lora_B)
        with precision.autocast(device):
            return FusedLora(base, *layers, scale, None, compute)(rows)

    def plain(rows: Tensor, lora_A: Tensor, lora_B: Tensor) -> Tensor:
        with precision.autocast(device):
            return base(rows) + scale * (rows @ lora_A.T @ lora_B.T)

    factors = [
        sample(*shape, dtype=precision.trainable, device=device) / 4 for shape in ((rank, inputs), (outputs, rank))
    ]
    require_same(fast, plain, [sample(2, 67, inputs, dtype=compute, device=device, seed=1), *factors], compute)


def _is_plain(layer: Any, compute: torch.dtype) -> bool:
    base = layer.base_layer
    return (
        # By name, since importing bitsandbytes starts CUDA.
        {type(layer).__name__, type(base).__name__} <= {"Linear", "Linear4bit", "Conv1D"}
        and not (layer.lora_variant or any(layer.lora_bias.values()))
        and not any(each.requires_grad for each in base.parameters())
        and (is_4bit(base) or base.weight.dtype == compute)
    )


def _add_product(base: nn.Module, total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Do `total += rows @ weight.T`, by the layer's own product if it has one. cuBLAS adds as it writes, at no cost."""
    own = vars(base).get("add_product")
    return own(total, rows, weight) if own else total.addmm_(rows, weight.T)


def _matrix_of(layer: nn.Module, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return [outputs, inputs]. A 4-bit weight is dequantized to `dtype`, and lasts no longer than its product."""
    if is_4bit(layer):
        return dequantized(layer, weight, dtype)
    return weight.T if isinstance(layer, Conv1D) else weight
