"""The weight update: the job's optimizer and schedule, gradient clipping and fp16's loss scaling."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.optimization import Adafactor, get_scheduler

from loadmaster.config.job import Job
from loadmaster.config.precision import Precision

_DEFAULT_WARMUP_SHARE = 0.03


def _bitsandbytes(name: str, groups: Any, lr: float) -> torch.optim.Optimizer:
    import bitsandbytes

    return getattr(bitsandbytes.optim, name)(groups, lr=lr)


_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": lambda groups, lr: torch.optim.AdamW(groups, lr=lr, fused=True),
    "adamw-foreach": lambda groups, lr: torch.optim.AdamW(groups, lr=lr, foreach=True),
    "adamw-8bit": lambda groups, lr: _bitsandbytes("AdamW8bit", groups, lr),
    "paged-adamw": lambda groups, lr: _bitsandbytes("PagedAdamW32bit", groups, lr),
    "adafactor": lambda groups, lr: Adafactor(groups, lr=lr, scale_parameter=False, relative_step=False),
}


def build_optimizer(parameters: list[nn.Parameter], job: Job) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": job.weight_decay},
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
    ]
    return _OPTIMIZERS[job.optimizer]([group for group in groups if group["params"]], job.lr)


def build_schedule(optimizer: torch.optim.Optimizer, job: Job, steps: int) -> Callable[[int], float]:
    """Build the function from a step, counted from 1, to its learning rate, by Trainer's schedules.

    A warm-up starts from 0, so by default a very short run has none.
    """
    if job.warmup is None:
        warmup = int(_DEFAULT_WARMUP_SHARE * steps)
    else:
        warmup = math.ceil(job.warmup * steps) if job.warmup < 1 else int(job.warmup)
    name = "constant_with_warmup" if job.schedule == "constant" else job.schedule
    factor = get_scheduler(name, optimizer, num_warmup_steps=warmup, num_training_steps=steps).lr_lambdas[0]
    return lambda step: job.lr * factor(step - 1)


_FIRST_SCALE = 2.0**16


_STEPS_TO_DOUBLE = 2000


@dataclass
class LossScale:
    """GradScaler's rule, decided by the whole model's norm. GradScaler sees one rank's part, so ranks could differ."""

    factor: float
    good_steps: int = 0

    def scale(self, loss_scale: Tensor) -> Tensor:
        return loss_scale * self.factor

    def follow(self, finite: bool) -> None:
        self.good_steps = (self.good_steps + 1) % _STEPS_TO_DOUBLE if finite else 0
        if not self.good_steps:
            self.factor *= 2 if finite else 0.5


class Update:
    """The optimizer step: unscale, clip and step. After an fp16 overflow it only lowers the scale."""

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
        """Update the weights. Return the gradient's norm before clipping, and the learning rate that was used."""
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
