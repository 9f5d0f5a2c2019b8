"""What a kernel is chosen for, and how it is held against the plain path on the device that will run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from loadmaster.config.errors import Log, first_line
from loadmaster.config.fallback import raise_unless_refusal
from loadmaster.config.precision import Precision

# Relative, by norm: a few roundings in that dtype. A wrong formula or mask is off by tenths.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class MismatchError(ArithmeticError):
    pass


class KernelTarget(NamedTuple):
    blocks: list[nn.Module]  # The model's transformer blocks.
    precision: Precision
    capability: float | None  # The GPU's, or None on the CPU.

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None


@dataclass
class Checks:
    """The checks so far, with why each failed, or None if it passed. `log` hears of each name's first failure."""

    device: torch.device
    log: Log = lambda _: None
    outcomes: dict[str, str | None] = field(default_factory=dict)

    def passes(self, name: str, check: Callable[[], object]) -> bool:
        self.outcomes.setdefault(name, None)
        try:
            check()
        except Exception as error:  # A model or a GPU that cannot take an optimization may fail in any way.
            raise_unless_refusal(error)
            if not self.outcomes[name]:
                self.outcomes[name] = first_line(error)
                self.log(f"training goes on without {name}, to the same result: {first_line(error)}")
            return False
        return True

    @property
    def failures(self) -> dict[str, str]:
        return {name: reason for name, reason in self.outcomes.items() if reason}


def sample(
    *shape: int, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", seed: int = 0
) -> Tensor:
    """Draw normal numbers, leaving the run's random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(device, dtype)


def require_same(
    fast: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: Sequence[Tensor], dtype: torch.dtype
) -> None:
    """Raise unless the values, and the gradients of all inputs, agree to the rounding of `dtype`."""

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
