"""One rank's training loop."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError

from loadmaster.config.errors import RunError, first_line
from loadmaster.config.precision import PRECISIONS
from loadmaster.data.batching.feed import Feed, Share, StepExamples, order_steps
from loadmaster.kernels.optimizer import LossScale
from loadmaster.launch.failures import Fp16OverflowError, SnapshotError
from loadmaster.parallel.collectives import any_rank
from loadmaster.training.checkpoints import Checkpoints
from loadmaster.training.evaluation import Evaluator
from loadmaster.training.events import Activity, Evaluation, Notice, Step, WorkerConfig, WorkerEvent
from loadmaster.training.meter import PeakMeter
from loadmaster.training.resumption import Progress
from loadmaster.training.stepper import Outcome, Stepper

_MAX_RETRIES = 32  # Each halves the loss scale.
_MIN_CHECKPOINT_SECONDS = 60
_SMALL_FILES_BYTES = 2**16  # Of a result: its config, its headers and run.json.
_CHECKPOINT_SHARE = 0.02  # Of the run's time, at most.


class _Stopping(Exception):
    pass


@dataclass
class TrainingLoop:
    config: WorkerConfig
    rank: int
    feed: Feed
    stepper: Stepper
    evaluator: Evaluator | None
    checkpoints: Checkpoints
    meter: PeakMeter
    save: Callable[[Path], None]
    emit: Callable[[WorkerEvent], None]
    stop_asked: bool = False
    progress: Progress = field(default_factory=Progress)
    _checkpointed_step: int = 0
    _checkpoint_due: float = 0.0
    _skipping: set[str] = field(default_factory=set)  # Kinds of save whose last try failed, which is logged once.

    def run(self) -> bool:
        """Train, and say whether the run came to its end. Asked to stop, it saves a checkpoint first."""
        if resume := self.config.resume:
            self.emit(Activity("reading the checkpoint", on_disk=True))
            self.checkpoints.load(Path(resume))
            self.progress = Progress.read(Path(resume))
            if self._scales_loss and self.progress.loss_scale:  # On other GPUs, `auto` is another precision.
                self.stepper.update.scaler = LossScale(**self.progress.loss_scale)
            self._checkpointed_step = self.progress.step
        self._checkpoint_due = time.monotonic() + _MIN_CHECKPOINT_SECONDS
        try:
            self._train()
        except _Stopping:
            self._checkpoint(stopping=True)
            return False
        except Fp16OverflowError:  # The step that overflowed changed no weight, so none is lost.
            self._checkpoint()
            raise
        if not self.config.job.keep_best:
            self.progress.saved_step = self.config.steps
            self._require_finite_weights()
            self.checkpoints.make_room(self._result_bytes())
            self.save(Path(self.config.result))
        return True

    def _train(self) -> None:
        done = self.progress.step
        steps = itertools.islice(order_steps(self.feed.examples.bounds, self.config.job), max(done - 1, 0), None)
        self._after(next(steps) if done else None)  # What the checkpoint's step still owes.
        step = next(steps, None)
        share = step and self.feed.share(step.indices)
        while step and share:
            started = time.perf_counter()
            outcome, following = self._attempt(share, step), next(steps, None)
            following_share = following and self.feed.share(following.indices)  # While the device is still busy.
            outcome = self._settled(outcome, share, step)
            self.progress.step = step.number
            self._record(
                Step(
                    step=step.number,
                    epoch=step.epoch,
                    loss=outcome.loss.item(),
                    grad_norm=outcome.grad_norm.item(),
                    lr=outcome.lr,
                    tokens=share.tokens,
                    seconds=time.perf_counter() - started,
                )
            )
            self._after(step)
            step, share = following, following_share

    def _after(self, step: StepExamples | None) -> None:
        """Stop, save or evaluate, as is due after `step`. None stands for the time before the first."""
        job, number = self.config.job, self.progress.step
        last = number == self.config.steps
        numbered = bool(step and job.save_every and number % job.save_every == 0)
        self.stop_asked |= number == self.config.stop_after
        stop, due = any_rank([self.stop_asked, time.monotonic() >= self._checkpoint_due])
        if stop and not last:
            raise _Stopping
        if numbered or (due and not last):
            self._checkpoint()
        if numbered and self.config.snapshots:
            self._snapshot(Path(self.config.snapshots, f"step-{number}"))
        history = self.progress.history
        if (step is None or step.ends_epoch or last) and not (history and isinstance(history[-1], Evaluation)):
            self._evaluate()

    def _stop_if_asked(self) -> None:
        if any_rank([self.stop_asked])[0]:
            raise _Stopping

    def _checkpoint(self, stopping: bool = False) -> None:
        if self.progress.step == self._checkpointed_step:
            return
        self._require_finite_weights()
        self.emit(Activity("saving a checkpoint", on_disk=True))
        started = time.monotonic()
        self.progress.loss_scale = asdict(self.stepper.update.scaler) if self._scales_loss else {}
        with self.meter.transient():
            failure = self.checkpoints.save(self.progress, spare_bytes=0 if stopping else self._result_bytes())
        if stopping:  # The user must hear that these steps are lost.
            self._skipping.clear()
        self._note_skipped("checkpoint", failure)
        if failure is None:
            self._checkpointed_step = self.progress.step
        now = time.monotonic()
        self._checkpoint_due = now + max(_MIN_CHECKPOINT_SECONDS, (now - started) / _CHECKPOINT_SHARE)

    def _snapshot(self, destination: Path) -> None:
        if any_rank([destination.exists()])[0]:
            return
        failure = self.checkpoints.lack_of_room(self._model_bytes(), self._result_bytes())
        if failure is None:
            try:
                self.save(destination)
            except (OSError, SafetensorError) as error:
                failure = f"it could not be written to {destination.parent} ({first_line(error)})"
                if self.config.plan.processes > 1:
                    raise SnapshotError(self._skipped("snapshot", failure), "free some space there.") from None
        self._note_skipped("snapshot", failure)

    def _model_bytes(self) -> int:
        tokenizer = sum(path.stat().st_size for path in Path(self.config.tokenizer).iterdir())
        return self.checkpoints.weight_bytes() + tokenizer + _SMALL_FILES_BYTES

    def _result_bytes(self) -> int:
        """Count the room that saving takes. The parts of a sharded model go through files."""
        return self._model_bytes() * (1 if self.config.plan.parallel.holds_whole_model else 2)

    def _note_skipped(self, kind: str, failure: str | None) -> None:
        if failure is None:
            self._skipping.discard(kind)
        elif kind not in self._skipping:
            self._skipping.add(kind)
            self.emit(Notice(self._skipped(kind, failure)))

    def _skipped(self, kind: str, failure: str) -> str:
        return f"the {kind} of step {self.progress.step} is skipped, since {failure}."

    def _attempt(self, share: Share, step: StepExamples) -> Outcome:
        torch.manual_seed(_dropout_seed(self.config.job.seed, step.number, self.rank))
        return self.stepper.step(share, step.number)

    def _settled(self, outcome: Outcome, share: Share, step: StepExamples) -> Outcome:
        """Repeat a step with a lower loss scale while its gradient overflows fp16, so that no example is skipped."""
        for _ in range(_MAX_RETRIES if self._scales_loss else 0):
            if outcome.grad_norm.isfinite() or not outcome.loss.isfinite():
                break
            outcome = self._attempt(share, step)
        if not (outcome.loss.isfinite() and outcome.grad_norm.isfinite()):
            finding = f"the loss is {outcome.loss.item():.4g} and the gradient's norm {outcome.grad_norm.item():.4g}"
            raise self._not_finite(finding, step.number)
        return outcome

    def _evaluate(self) -> None:
        if self.evaluator is None:
            return
        progress, job = self.progress, self.config.job
        self.emit(Activity("evaluating"))
        evaluation = self.evaluator.evaluate(progress.step, self._stop_if_asked)
        if not math.isfinite(evaluation.loss):
            raise self._not_finite(f"the held-out loss is {evaluation.loss}", progress.step)
        # An adapter that is continued competes too, so that continuing never makes it worse.
        better = progress.best_loss is None or evaluation.loss < progress.best_loss
        self._record(evaluation)
        if job.keep_best and (progress.step or job.adapter) and better:
            progress.best_loss, progress.saved_step = evaluation.loss, progress.step
            self.save(Path(self.config.result))

    def _record(self, event: Step | Evaluation) -> None:
        self.progress.history.append(event)
        self.emit(event)

    def _require_finite_weights(self) -> None:
        if not self.checkpoints.weights_are_finite():
            raise self._diverged("some weights are not finite", self.progress.step)

    @property
    def _scales_loss(self) -> bool:
        return PRECISIONS[self.config.plan.precision].scales_loss

    def _not_finite(self, finding: str, step: int) -> RunError:
        if self._scales_loss:
            return Fp16OverflowError(f"fp16 overflows at step {step}: {finding}.", "use --precision fp32.")
        return self._diverged(finding, step)

    def _diverged(self, finding: str, step: int) -> RunError:
        if self._checkpointed_step == self.progress.step:
            self.checkpoints.retract()
        return RunError(
            f"training diverged at step {step}: {finding}. These weights were not saved.",
            f"lower --lr from {self.config.job.lr:g}."
            if self.progress.step
            else "check the weights of the model, which give this before any update.",
        )


def _dropout_seed(seed: int, step: int, rank: int) -> int:
    """Derive a seed by which ranks draw different masks, and a step's do not depend on what ran before it."""
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])
