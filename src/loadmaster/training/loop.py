"""One rank's training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from loadmaster.data.feed import Feed
from loadmaster.data.order import StepExamples, order_steps
from loadmaster.errors import RunError
from loadmaster.models.precision import PRECISIONS
from loadmaster.step.stepper import Outcome, Stepper
from loadmaster.training.assignment import Assignment
from loadmaster.training.evaluation import Evaluator
from loadmaster.training.events import Activity, Step, WorkerEvent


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
        if self.evaluator:
            self.emit(Activity("evaluating"))
            self.emit(self.evaluator.evaluate(step=0))
        steps = order_steps(len(self.feed.examples), job)
        step: StepExamples | None = next(steps)
        assert step is not None
        share = self.feed.share(step.indices)
        while step is not None:
            started = time.perf_counter()
            torch.manual_seed(_dropout_seed(job.seed, step.number, self.feed.rank))
            outcome, tokens = self.stepper.step(share), share.tokens
            if following := next(steps, None):  # Collated while the device is still busy.
                share = self.feed.share(following.indices)
            loss, grad_norm = self._read(outcome, step)
            self.emit(
                Step(
                    step=step.number,
                    epoch=step.epoch,
                    loss=loss,
                    grad_norm=grad_norm,
                    lr=outcome.lr,
                    tokens=tokens,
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

    def _read(self, outcome: Outcome, step: StepExamples) -> tuple[float, float | None]:
        loss, grad_norm = outcome.loss.item(), outcome.grad_norm.item()
        # Under loss scaling, an overflowed gradient skips the step and lowers the scale.
        if not (math.isfinite(grad_norm) or PRECISIONS[self.assignment.plan.precision].scales_loss):
            raise self._diverged(f"the gradient's norm is {grad_norm} and the loss {loss:.4g}", step.number)
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}", step.number)
        return loss, grad_norm if math.isfinite(grad_norm) else None

    def _evaluate(self, step: int) -> None:
        if self.evaluator is None:
            return
        self.emit(Activity("evaluating"))
        evaluation = self.evaluator.evaluate(step)
        if not math.isfinite(evaluation.loss):
            raise self._diverged(f"the held-out loss is {evaluation.loss}", step)
        self.emit(evaluation)
        if self.assignment.job.keep_best and evaluation.loss < self.best_loss:
            self.best_loss, self.saved_step = evaluation.loss, step
            self.save(Path(self.assignment.result))

    def _diverged(self, finding: str, step: int) -> RunError:
        fp16 = PRECISIONS[self.assignment.plan.precision].scales_loss
        return RunError(
            f"training diverged at step {step}: {finding}. These weights were not saved.",
            f"lower --lr from {self.assignment.job.lr:g}"
            + (", or use --precision fp32: some models overflow in fp16." if fp16 else "."),
        )


def _dropout_seed(seed: int, step: int, rank: int) -> int:
    """Ranks draw different masks, and a step's masks do not depend on what ran before it."""
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
