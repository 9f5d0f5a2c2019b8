"""Hand-written RMS norms, replaced by torch's fused kernel, which keeps only its input and a number a row."""

import contextlib
import copy
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.kernels.checks import KernelTarget, require_same, sample
from loadmaster.kernels.compat import set_forward

_SCALES = (1e-5, 1e-3, 1.0, 1e3)  # The small ones show the epsilon, and the large one a clamp.


@dataclass(frozen=True)
class Norm:
    module: Any
    epsilon: float
    offset: bool  # The scale is one plus the weight.

    def __call__(self, inputs: Tensor) -> Tensor:
        weight = self.module.weight
        if inputs.dtype != weight.dtype or not inputs.numel():  # Models differ in the dtype that they then return.
            return type(self.module).forward(self.module, inputs)
        return self.fused(inputs, weight)

    def fused(self, inputs: Tensor, weight: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):  # The kernel sums in fp32 by itself.
            if self.offset:  # In 16 bits, adding one would round the weight away.
                return torch.rms_norm(inputs.float(), weight.shape, 1 + weight.float(), self.epsilon).to(inputs.dtype)
            return torch.rms_norm(inputs, weight.shape, weight, self.epsilon)

    def check(self, dtype: torch.dtype, device: torch.device, scale: float = 1.0) -> None:
        """Check the kernel with a weight of its own, since the model's may be sharded, or all ones."""
        width = len(self.module.weight)
        inputs = (sample(2, 3, 5, width, device=device) + 0.5) * scale
        weight = sample(width, dtype=dtype, device=device, seed=1)
        require_same(self.fused, functools.partial(_plain, self.module), [inputs.to(dtype), weight], dtype)


def find(model: nn.Module, target: KernelTarget) -> list[Norm]:
    """List the modules of one input and one vector that compute an RMS norm, whatever they are called."""
    known: dict[Any, Norm | None] = {}
    norms = []
    for module in filter(_could_be_norm, model.modules() if target.is_gpu else ()):  # The CPU has no fused kernel.
        if (kind := _kind(module)) not in known:
            known[kind] = _match(module)
        if like := known[kind]:
            norms.append(Norm(module, like.epsilon, like.offset))
    return norms


def apply(norms: list[Norm], target: KernelTarget) -> None:
    for norm in norms:
        set_forward(norm.module, norm)


def check(norms: list[Norm], target: KernelTarget, device: torch.device) -> None:
    for norm in {_kind(norm.module): norm for norm in norms}.values():
        for dtype in {target.precision.compute, target.precision.trainable}:
            norm.check(dtype, device)


def _could_be_norm(module: Any) -> bool:
    if next(module.children(), None) is not None:
        return False
    tensors = [(name, each.ndim) for name, each in (*module.named_parameters(), *module.named_buffers())]
    return tensors == [("weight", 1)] and len(inspect.signature(type(module).forward).parameters) == 2


def _kind(module: Any) -> tuple[Any, ...]:
    settings = (value for value in vars(module).values() if value is None or isinstance(value, float | int | str))
    return type(module), len(module.weight), *settings


def _match(module: nn.Module) -> Norm | None:
    epsilons = [value for value in vars(module).values() if isinstance(value, float)]
    for norm in (Norm(module, epsilon, offset) for epsilon in epsilons for offset in (False, True)):
        with contextlib.suppress(Exception):  # It is something else, whatever that is.
            for scale in _SCALES:
                norm.check(torch.float32, torch.device("cpu"), scale)
            norm.check(torch.bfloat16, torch.device("cpu"))
            return norm
    return None


def _plain(module: nn.Module, inputs: Tensor, weight: Tensor) -> Tensor:
    double = copy.copy(module)
    vars(double)["weight"] = weight
    return type(module).forward(double, inputs)
