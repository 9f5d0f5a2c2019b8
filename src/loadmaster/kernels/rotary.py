"""The rotary embedding in three passes, or one when compiled, for models whose own function gives the same."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.kernels.checks import KernelTarget, require_same, sample
from loadmaster.kernels.compat import rotary_function, use_rotary_function
from loadmaster.kernels.compiling import Fusible


def _rotated(rows: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> tuple[Tensor]:
    """Rotate [tokens, heads, width] rows by [tokens, 1, width] angles. The transpose gives the gradient."""
    half = rows.shape[-1] // 2
    first, second = sin[..., :half], sin[..., half:]
    first, second, sign = (second, first, 1) if transposed else (first, second, -1)
    result = rows * cos
    result[..., :half].addcmul_(rows[..., half:], first, value=sign)
    result[..., half:].addcmul_(rows[..., :half], second, value=-sign)
    return (result,)


_rotate = Fusible("rotary embedding", _rotated)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(rows, cos, sin, transposed=False)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _rotate(gradient, *ctx.saved_tensors, transposed=True)[0], None, None


@dataclass(frozen=True)
class Rotary:
    """A stand-in for a model's function, which still gets any call of a form that was not checked."""

    stock: Callable[..., Any]
    promotes: bool  # Given angles in fp32, it answers in fp32.

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if options or len(arguments) != 4 or not _is_usual(*arguments):
            return self.stock(*arguments, **options)
        *states, cos, sin = arguments
        batch, _, length, width = states[0].shape
        angles = [each.expand(batch, length, width).reshape(-1, 1, width) for each in (cos, sin)]
        rotated = (_Rotation.apply(each.transpose(1, 2).flatten(0, 1), *angles) for each in states)
        rotated = (each if self.promotes else each.to(states[0].dtype) for each in rotated)
        return tuple(each.unflatten(0, (batch, length)).transpose(1, 2) for each in rotated)

    def check(self, dtype: torch.dtype, angles_dtype: torch.dtype, device: torch.device) -> None:
        states = [sample(2, heads, 7, 16, dtype=dtype, device=device, seed=heads) for heads in (4, 2)]
        angles = [sample(2, 7, 16, dtype=angles_dtype, device=device, seed=seed) for seed in (0, 1)]
        require_same(
            lambda *both: torch.cat(self(*both, *angles), dim=1),
            lambda *both: torch.cat(self.stock(*both, *angles), dim=1),
            states,
            dtype,
        )


def find(model: nn.Module, target: KernelTarget) -> dict[nn.Module, Rotary]:
    """Find the rotary functions that the kernel matches, by the attention layer that calls each."""
    modules = [module for block in target.blocks for module in list(block.modules())[1:]]
    stock = {kind: rotary_function(kind) for kind in set(map(type, modules))}
    matched = {kind: rotary for kind, function in stock.items() if function and (rotary := _match(function))}
    return {module: matched[type(module)] for module in modules if type(module) in matched}


def apply(layers: dict[nn.Module, Rotary], target: KernelTarget) -> None:
    for layer, rotary in layers.items():
        use_rotary_function(layer, rotary)


def check(layers: dict[nn.Module, Rotary], target: KernelTarget, device: torch.device) -> None:
    for rotary in set(layers.values()):
        rotary.check(target.precision.compute, target.precision.compute, device)


def _is_usual(query: Any, key: Any, cos: Any, sin: Any) -> bool:
    """Say whether states are [batch, heads, tokens, width], rotated over their whole width by fixed angles."""
    return (
        all(isinstance(each, Tensor) for each in (query, key, cos, sin))
        and query.ndim == key.ndim == cos.ndim + 1 == 4
        and query.shape[2:] == key.shape[2:] == cos.shape[1:] == sin.shape[1:]
        and len(query) == len(key) >= len(cos) == len(sin)
        and query.shape[-1] % 2 == 0
        and query.dtype == key.dtype
        and cos.dtype == sin.dtype in {query.dtype, torch.float32}
        and not (cos.requires_grad or sin.requires_grad)
    )


def _match(stock: Callable[..., Any]) -> Rotary | None:
    for rotary in (Rotary(stock, promotes=True), Rotary(stock, promotes=False)):
        with contextlib.suppress(Exception):  # It pairs other elements, or takes other arguments.
            for dtype in (torch.float32, torch.bfloat16):
                rotary.check(dtype, torch.float32, torch.device("cpu"))
            return rotary
    return None
