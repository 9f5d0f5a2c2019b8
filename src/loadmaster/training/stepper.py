"""One optimizer step, with the loss and gradient that a single device would have."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from loadmaster.data.batching.feed import Share
from loadmaster.kernels.optimizer import Update
from loadmaster.parallel.engine import Engine


@dataclass(frozen=True)
class Outcome:
    """A step's result. Reading its tensors waits for the device; outside fp16, nothing before that does."""

    loss: Tensor
    grad_norm: Tensor  # Before clipping.
    lr: float


class Stepper:
    def __init__(self, engine: Engine, steps: int, after_micro_batch: Callable[[], None] = lambda: None) -> None:
        self._engine, self._device, precision = engine, engine.device, engine.context.precision
        self._after_micro_batch = after_micro_batch
        self.update = Update(list(engine.parameters.values()), engine.context.job, steps, precision, self._device)

    def step(self, share: Share, number: int = 1) -> Outcome:
        loss = self.accumulate(share)

        def measure() -> Tensor:
            """Return the gradient's norm, or NaN if only the fp16 loss overflows: that step must change nothing too."""
            norm = self._engine.weights.gradient_norm()
            return norm + 0 * loss.to(norm.device) if self._engine.context.precision.scales_loss else norm

        return Outcome(loss, *self.update.apply(number, measure))

    def accumulate(self, share: Share) -> Tensor:
        """Leave the step's gradient in the parameters, and return its mean loss over all labels."""
        loss_scale = torch.full((), self._engine.gradient_divisor / share.loss_terms, device=self._device)
        summed = self._engine.accumulate(share, self.update.scaler.scale(loss_scale), self._after_micro_batch)
        return summed / share.loss_terms
