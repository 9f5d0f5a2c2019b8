"""A LoRA layer as one operation: no copy of its input, and no sum or scaling over its output."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from loadmaster.models.blocks import find_blocks
from loadmaster.models.precision import Precision
from loadmaster.step.activations import gated_gradients, gated_product
from loadmaster.step.checks import require_same, sample
from loadmaster.step.compat import compute_dtype_4bit, dequantized, is_4bit, own_forward, set_forward, small_4bit_layer
from loadmaster.step.linear import add_product


@dataclass(frozen=True)
class Adapted:
    """The forward of a frozen layer with an adapter. Weights are read at each call, since sharding swaps them."""

    base: Any
    down: Any
    up: Any
    scale: float
    compute: torch.dtype
    onednn: bool

    def __call__(self, inputs: Tensor) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1]).to(self.compute)
        outputs = self._apply(rows.detach(), None, rows)
        outputs = outputs.view(*inputs.shape[:-1], outputs.shape[-1])
        return outputs.to(inputs.dtype) if is_4bit(self.base) else outputs  # As bitsandbytes answers.

    def of_gated(self, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        """Of the rows `activation(gate) * up`, which are not kept: the backward pass works them out again."""
        return self._apply(gated_product(gate, up, activation=activation)[0], activation, gate, up)

    def matrix(self, weight: Tensor) -> Tensor:
        """[outputs, inputs]"""
        if is_4bit(self.base):
            return dequantized(self.base, weight, self.compute)
        return weight.T if isinstance(self.base, Conv1D) else weight

    def _apply(self, rows: Tensor, activation: str | None, *sources: Tensor) -> Tensor:
        weight = self.base.weight
        outputs = _Adapter.apply(self, activation, rows, weight, self.down.weight, self.up.weight, *sources)
        # Recomputation stops once the last tensor is saved, so with the frozen product after that, it skips a
        # block's last one. The gradient above is already that of the sum.
        add_product(outputs.detach(), rows, self.matrix(weight), self.onednn)
        return outputs


class _Adapter(torch.autograd.Function):
    """Its value is the adapter's term and the bias. Its gradient is the whole layer's."""

    @staticmethod
    def forward(
        ctx: Any,
        layer: Adapted,
        activation: str | None,
        rows: Tensor,
        weight: Tensor,
        down: Tensor,
        up: Tensor,
        *sources: Tensor,
    ) -> Tensor:
        down, up, bias = down.to(rows.dtype), up.to(rows.dtype), layer.base.bias
        low_rank = (rows @ down.T).mul_(layer.scale)
        ctx.layer, ctx.activation = layer, activation
        ctx.save_for_backward(weight, down, up, low_rank, *sources)
        return nn.functional.linear(low_rank, up, None if bias is None else bias.to(rows.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer, (weight, down, up, low_rank, *sources) = ctx.layer, ctx.saved_tensors
        of_low_rank = (gradient @ up).mul_(layer.scale)
        of_rows, rows = None, sources[0]
        if any(ctx.needs_input_grad[-len(sources) :]) or ctx.activation:
            of_rows = add_product(of_low_rank @ down, gradient, layer.matrix(weight).T, layer.onednn)
        of_sources: Sequence[Tensor | None] = [of_rows]
        if ctx.activation and of_rows is not None:
            *of_sources, rows = gated_gradients(of_rows, *sources, activation=ctx.activation, with_product=True)
        return None, None, None, None, of_low_rank.T @ rows, gradient.T @ low_rank, *of_sources


def plain_adapters(model: nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, lora.LoraLayer) and _is_plain(each)]


def add_in_place(layers: list[Any]) -> None:
    """For any plain adapter, with dropout too: its second product adds into the layer's output."""
    for layer in layers:
        set_forward(layer, functools.partial(_adding_forward, layer, layer.active_adapters[0]))


def fusible_adapters(model: nn.Module, compute: torch.dtype) -> list[Any]:
    """Those within blocks. Elsewhere, hooks on the frozen layer may move its inputs between devices."""
    layers = (layer for block in find_blocks(model) for layer in plain_adapters(block))
    return [layer for layer in layers if _is_fusible(layer, compute)]


def fuse_adapters(layers: list[Any], compute: torch.dtype, onednn: bool) -> None:
    for layer in layers:
        name = layer.active_adapters[0]
        parts = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        set_forward(layer, Adapted(*parts, compute, onednn))


def fused_adapter(layer: nn.Module) -> Adapted | None:
    forward = own_forward(layer)
    return forward if isinstance(forward, Adapted) else None


def check_adapters(quantized: bool, precision: Precision, onednn: bool, device: torch.device) -> None:
    """On a layer of its own, since the model's may be sharded."""
    inputs, outputs, rank, scale, compute = 128, 192, 8, 1.5, precision.compute
    weight, bias = sample(outputs, inputs, dtype=compute) / 8, sample(outputs, dtype=compute, device=device)
    if quantized:
        base = small_4bit_layer(weight, device)
    else:
        base = nn.Linear(inputs, outputs, device="meta")
        base.weight = nn.Parameter(weight.to(device), requires_grad=False)
    base.bias = nn.Parameter(bias, requires_grad=False)

    def fast(rows: Tensor, down: Tensor, up: Tensor) -> Tensor:
        with precision.autocast(device):
            return Adapted(base, _Holder(down), _Holder(up), scale, compute, onednn)(rows)

    def plain(rows: Tensor, down: Tensor, up: Tensor) -> Tensor:
        with precision.autocast(device):
            return base(rows) + scale * (rows @ down.T @ up.T)

    factors = [
        sample(*shape, dtype=precision.trainable, device=device) / 4 for shape in ((rank, inputs), (outputs, rank))
    ]
    require_same(fast, plain, [sample(2, 37, inputs, dtype=compute, device=device, seed=1), *factors], compute)


@dataclass(frozen=True)
class _Holder:
    weight: Tensor


def _is_plain(layer: Any) -> bool:
    # By name, since importing bitsandbytes starts CUDA.
    kinds = {type(layer).__name__, type(layer.base_layer).__name__}
    return kinds <= {"Linear", "Linear4bit", "Conv1D"} and not layer.lora_variant and not any(layer.lora_bias.values())


def _is_fusible(layer: Any, compute: torch.dtype) -> bool:
    base = layer.base_layer
    return (
        isinstance(layer.lora_dropout[layer.active_adapters[0]], nn.Identity)
        and not any(each.requires_grad for each in base.parameters())
        and (compute_dtype_4bit(base) if is_4bit(base) else base.weight.dtype) == compute
    )


def _adding_forward(layer: Any, adapter: str, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs = layer.base_layer(rows)
    down, up = layer.lora_A[adapter], layer.lora_B[adapter].weight
    low_rank = down(layer.lora_dropout[adapter](rows.to(outputs.dtype)))
    # Autocast leaves in-place products alone, and a 4-bit layer answers fp32 inputs in fp32.
    outputs = outputs.addmm_(low_rank.to(outputs.dtype), up.to(outputs.dtype).T, alpha=layer.scaling[adapter])
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])
