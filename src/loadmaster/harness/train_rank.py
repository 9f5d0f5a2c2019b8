"""One of `train`'s own workers on the virtual GPUs, running the code that it runs on real ones."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from loadmaster.config.files import read_dataclass
from loadmaster.data.batching.feed import Feed, StepExamples
from loadmaster.data.store import Examples
from loadmaster.kernels.optimizer import Update
from loadmaster.planner.profile.workload import tokens_run
from loadmaster.rehearsal.cuda.compat import hide_real_gpus
from loadmaster.rehearsal.cuda.gpus import VirtualGpus
from loadmaster.rehearsal.overlay import Overlay
from loadmaster.rehearsal.patching import Patches
from loadmaster.rehearsal.results import Request
from loadmaster.rehearsal.setup import rehearsing, result_of
from loadmaster.training import checkpoints, loop, process_group, rank, worker
from loadmaster.training.checkpoints import Checkpoints
from loadmaster.training.evaluation import Evaluator
from loadmaster.training.events import WORKER_CONFIG, Step, WorkerConfig
from loadmaster.training.stepper import Stepper

_EVALUATED_MICRO_BATCHES = 4
_GENERATED_TOKENS = 8
_MAX_SEARCHED_EXAMPLES = 50_000  # For the heaviest step.
_HEAVIEST_RAN = ", though the one with the largest micro-batch was"
_PHASES = (
    (Update, "apply", "optimizer"),
    (Evaluator, "evaluate", "evaluation"),
    (Checkpoints, "save", "save"),
    (Checkpoints, "load", "resume"),
    (rank, "save_from", "save"),
)


def rehearse_rank(folder: Path, launch: int, scratch: Path, number: int, visible: str, overlay: Overlay) -> None:
    """Do a worker's work. `scratch` and `visible` are the folder and CUDA_VISIBLE_DEVICES that it was given."""
    request, config = Request.read(folder), scratch / WORKER_CONFIG
    plan = read_dataclass(WorkerConfig, config).plan if config.exists() else None  # A selftest's worker has none.
    hide_real_gpus()
    os.environ |= {"CUDA_VISIBLE_DEVICES": visible, "TORCHDYNAMO_DISABLE": "1"}
    waits: Counter[str] = Counter()
    steps: list[Step] = []
    notes: list[str] = []
    out_of_memory = False
    with rehearsing(request, folder / f"rendezvous-{launch}", overlay) as (gpus, patches):
        patches.set(process_group, "_open_store", lambda *_: None)  # The rehearsal has its own rendezvous.
        patches.set(checkpoints, "room_for", lambda _: None)  # Nothing large is really written.
        _watch(patches, gpus, waits, steps)
        _limit_steps(patches, request, notes)
        if not request.compute:
            _compute_the_checks(patches, gpus)
        try:
            worker.work(scratch, number)
        except torch.OutOfMemoryError:
            out_of_memory = True
            raise
        finally:
            found = {"waits": dict(waits), "losses": [step.loss for step in steps] if request.compute else []}
            fields = {"steps": len(steps), "notes": notes, "out_of_memory": out_of_memory, "plan": plan, **found}
            result_of(gpus, [], launch=launch, rank=number, **fields).write(folder)


def _watch(patches: Patches, gpus: VirtualGpus, waits: Counter[str], steps: list[Step]) -> None:
    def step(real: Any, *args: Any) -> Any:
        gpus.phase, gpus.waits = "forward", waits
        try:
            return real(*args)
        finally:
            gpus.waits = None

    def record(real: Any, running: loop.TrainingLoop, event: Any) -> None:
        real(running, event)
        if isinstance(event, Step):
            steps.append(event)

    patches.wrap(Stepper, "step", step)
    patches.wrap(loop.TrainingLoop, "_record", record)
    for owner, name, phase in _PHASES:
        patches.wrap(owner, name, _within(lambda phase=phase: gpus.during(phase)))  # type: ignore[misc]


def _within(context: Callable[[], contextlib.AbstractContextManager[Any]]) -> Callable[..., Any]:
    def call(real: Any, *args: Any, **options: Any) -> Any:
        with context():
            return real(*args, **options)

    return call


def _compute_the_checks(patches: Patches, gpus: VirtualGpus) -> None:
    """Give values to what a worker verifies at its start. Shape-only weights have none, so a tiny model is probed."""
    patches.set(rank, "probes_whole_model", lambda _: False)
    patches.wrap(rank, "probe_tiny_model", _within(gpus.computing))
    patches.wrap(rank, "optimize", _within(gpus.computing))
    patches.set(rank, "require_causal_in_parts", lambda *_: None)
    patches.wrap(rank, "check_links", _within(gpus.computing))


def _limit_steps(patches: Patches, request: Request, notes: list[str]) -> None:
    """Cut the run to the rehearsal's steps, and end it with a checkpoint, which a short run would not reach."""

    def train(real: Any, running: loop.TrainingLoop) -> None:
        with Patches() as own:
            last = running.progress.step + (request.steps or running.config.steps)
            if last < running.config.steps:
                heaviest = None if request.compute else running.feed
                own.wrap(loop, "order_steps", lambda order, *args: _few(order(*args), last, heaviest))
                steps, ran = running.config.steps, "" if request.compute else _HEAVIEST_RAN
                notes.append(f"Not run: {steps - last:,} of the {steps:,} steps{ran}. --steps runs more.")
            real(running)
        running._checkpoint()

    def evaluate(real: Any, evaluator: Evaluator, *args: Any) -> Any:
        turns = iter([evaluator.feed.turns(np.argsort(-evaluator.feed.examples.input_lengths)[:512])])

        def longest(feed: Feed, indices: Any) -> Any:
            groups, counted = next(turns, ([], 0))
            return groups[:_EVALUATED_MICRO_BATCHES], counted

        with Patches() as own:
            own.set(Feed, "turns", longest)
            return real(evaluator, *args)

    patches.wrap(loop.TrainingLoop, "_train", train)
    if not request.compute:
        patches.wrap(Evaluator, "evaluate", evaluate)
        patches.set(Examples, "generation_limit", lambda *_: _GENERATED_TOKENS)


def _few(steps: Iterator[StepExamples], last: int, feed: Feed | None) -> Iterator[StepExamples]:
    """Yield the steps up to `last`. With a `feed`, the heaviest of the rest takes the place of that one."""
    yield from itertools.islice(steps, last - 1)
    final = next(steps)
    if feed:
        searched = itertools.islice(steps, _MAX_SEARCHED_EXAMPLES // len(final.indices))
        final = max(
            itertools.chain([final], searched),
            key=lambda step: max(tokens_run(feed, group) for own in feed.divide(step.indices) for group in own),
        )
    yield replace(final, ends_epoch=True)  # So that evaluation follows.
