"""What the driver and its workers send each other: a config in one file, and events as lines of JSON."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from loadmaster.config.errors import Log
from loadmaster.config.job import Job
from loadmaster.config.plan import Plan
from loadmaster.data.store import StoredSplit
from loadmaster.data.summary import DataSummary

WORKER_CONFIG = "worker.json"
_EVENTS_FILE = "events.jsonl"


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    model: str  # A folder, or a hub id whose commit is the job's `revision`.
    job: Job  # With every default filled in.
    plan: Plan
    steps: int
    train: StoredSplit
    held_out: StoredSplit | None
    pad_id: int
    summary: DataSummary  # Of the split to train on.
    tokenizer: str  # A folder whose files go into every saved model.
    snapshots: str | None  # None once one has failed.
    result: str  # Where the finished model goes, for the parent to publish.
    checkpoints: str
    resume: str | None = None  # The checkpoint to go on from.
    stop_after: int | None = None  # The step after which to stop, as on a signal.
    store: str = ""  # The ranks' rendezvous: a file, or with several nodes HOST:PORT/PREFIX.


@dataclass(frozen=True)
class Notice:
    message: str


@dataclass(frozen=True)
class Activity:
    """What the run is doing between steps."""

    name: str
    on_disk: bool = False


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """A run that has passed every check, and whose workers are about to start."""

    model: str
    job: Job
    plan: Plan
    data: list[DataSummary]
    examples: int
    held_out_examples: int
    steps: int
    folder: Path  # `--out`.


@dataclass(frozen=True)
class Replanned:
    """A change to another plan, which gets round a failure."""

    problem: str
    change: str
    plan: Plan


@dataclass(frozen=True, kw_only=True)
class Loaded:
    trainable_parameters: int
    packed: bool
    chunked: bool


@dataclass(frozen=True, kw_only=True)
class Step:
    step: int
    epoch: float
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    step: int  # 0 is the model before training.
    loss: float
    bleu: float | None = None
    chrf: float | None = None
    wer: float | None = None  # In percent, for speech.
    other: dict[str, float] = field(default_factory=dict)  # The task's own.

    @classmethod
    def of(cls, step: int, scores: dict[str, Any]) -> Self:
        usual = {name: scores[name] for name in ("loss", "bleu", "chrf", "wer") if name in scores}
        return cls(step=step, other={name: each for name, each in scores.items() if name not in usual}, **usual)

    def metrics(self) -> dict[str, float]:
        scores = {"loss": self.loss, "bleu": self.bleu, "chrf": self.chrf, "wer": self.wer} | self.other
        return {f"eval_{name}": score for name, score in scores.items() if score is not None}


@dataclass(frozen=True, kw_only=True)
class Finished:
    saved_step: int
    peak_bytes: list[int]  # By rank.


WorkerEvent = Notice | Activity | Loaded | Step | Evaluation | Finished
Event = Prepared | Replanned | WorkerEvent
Listener = Callable[[Event], None]

_KINDS = {kind.__name__: kind for kind in WorkerEvent.__args__}


def encode(event: WorkerEvent) -> list[Any]:
    return [type(event).__name__, asdict(event)]


def decode(kind: str, fields: dict[str, Any]) -> WorkerEvent:
    return _KINDS[kind](**fields)


def send(folder: Path, event: WorkerEvent) -> None:
    with (folder / _EVENTS_FILE).open("a") as file:
        file.write(json.dumps(encode(event)) + "\n")


class EventReader:
    def __init__(self, folder: Path) -> None:
        self._path = folder / _EVENTS_FILE
        self._path.write_bytes(b"")
        self._read_bytes = 0

    def read_new(self) -> list[WorkerEvent]:
        """Read the events whose lines have become whole since the last call."""
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        return [decode(*json.loads(line)) for line in lines]


def as_notices(listen: Listener) -> Log:
    """Give a function that passes each message to `listen` as a `Notice`."""
    return lambda message: listen(Notice(message))
