"""Gated feed-forward layers, found by what their code does and not by their names."""

import contextlib
import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.kernels.activations import ACTIVATIONS, Gated
from loadmaster.kernels.checks import KernelTarget, require_same, sample
from loadmaster.kernels.compat import set_forward
from loadmaster.kernels.lora import fused_adapter


@dataclass(frozen=True)
class FeedForward:
    """`down(activation(gate(x)) * up(x))`, by the names of the module's children."""

    module: nn.Module
    gate: str
    up: str
    down: str
    activation: str
    compute: torch.dtype

    def __call__(self, inputs: Tensor) -> Tensor:
        gate_layer, up_layer, down_layer = (getattr(self.module, name) for name in (self.gate, self.up, self.down))
        if type(gate_layer) is type(up_layer) is nn.Linear and torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(self.compute)  # Autocast would make and keep a copy for each.
        gate, up = gate_layer(inputs).flatten(0, -2), up_layer(inputs).flatten(0, -2)
        if (gate.shape, gate.dtype) != (up.shape, up.dtype):
            product = ACTIVATIONS[self.activation].value(gate) * up
        elif (adapted := fused_adapter(down_layer)) and gate.dtype == adapted.compute:
            return adapted.of_gated(gate, up, self.activation).unflatten(0, inputs.shape[:-1])
        else:
            product = Gated.apply(gate, up, self.activation)
        return down_layer(product.unflatten(0, inputs.shape[:-1]))


def find(model: nn.Module, target: KernelTarget) -> list[FeedForward]:
    modules = (module for block in target.blocks for module in list(block.modules())[1:])
    return [found for module in modules if (found := _match(module, target.precision.compute))]


def apply(layers: list[FeedForward], target: KernelTarget) -> None:
    for layer in layers:
        set_forward(layer.module, layer)


def check(layers: list[FeedForward], target: KernelTarget, device: torch.device) -> None:
    inputs = [sample(37, 96, dtype=target.precision.compute, device=device, seed=seed) for seed in (0, 1)]
    for name in {layer.activation for layer in layers}:
        require_same(
            lambda gate, up, name=name: Gated.apply(gate, up, name),
            lambda gate, up, name=name: ACTIVATIONS[name].value(gate) * up,
            inputs,
            target.precision.compute,
        )


@dataclass(frozen=True)
class _Term:
    """A symbolic tensor. Anything but a child's call or a product raises, so a clamp or a scale is never missed."""

    operation: str
    operands: tuple["_Term", ...] = ()

    def __mul__(self, other: "_Term") -> "_Term":
        return _Term("*", (self, other))


def _match(module: nn.Module, compute: torch.dtype) -> FeedForward | None:
    children = dict(module.named_children())
    if len(children) != 4:
        return None
    double = copy.copy(module)
    vars(double).update({name: lambda operand, name=name: _Term(name, (operand,)) for name in children})
    formulas = set()
    for double.training in (True, False):
        try:
            formulas.add(type(module).forward(double, _Term("x")))
        except Exception:  # It does something else, whatever that is.
            return None
    match list(formulas):
        case [_Term(down, [_Term("*", [first, second])])]:
            for factors in ((first, second), (second, first)):
                match factors:
                    case _Term(act, [_Term(gate, [_Term("x")])]), _Term(up, [_Term("x")]):
                        linear = all(hasattr(children.get(name), "in_features") for name in (gate, up, down))
                        if linear and (activation := _activation_of(children.get(act))):
                            return FeedForward(module, gate, up, down, activation, compute)
    return None


def _activation_of(module: Any) -> str | None:
    if module is None or module.state_dict():
        return None
    sizes = torch.logspace(-3, 5, 256, device="cpu")
    points = torch.stack([sizes, -sizes])
    with contextlib.suppress(Exception):
        values = type(module).forward(module, points.clone())
        return next(
            name for name, each in ACTIVATIONS.items() if torch.allclose(values, each.value(points), 1e-5, 1e-6)
        )
    return None
