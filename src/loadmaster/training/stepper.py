"""One optimizer step, with the loss and gradient that a single device would have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from loadmaster.config.job import Job
from loadmaster.config.precision import Precision
from loadmaster.data.batching.feed import Share
from loadmaster.kernels.optimizer import build_optimizer, build_schedule
from loadmaster.tasks.objective import Objective

_FIRST_SCALE = 2.0**16
_STEPS_TO_DOUBLE = 2000


class Accumulator(Protocol):
    """An objective under a layout."""

    parameters: dict[str, nn.Parameter]  # What this rank's optimizer steps.
    gradient_divisor: int  # What the layout's reduction divides the sum of the ranks' gradients by.

    def accumulate(self, share: Share, weight: Tensor, after_pass: Callable[[], None]) -> Tensor:
        """Leave the reduced gradient in the parameters, and return the loss summed over all ranks."""

    def gradient_norm(self) -> Tensor:
        """Of the whole model."""


@dataclass(frozen=True)
class Outcome:
    """Reading the tensors waits for the device; outside fp16, nothing before that does."""

    loss: Tensor
    grad_norm: Tensor  # Before clipping.
    lr: float


@dataclass
class LossScale:
    """GradScaler's rule, decided by the whole model's norm. GradScaler sees one rank's part, so ranks could differ."""

    factor: float
    good_steps: int = 0

    def scale(self, weight: Tensor) -> Tensor:
        return weight * self.factor

    def follow(self, finite: bool) -> None:
        self.good_steps = (self.good_steps + 1) * finite % _STEPS_TO_DOUBLE
        if not self.good_steps:
            self.factor *= 2 if finite else 0.5


class Update:
    """From gradients to new weights: unscale, clip and step. After an fp16 overflow it only lowers the scale."""

    def __init__(
        self, parameters: list[nn.Parameter], job: Job, steps: int, precision: Precision, device: torch.device
    ) -> None:
        # A stage may hold nothing to train, and torch refuses an empty optimizer.
        self._parameters = parameters or [nn.Parameter(torch.zeros(1, device=device))]
        self._max_grad_norm = job.max_grad_norm
        self._scales_loss = precision.scales_loss
        self.optimizer = build_optimizer(self._parameters, job)
        self._schedule = build_schedule(self.optimizer, job, steps)
        self.scaler = LossScale(_FIRST_SCALE if precision.scales_loss else 1.0)

    def apply(self, step: int, measure: Callable[[], Tensor] | None = None) -> tuple[Tensor, float]:
        """Returns the gradient's norm before clipping, and the learning rate that was used."""
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        if self._scales_loss:
            for gradient in gradients:
                gradient.div_(self.scaler.factor)
        norm = measure() if measure else nn.utils.get_total_norm(gradients)
        if self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._max_grad_norm, norm)
        lr = self._schedule(step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        finite = not self._scales_loss or bool(norm.isfinite().all())
        if finite:
            self.optimizer.step()
        if self._scales_loss:
            self.scaler.follow(finite)
        self.optimizer.zero_grad()
        return norm, lr


class Stepper:
    def __init__(
        self,
        objective: Objective,
        engine: Accumulator,
        job: Job,
        steps: int,
        after_pass: Callable[[], None] = lambda: None,
    ) -> None:
        self._engine = engine
        self._device = objective.device
        self._after_pass = after_pass
        self._scales_loss = objective.precision.scales_loss
        self.update = Update(list(engine.parameters.values()), job, steps, objective.precision, self._device)

    def step(self, share: Share, number: int = 1) -> Outcome:
        loss = self.accumulate(share)

        def measure() -> Tensor:
            """In fp16, a loss can overflow while its gradient does not. Such a step must change nothing either."""
            norm = self._engine.gradient_norm()
            return norm + 0 * loss.to(norm.device) if self._scales_loss else norm

        return Outcome(loss, *self.update.apply(number, measure))

    def accumulate(self, share: Share) -> Tensor:
        """Leave the step's gradient in the parameters, and return its mean loss over all labels."""
        weight = torch.full((), self._engine.gradient_divisor / share.loss_terms, device=self._device)
        return self._engine.accumulate(share, self.update.scaler.scale(weight), self._after_pass) / share.loss_terms
