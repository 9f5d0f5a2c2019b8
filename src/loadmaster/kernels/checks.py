"""Holding a shortcut against the plain path, on the device that will run it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from loadmaster.config.errors import Log, first_line
from loadmaster.config.fallback import raise_unless_refusal

# Relative, by norm: a few roundings in that dtype. A wrong formula or mask is off by tenths.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class MismatchError(ArithmeticError):
    pass


@dataclass
class Checks:
    """Runs each shortcut's check, and says once why one is dropped."""

    device: torch.device
    log: Log = logging.getLogger(__name__).warning
    dropped: list[str] = field(default_factory=list)

    def passes(self, name: str, check: Callable[[], object]) -> bool:
        try:
            check()
        except Exception as error:  # A kernel that this GPU or build lacks may fail in any way.
            raise_unless_refusal(error)
            self.drop(name, first_line(error))
            return False
        return True

    def drop(self, name: str, reason: str) -> None:
        if name not in self.dropped:
            self.dropped.append(name)
            self.log(f"training goes on without {name}, to the same result: {reason}")


def sample(
    *shape: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", seed: int = 0
) -> Tensor:
    """Normal numbers that leave the run's random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device, dtype)


def require_same(
    fast: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor], dtype: torch.dtype
) -> None:
    """Raises unless the values, and the gradients of all inputs, agree to the rounding of `dtype`."""

    def results(function: Callable[..., Tensor]) -> list[Tensor]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        with torch.enable_grad():
            value = function(*leaves)
        upstream = sample(*value.shape, dtype=value.dtype, device=value.device, seed=len(inputs))
        return [value.detach(), *torch.autograd.grad(value, leaves, upstream)]

    require_close(results(fast), results(plain), dtype)


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    for ours, plain in zip(found, expected, strict=True):
        if (ours.shape, ours.dtype) != (plain.shape, plain.dtype):
            raise MismatchError(f"it gives {ours.dtype} {list(ours.shape)} for {plain.dtype} {list(plain.shape)}")
        error, size = (ours.float() - plain.float()).norm().item(), plain.float().norm().item()
        if not error <= _TOLERANCES[dtype] * size:
            raise MismatchError(f"it is off by {error:.3g} in a result of norm {size:.3g}")
