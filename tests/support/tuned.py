"""The tuned path on given tokens, in this process or as one of several gloo ranks."""

import logging
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.distributed.tensor import DTensor

from loadmaster import Job
from loadmaster.config.parallelism import Parallelism
from loadmaster.config.plan import Overrides
from loadmaster.config.pretrained.source import ModelSource, open_source
from loadmaster.data.batching.feed import count_steps, order_steps
from loadmaster.data.encoding import Encoded
from loadmaster.data.store import Examples, StoredSplit, write_tokens
from loadmaster.hardware.host import cpu_workers
from loadmaster.kernels.registry import CHUNKED_LOSS, PACKING
from loadmaster.launch.failures import PlanMismatchError
from loadmaster.models.lora import resolve_lora
from loadmaster.models.vocabulary import token_rows
from loadmaster.parallel.collectives import gather
from loadmaster.parallel.mesh import RankContext
from loadmaster.planner.defaults import default_plan
from loadmaster.training.rank import build_engine
from loadmaster.training.stepper import Stepper
from tests.support import plain, tiny

LR = 1e-3


@dataclass
class Case:
    """Eleven examples in steps of five: the last step has one, so a second rank has none."""

    model: Path
    job: dict = field(default_factory=dict)
    overrides: dict = field(default_factory=lambda: {"micro_batch": 2})
    count: int = 11
    stages: dict | None = None
    replicas: int | None = None
    pipeline: int = 1  # Stages beside another layout.

    def __post_init__(self):
        self.config = transformers.AutoConfig.from_pretrained(self.model)
        settings = {"method": "lora" if "adapter" in self.job else "full", "batch_size": 5, "max_length": 24}
        job = Job(**settings | {"lr": LR, "shuffle": False, "max_grad_norm": 1.0} | self.job)
        self.job = resolve_lora(job.with_defaults(), ModelSource(str(self.model), self.config))

    def examples(self):
        random = np.random.default_rng(0)
        examples, named = [], token_rows(ModelSource(str(self.model), self.config), self.job).trained
        # Padding reaches experts too, and its zero gradient makes the plain loop's Adam step them.
        shortest = 23 if self.config.model_type == "switch_transformers" else 3
        for _ in range(self.count):
            inputs, labels = (random.integers(5, tiny.VOCABULARY, random.integers(shortest, 24)) for _ in range(2))
            for ids in (inputs, labels) if named else ():
                ids[1::3] = random.choice(named, len(ids[1::3]))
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
        overrides = Overrides(**case.overrides)
        layout = overrides.layout or ("ddp" if ranks > 1 else "single")
        degrees = {"replicate": case.replicas or 1, "pipeline": case.pipeline}
        plan = default_plan(
            case.job, cpu_workers(ranks, None), replace(overrides, layout="ddp") if case.stages else overrides
        )
        plan = replace(
            plan, parallel=Parallelism.over(layout, ranks, bool(overrides.offload), **degrees), stages=case.stages
        )
        context = RankContext(job=case.job, plan=plan, rank=rank, device=torch.device(device))
        self.start(case.model, context, store(case.examples()))

    def start(self, model, context, examples):
        """Build the engine, and again without what it finds not to be exact, as a run does."""
        source, self.mismatches = open_source(str(model)), []
        while True:
            try:
                self.engine = build_engine(source, context, 0, logging.getLogger("loadmaster").warning)
                break
            except PlanMismatchError as error:
                self.mismatches.append(error.problem)
                kept = tuple(name for name in context.plan.optimizations if name not in error.optimizations)
                context = replace(context, plan=replace(context.plan, optimizations=kept))
        self.job, self.plan = context.job, context.plan
        self.model, self.objective = self.engine.model, self.engine.objective
        self.packed, self.chunked = PACKING in self.plan.optimizations, CHUNKED_LOSS in self.plan.optimizations
        self.feed = self.engine.feed(examples)
        self.stepper = Stepper(self.engine, count_steps(len(examples), self.job))
        self.shares = [self.feed.share(step.indices) for step in order_steps(examples.bounds, self.job)]

    def whole(self, part):
        """`part` of each trainable weight, such as its gradient, put together from all ranks."""
        own = {name: part(each) for name, each in self.engine.parameters.items()}
        own = {name: each.detach().cpu().clone() for name, each in own.items() if each is not None}
        if self.plan.parallel.holds_whole_model:
            return own
        sharded = {name for name, each in self.model.named_parameters() if isinstance(each, DTensor)}
        parts = {}
        for held, in_shards in gather((own, sharded))[: self.plan.processes // self.plan.replicas]:
            for name, each in held.items():
                parts[name] = torch.cat([parts[name], each]) if name in parts and name in in_shards else each
        return parts

    def train(self):
        before = self.whole(lambda weight: weight)
        self.stepper.accumulate(self.shares[0])
        first = self.whole(lambda weight: weight.grad)
        self.stepper.update.optimizer.zero_grad()
        outcomes = [self.stepper.step(share, number) for number, share in enumerate(self.shares, 1)]
        self.first_norm = outcomes[0].grad_norm.item()
        changes = {name: each - before[name] for name, each in self.whole(lambda weight: weight).items()}
        return plain.Trace([each.loss.item() for each in outcomes], first, changes)


def store(examples):
    with tempfile.TemporaryDirectory() as folder:  # The mapped files outlive their names.
        tokens, rows = Path(folder, "tokens"), Path(folder, "rows.npy")
        np.save(rows, write_tokens(tokens, (Encoded("", inputs, labels, False) for inputs, labels in examples)))
        return Examples(StoredSplit(str(tokens), str(rows), len(examples)))
