"""One optimizer step, with the loss and gradient that a single device would have."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from loadmaster.data.collation import MicroBatch
from loadmaster.data.feed import Share
from loadmaster.job import Job
from loadmaster.models.precision import Precision
from loadmaster.step.objective import Objective
from loadmaster.step.optimizer import build_optimizer, build_schedule


class Engine(Protocol):
    """An objective under a layout."""

    gradient_divisor: int  # What the layout's reduction divides the sum of the ranks' gradients by.

    def micro_step(self, last: bool) -> AbstractContextManager[object]:
        """Surrounds a forward and backward pass. Gradients are reduced in a step's last one."""

    def __call__(self, batch: MicroBatch, weight: Tensor, /) -> Tensor: ...

    def total(self, value: Tensor) -> Tensor:
        """The sum over the ranks."""


@dataclass(frozen=True)
class Outcome:
    """Reading the tensors waits for the device; nothing before that does."""

    loss: Tensor
    grad_norm: Tensor  # Before clipping.
    lr: float


class Update:
    """From gradients to new weights: unscale, clip and step. After an fp16 overflow it only lowers the scale."""

    def __init__(
        self, parameters: list[nn.Parameter], job: Job, steps: int, precision: Precision, device: torch.device
    ) -> None:
        self._parameters = parameters
        self._max_grad_norm = job.max_grad_norm
        self.optimizer = build_optimizer(parameters, job)
        self._schedule = build_schedule(self.optimizer, job, steps)
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision.scales_loss)

    def apply(self, step: int) -> tuple[Tensor, float]:
        """Returns the gradient's norm before clipping, and the learning rate that was used."""
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([each.grad for each in self._parameters if each.grad is not None])
        if self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(self._parameters, self._max_grad_norm, norm)
        lr = self._schedule(step)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm, lr


class Stepper:
    def __init__(
        self, objective: Objective, engine: Engine, job: Job, steps: int, after_pass: Callable[[], None] = lambda: None
    ) -> None:
        self._engine = engine
        self._device = objective.device
        self._after_pass = after_pass
        trainable = [each for each in objective.parameters() if each.requires_grad]
        self.update = Update(trainable, job, steps, objective.precision, self._device)

    def step(self, share: Share, number: int = 1) -> Outcome:
        return Outcome(self.accumulate(share), *self.update.apply(number))

    def accumulate(self, share: Share) -> Tensor:
        """Leave the step's gradient in the parameters, and return its mean loss over all labels."""
        weight = torch.full((), self._engine.gradient_divisor / share.labelled, device=self._device)
        weight = self.update.scaler.scale(weight)
        summed = torch.zeros((), device=self._device)
        for number, batch in enumerate(share.micro_batches, 1):
            with self._engine.micro_step(last=number == len(share.micro_batches)):
                loss = self._engine(batch, weight) * share.counts
                loss.backward(weight)
            summed += loss.detach()
            self._after_pass()
        return self._engine.total(summed) / share.labelled
