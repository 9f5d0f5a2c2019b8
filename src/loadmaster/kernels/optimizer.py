"""The job's optimizer and learning-rate schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.optimization import Adafactor, get_scheduler

from loadmaster.config.job import Job

_DEFAULT_WARMUP_SHARE = 0.03


def _bitsandbytes(name: str) -> Callable[..., torch.optim.Optimizer]:
    def build(groups: Any, lr: float) -> torch.optim.Optimizer:
        import bitsandbytes

        return getattr(bitsandbytes.optim, name)(groups, lr=lr)

    return build


_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": lambda groups, lr: torch.optim.AdamW(groups, lr=lr, fused=True),
    "adamw-foreach": lambda groups, lr: torch.optim.AdamW(groups, lr=lr, foreach=True),
    "adamw-8bit": _bitsandbytes("AdamW8bit"),
    "paged-adamw": _bitsandbytes("PagedAdamW32bit"),
    "adafactor": lambda groups, lr: Adafactor(groups, lr=lr, scale_parameter=False, relative_step=False),
}


def build_optimizer(parameters: list[nn.Parameter], job: Job) -> torch.optim.Optimizer:
    groups: list[dict[str, Any]] = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": job.weight_decay},
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
    ]
    return _OPTIMIZERS[job.optimizer]([group for group in groups if group["params"]], job.lr)


def build_schedule(optimizer: torch.optim.Optimizer, job: Job, steps: int) -> Callable[[int], float]:
    """The learning rate of a step, counted from 1, by Trainer's schedules.

    A warm-up starts from 0, so by default a very short run has none.
    """
    if job.warmup is None:
        warmup = int(_DEFAULT_WARMUP_SHARE * steps)
    else:
        warmup = math.ceil(job.warmup * steps) if job.warmup < 1 else int(job.warmup)
    name = "constant_with_warmup" if job.schedule == "constant" else job.schedule
    factor = get_scheduler(name, optimizer, num_warmup_steps=warmup, num_training_steps=steps).lr_lambdas[0]
    return lambda step: job.lr * factor(step - 1)
