"""One rank's training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from loadmaster.data.feed import Feed, Share
from loadmaster.data.order import StepExamples, order_steps
from loadmaster.errors import RunError
from loadmaster.models.precision import PRECISIONS
from loadmaster.step.stepper import Outcome, Stepper
from loadmaster.training.assignment import Assignment
from loadmaster.training.evaluation import Evaluator
from loadmaster.training.events import Activity, Step, WorkerEvent

_MOST_RETRIES = 32  # Each halves the loss scale.


@dataclass
class Loop:
    assignment: Assignment
    feed: Feed
    stepper: Stepper
    evaluator: Evaluator | None
    save: Callable[[Path], None]
    emit: Callable[[WorkerEvent], None]
    best_loss: float = math.inf
    saved_step: int = 0

    def run(self) -> None:
        assignment, job = self.assignment, self.assignment.job
        self._evaluate(0)
        steps = order_steps(len(self.feed.examples), job)
        step: StepExamples | None = next(steps)
        assert step is not None
        share = self.feed.share(step.indices)
        while step is not None:
            started = time.perf_counter()
            outcome, running = self._attempt(share, step), share
            if following := next(steps, None):  # Collated while the device is still busy.
                share = self.feed.share(following.indices)
            outcome = self._settled(outcome, running, step)
            self.emit(
                Step(
                    step=step.number,
                    epoch=step.epoch,
                    loss=outcome.loss.item(),
                    grad_norm=outcome.grad_norm.item(),
                    lr=outcome.lr,
                    tokens=running.tokens,
                    seconds=time.perf_counter() - started,
                )
            )
            if job.save_every and step.number % job.save_every == 0:
                self.save(Path(assignment.snapshots, f"step-{step.number}"))
            if step.ends_epoch or following is None:
                self._evaluate(step.number)
            step = following
        if not job.keep_best:
            self.saved_step = assignment.steps
            self.save(Path(assignment.result))

    def _attempt(self, share: Share, step: StepExamples) -> Outcome:
        torch.manual_seed(_dropout_seed(self.assignment.job.seed, step.number, self.feed.rank))
        return self.stepper.step(share, step.number)

    def _settled(self, outcome: Outcome, share: Share, step: StepExamples) -> Outcome:
        """A gradient that overflows fp16 lowers the loss scale, and the step runs again: no example is skipped."""
        for _ in range(_MOST_RETRIES * self._scales_loss):
            if outcome.grad_norm.isfinite() or not outcome.loss.isfinite():
                break
            outcome = self._attempt(share, step)
        if not (outcome.loss.isfinite() and outcome.grad_norm.isfinite()):
            finding = f"the loss is {outcome.loss.item():.4g} and the gradient's norm {outcome.grad_norm.item():.4g}"
            raise self._diverged(finding, step.number, trained=step.number > 1)
        return outcome

    def _evaluate(self, step: int) -> None:
        if self.evaluator is None:
            return
        self.emit(Activity("evaluating"))
        evaluation = self.evaluator.evaluate(step)
        if not math.isfinite(evaluation.loss):
            raise self._diverged(f"the held-out loss is {evaluation.loss}", step, trained=step > 0)
        self.emit(evaluation)
        # An adapter that is continued competes too, so that continuing never makes it worse.
        job = self.assignment.job
        if job.keep_best and (step or job.adapter) and evaluation.loss < self.best_loss:
            self.best_loss, self.saved_step = evaluation.loss, step
            self.save(Path(self.assignment.result))

    @property
    def _scales_loss(self) -> bool:
        return PRECISIONS[self.assignment.plan.precision].scales_loss

    def _diverged(self, finding: str, step: int, trained: bool) -> RunError:
        fixes = ["use --precision fp32, as some models overflow in fp16"] * self._scales_loss
        fixes += [f"lower --lr from {self.assignment.job.lr:g}"] * trained
        return RunError(
            f"training diverged at step {step}: {finding}. These weights were not saved.",
            f"{', or '.join(fixes) or 'check the weights of the model, which give this before any update'}.",
        )


def _dropout_seed(seed: int, step: int, rank: int) -> int:
    """Ranks draw different masks, and a step's masks do not depend on what ran before it."""
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
