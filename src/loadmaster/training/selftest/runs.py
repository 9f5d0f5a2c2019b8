"""Real runs of `train` on random models: every layout against one device, resuming, and the planner's predictions."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from loadmaster.config.devices import MARGIN, Device, size
from loadmaster.config.errors import LoadmasterError, RunError
from loadmaster.config.job import Job
from loadmaster.config.parallelism import LAYOUTS
from loadmaster.config.plan import Overrides
from loadmaster.config.precision import PRECISIONS
from loadmaster.hardware.selection import Hardware
from loadmaster.launch.failures import StoppedError, quoting_log
from loadmaster.planner.defaults import native_precision
from loadmaster.training.driver import run_training
from loadmaster.training.events import Event, Step
from loadmaster.training.planning import NoFitError
from loadmaster.training.results import LOGS
from loadmaster.training.run import Run
from loadmaster.training.selftest.models import ModelSize, build_model, write_job
from loadmaster.training.selftest.results import FAIL, PASS, SKIP, WARN, Result

_STEPS, _STOP_AFTER, _TIMED_STEPS = 4, 2, 8
_LR = 1e-3
_LOSS_TOLERANCE, _CHANGE_TOLERANCE = 1e-4, 0.01  # Relative: of losses and the first gradient's norm, and of weights.
_WORKSPACE_BYTES = 64 * 2**20  # cuBLAS's own differs between generations, and is much of so small a model's peak.
_OVERESTIMATE = 1.15
_TIME_TOLERANCE = 2
_REPORT = "report this table."
_EQUAL_MODEL = ModelSize(width=128, blocks=4, vocabulary=512, length=48)
# By whether the device is fast enough to take the larger one in a moment.
_TIMED_MODELS = {False: ModelSize(256, 4, 4096, 128), True: ModelSize(1536, 4, 16384, 1024)}
_FAST_TFLOPS = 2


@dataclass(frozen=True)
class _Trained:
    losses: list[float]
    grad_norm: float  # Of the first step.
    weights: dict[str, torch.Tensor]


class Runs:
    def __init__(self, hardware: Hardware, devices: Sequence[Device], folder: Path) -> None:
        self._hardware, self._devices, self._folder = replace(hardware, rendezvous="none"), devices, folder
        self._numbers = itertools.count()
        self._batch_size = max(8, 2 * len(devices))

    def against_one_device(self) -> Iterator[Result]:
        """Compare each layout with one device, and that with a plain loop on the CPU: in fp32, on all weights."""
        shape = _EQUAL_MODEL._replace(blocks=max(_EQUAL_MODEL.blocks, min(len(self._devices), 16)))
        self._model, self._data, ids = write_job(self._folder / "equal", shape, _STEPS * self._batch_size)
        self._job = Job(
            method="full",
            precision="fp32",
            batch_size=self._batch_size,
            lr=_LR,
            schedule="constant",
            weight_decay=0,
            shuffle=False,
        )
        self._start = load_file(self._model / "model.safetensors")
        self._reference, self._against = _plain_loop(shape, ids), "a plain loop on the CPU"
        several = len(self._devices) > 1
        for overrides in [*(Overrides(layout=name) for name in LAYOUTS), Overrides(layout="zero3", offload=True)]:
            name = f"{overrides.layout} + offload" if overrides.offload else str(overrides.layout)
            if several or not overrides.preset.uses or overrides.offload:
                yield self._compared("layout", name, overrides)
            else:
                yield Result("layout", name, SKIP, "it needs two devices")
        stopped, resumed = ("zero3", "ddp") if several else ("single", "single")
        name = f"stop under {stopped}, resume under {resumed}" if several else "stop and resume"
        yield self._compared("checkpoint", name, Overrides(layout=resumed), stopped_under=Overrides(layout=stopped))

    def against_predictions(self, fp32_tflops: float) -> Iterator[Result]:
        """Compare a LoRA run with its plan, in the devices' own precision and the planner's layout."""
        shape = _TIMED_MODELS[fp32_tflops >= _FAST_TFLOPS]
        dtype = PRECISIONS[native_precision("auto", self._devices)].compute
        self._model, self._data, _ = write_job(self._folder / "timed", shape, self._batch_size, dtype)
        self._job = Job(batch_size=self._batch_size, steps=_TIMED_STEPS)
        steps: list[Step] = []
        try:
            run = self._train(Overrides(), self._folder / "out", steps)
        except StoppedError:
            raise
        except LoadmasterError as error:
            yield Result.failed("prediction", "LoRA run", error)
            return
        yield _peak(run)
        real, predicted = statistics.median(step.seconds for step in steps[2:]), run.plan.step_seconds
        near = 1 / _TIME_TOLERANCE < real / predicted < _TIME_TOLERANCE
        yield Result(
            "prediction",
            "step time",
            PASS if near else WARN,
            f"{real:.3g} s, predicted {predicted:.3g} s",
            "" if near else f"plans still fit, but may not pick the fastest layout; {_REPORT}",
            {"step_seconds": real, "predicted_seconds": predicted},
        )

    def _compared(self, group: str, name: str, overrides: Overrides, stopped_under: Overrides | None = None) -> Result:
        out = self._folder / f"out-{next(self._numbers)}"
        steps: list[Step] = []
        try:
            if stopped_under:
                with contextlib.suppress(StoppedError):
                    self._train(stopped_under, out, steps, _STOP_AFTER)
            run = self._train(overrides, out, steps)
        except StoppedError:
            raise
        except LoadmasterError as error:
            return Result.failed(group, name, error)
        if [step.step for step in steps] != list(range(1, _STEPS + 1)):
            return Result(group, name, FAIL, f"it ran the steps {[step.step for step in steps]}", _REPORT)
        found = _Trained([step.loss for step in steps], steps[0].grad_norm, load_file(out / "model.safetensors"))
        loss_error, change_error = self._errors(found)
        equal = loss_error <= _LOSS_TOLERANCE and change_error <= _CHANGE_TOLERANCE
        detail = f"losses within {loss_error:.0e} and weight changes within {change_error:.0e} of {self._against}"
        if equal and group == "layout" and not overrides.preset.uses:
            self._reference, self._against = found, "one device"
        figures = {"loss_error": loss_error, "weight_change_error": change_error} | _peak(run).figures
        return Result(group, name, PASS if equal else FAIL, detail, "" if equal else _REPORT, figures)

    def _errors(self, found: _Trained) -> tuple[float, float]:
        expected = self._reference
        ours, theirs = (torch.tensor([*each.losses, each.grad_norm], dtype=torch.float64) for each in (found, expected))
        apart, changed = (
            torch.cat([(each[name] - expected.weights[name]).flatten() for name in self._start]).norm()
            for each in (found.weights, self._start)
        )
        return (ours / theirs - 1).abs().max().item(), (apart / changed).item()

    def _train(self, overrides: Overrides, out: Path, steps: list[Step], stop_after: int | None = None) -> Run:
        def listen(event: Event) -> None:
            if isinstance(event, Step):
                steps.append(event)

        try:
            return run_training(
                str(self._model), str(self._data), self._job, self._hardware, overrides, out, listen, None, stop_after
            )
        except NoFitError as error:  # Its advice is about a job, which here is not the user's to change.
            raise RunError(error.problem, "free more memory on the devices, and run it again.") from None
        except LoadmasterError as error:
            raise quoting_log(error, out / LOGS) from None


def _plain_loop(shape: ModelSize, ids: torch.Tensor) -> _Trained:
    model = build_model(shape)
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), _LR, weight_decay=0), [], []
    for batch in ids.chunk(_STEPS):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        optimizer.step()
        optimizer.zero_grad()
    return _Trained(losses, norms[0], model.state_dict())


def _peak(run: Run) -> Result:
    """Compare the real and the predicted peak, on the device that was most underestimated."""
    pairs = zip(run.devices, run.plan.devices, strict=True)
    real, predicted = max(
        ((used.peak_bytes, planned.peak_allocated_bytes) for used, planned in pairs), key=lambda each: each[0] - each[1]
    )
    allowed = predicted * (1 + MARGIN) + (_WORKSPACE_BYTES if run.plan.devices[0].is_gpu else 0)
    status = FAIL if real > allowed else WARN if predicted > real * _OVERESTIMATE else PASS
    fixes = {FAIL: f"keep room with --reserve, and {_REPORT}", WARN: _REPORT}
    figures = f"{size(real)}, predicted {size(predicted)} ({predicted / real - 1:+.1%})"
    return Result(
        "prediction",
        "peak memory",
        status,
        f"{figures}, under {run.plan.name} in {run.plan.precision}",
        fixes.get(status, ""),
        {"peak_bytes": real, "predicted_peak_bytes": predicted},
    )
