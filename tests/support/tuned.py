"""The tuned path on given tokens, in this process or as one of several gloo ranks."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers

from loadmaster import Job
from loadmaster.data.encoding import Encoded
from loadmaster.data.feed import Feed
from loadmaster.data.order import count_steps, order_steps
from loadmaster.data.store import Examples, StoredSplit, write_tokens
from loadmaster.hardware.cpu import cpu_workers
from loadmaster.layouts import RUNNABLE
from loadmaster.models.lora import resolve_lora
from loadmaster.models.precision import PRECISIONS
from loadmaster.models.source import ModelSource
from loadmaster.placement.loading import load_for_training
from loadmaster.planning.defaults import default_plan
from loadmaster.plans import Pins
from loadmaster.step.stepper import Stepper
from loadmaster.step.tuning import tune
from tests.support import plain, tiny

LR = 1e-3


@dataclass
class Case:
    """Eleven examples in steps of five: the last step has one, so a second rank has none."""

    model: Path
    job: dict = field(default_factory=dict)
    pins: dict = field(default_factory=lambda: {"micro_batch": 2})
    count: int = 11

    def __post_init__(self):
        self.config = transformers.AutoConfig.from_pretrained(self.model)
        settings = {"method": "lora" if "adapter" in self.job else "full", "batch_size": 5, "max_length": 24}
        job = Job(**settings | {"lr": LR, "shuffle": False, "max_grad_norm": 1.0} | self.job)
        self.job = resolve_lora(job.with_defaults(), ModelSource(str(self.model), self.config))

    def examples(self):
        random = np.random.default_rng(0)
        examples = []
        # Padding reaches experts too, and its zero gradient makes the plain loop's Adam step them.
        shortest = 23 if self.config.model_type == "switch_transformers" else 3
        for _ in range(self.count):
            inputs, labels = (random.integers(5, tiny.VOCABULARY, random.integers(shortest, 24)) for _ in range(2))
            if not self.config.is_encoder_decoder:
                labels = np.where(np.arange(len(inputs)) < random.integers(1, len(inputs)), -100, inputs)
            examples.append((inputs.astype(np.int32), labels.astype(np.int32)))
        return examples

    def plain(self, **options):
        examples, size = self.examples(), self.job.batch_size
        steps = [examples[start : start + size] for start in range(0, len(examples), size)]
        return plain.train(plain.load(self.model, self.job.adapter, **options), steps, LR, self.job.weight_decay)


class Rank:
    def __init__(self, case, rank=0, ranks=1, device="cpu"):
        self.job, device = case.job, torch.device(device)
        self.plan = plan = default_plan(self.job, cpu_workers(ranks, None), Pins(**case.pins))
        self.model = load_for_training(str(case.model), self.job, PRECISIONS[plan.precision], device, print)
        self.objective, batching = tune(self.model, plan, 0, device)
        self.feed = Feed(store(case.examples()), batching, rank, [1] * ranks)
        self.engine = RUNNABLE[plan.layout](self.objective)
        self.stepper = Stepper(self.objective, self.engine, self.job, count_steps(case.count, self.job))
        self.shares = [self.feed.share(step.indices) for step in order_steps(case.count, self.job)]

    def train(self):
        parameters = plain.trainable(self.model)
        before = {name: each.detach().clone() for name, each in parameters.items()}
        self.stepper.accumulate(self.shares[0])
        first = {name: each.grad.cpu().clone() for name, each in parameters.items() if each.grad is not None}
        self.model.zero_grad()
        losses = [self.stepper.step(share, number).loss.item() for number, share in enumerate(self.shares, 1)]
        return plain.Trace(
            losses, first, {name: (each.detach() - before[name]).cpu() for name, each in parameters.items()}
        )


def store(examples):
    with tempfile.TemporaryDirectory() as folder:  # The mapped files outlive their names.
        tokens, rows = Path(folder, "tokens"), Path(folder, "rows.npy")
        np.save(rows, write_tokens(tokens, (Encoded("", inputs, labels, False) for inputs, labels in examples)))
        return Examples(StoredSplit(str(tokens), str(rows), len(examples)))
