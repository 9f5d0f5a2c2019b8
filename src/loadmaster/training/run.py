"""The record of a run: `metrics.jsonl` while it lasts, and `run.json` once it is whole."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from loadmaster.config.files import from_json
from loadmaster.config.job import Job
from loadmaster.config.plan import Plan, with_degrees
from loadmaster.data.summary import DataSummary
from loadmaster.training.events import Evaluation, Event, Finished, Loaded, Prepared, Step

METRICS_FILE = "metrics.jsonl"
RUN_FILE = "run.json"


@dataclass(frozen=True)
class DeviceUse:
    name: str
    index: int
    peak_bytes: int  # Of tensors: `torch.cuda.max_memory_allocated`, or its like on the CPU.


@dataclass(frozen=True, kw_only=True)
class Run:
    """A finished run. `out` opens with `from_pretrained`; the other fields are those of `run.json`."""

    out: Path
    model: str
    job: Job
    plan: Plan
    data: list[DataSummary]
    route: Loaded
    steps: int
    saved_step: int  # The last one, or with `keep_best` the best.
    loss: float  # Of the last step.
    evaluations: list[Evaluation]
    tokens: int
    train_seconds: float  # In steps only: no loading, evaluation or saving.
    tokens_per_second: float
    devices: list[DeviceUse]

    def to_json(self) -> str:
        fields = {name: value for name, value in asdict(self).items() if name != "out"}
        versions = {name: version(name) for name in ("torch", "transformers", "peft")}
        return json.dumps({"version": 1, **fields, "libraries": versions}, indent=2, ensure_ascii=False) + "\n"

    @classmethod
    def from_json(cls, text: str, out: Path) -> "Run":
        fields = json.loads(text)
        return from_json(cls, fields | {"out": out, "plan": with_degrees(fields["plan"])})


def holds_our_metrics(path: Path) -> bool:
    """Say whether we wrote this file. It grows until a run is killed, so its lines are its only record."""
    names = Step.__annotations__.keys()
    try:
        with path.open("rb") as file:
            # A full disk may have cut the last line short.
            whole = (line for number, line in enumerate(file) if line.endswith(b"\n") or not number)
            return all({key for key in json.loads(line) if not key.startswith("eval_")} == names for line in whole)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        return False


class MetricsRecorder:
    """A listener that writes a line of metrics for each step."""

    def __init__(self, prepared: Prepared, live: Path, history: Sequence[Event]) -> None:
        """Start the file anew, with the `history` of the checkpoint that the run goes on from."""
        self.finished: Finished | None = None
        self._prepared = prepared
        self._path = live / METRICS_FILE
        self._path.write_bytes(b"")
        self._line: dict[str, Any] = {}
        self._line_start = 0
        self._evaluations: list[Evaluation] = []
        self._tokens, self._seconds = 0, 0.0
        for event in history:
            self(event)

    def __call__(self, event: Event) -> None:
        match event:
            case Loaded():
                self._loaded = event
            case Step():
                self._tokens += event.tokens
                self._seconds += event.seconds
                self._line_start = self._path.stat().st_size
                self._write(asdict(event))
            case Evaluation():
                self._evaluations.append(event)
                if event.step:  # Its scores join the line of the step that it follows.
                    self._write(self._line | event.metrics())
            case Finished():
                self.finished = event

    def _write(self, line: dict[str, Any]) -> None:
        self._line = line
        with self._path.open("r+b") as file:
            file.seek(self._line_start)
            file.write(json.dumps(line).encode() + b"\n")

    def run(self, out: Path) -> Run:
        prepared = self._prepared
        assert self.finished is not None
        peaks = zip(prepared.plan.devices, self.finished.peak_bytes, strict=True)
        return Run(
            out=out,
            model=prepared.model,
            job=prepared.job,
            plan=prepared.plan,
            data=prepared.data,
            route=self._loaded,
            steps=self._line["step"],
            saved_step=self.finished.saved_step,
            loss=self._line["loss"],
            evaluations=self._evaluations,
            tokens=self._tokens,
            train_seconds=self._seconds,
            tokens_per_second=self._tokens / self._seconds,
            devices=[DeviceUse(device.name, device.index, peak) for device, peak in peaks],
        )
