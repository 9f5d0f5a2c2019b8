"""Row-wise arithmetic that torch.compile turns into one kernel, in runs that are long enough to repay it.

Only functions without gradients are compiled. What a pass keeps for its backward pass is decided outside them,
so it is the same compiled or not, and the planner traces it without compiling.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loadmaster.kernels.checks import Checks, require_close, sample
from loadmaster.kernels.compat import compile_for_any_rows

Kernel = Callable[..., tuple[Tensor, ...]]

_SAMPLE_ROWS = 32
_checks: Checks | None = None  # Of the process, as torch.compile's own caches are.


def start_compiling(checks: Checks | None) -> None:
    """Compile and check each kernel from now on, when it first meets a new width or dtype. None stops it."""
    global _checks
    _checks = checks


class Fusible:
    """A kernel that may be compiled. `plain` takes tensors of one number of rows, then settings, and changes none.

    `source` is what is compiled, where the compiler is better served by another way to write it.
    """

    def __init__(self, name: str, plain: Kernel, source: Kernel | None = None) -> None:
        self._name = f"the compiled {name}"
        self._plain, self._source = plain, source or plain
        self._compiled: dict[Any, Kernel] = {}

    def __call__(self, *tensors: Tensor, **settings: Any) -> tuple[Tensor, ...]:
        tensors = tuple(each.detach() for each in tensors)
        checks, device = _checks, tensors[0].device
        too_short = len(tensors[0]) < 2
        if checks is None or checks.outcomes.get(self._name) or too_short or device.type != checks.device.type:
            return self._plain(*tensors, **settings)
        results: list[Tensor] = []
        # Compiled code is guarded on both modes, and would be compiled again for the backward pass.
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            # Any call may compile, such as the first with too many elements for 32-bit indices.
            if checks.passes(self._name, lambda: results.extend(self._fused(tensors, settings))):
                return tuple(results)
        return self._plain(*tensors, **settings)

    def _fused(self, tensors: tuple[Tensor, ...], settings: dict[str, Any]) -> tuple[Tensor, ...]:
        kind = (*((each.shape[1:], each.dtype, each.device) for each in tensors), *settings.items())
        if kind not in self._compiled:
            compiled = compile_for_any_rows(self._source)
            rows = torch.arange(_SAMPLE_ROWS, device=tensors[0].device) % len(tensors[0])
            samples = [_ordinary(each[rows], seed) for seed, each in enumerate(tensors)]
            require_close(compiled(*samples, **settings), self._plain(*samples, **settings), tensors[0].dtype)
            self._compiled[kind] = compiled
        return self._compiled[kind](*(each.contiguous() for each in tensors), **settings)


def _ordinary(like: Tensor, seed: int) -> Tensor:
    """Draw values for a check. Real ones may be all zero, or an fp16 overflow that is no fault of the kernel."""
    return sample(*like.shape, dtype=like.dtype, device=like.device, seed=seed) if like.is_floating_point() else like
