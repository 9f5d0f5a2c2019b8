"""What a stopped run leaves to go on from, and whether it is of the job at hand."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from loadmaster.data.preparation import PreparedData
from loadmaster.data.store import Examples
from loadmaster.errors import InputError, excerpt, first_line
from loadmaster.job import Job
from loadmaster.models.adapters import ADAPTER_WEIGHTS
from loadmaster.models.files import fetch, fetch_first
from loadmaster.options import flag
from loadmaster.training.events import Evaluation, Step, decode, encode

VERSION = 1
CHECKPOINTS = "checkpoints"
IDENTITY_FILE = "job.json"
STEP_PREFIX = "at-step-"
_PROGRESS_FILE = "progress.json"
# These change no weight, or show in a digest.
_INCIDENTAL = {
    "overwrite",
    "report_to",
    "save_every",
    "trust_remote_code",
    "eval_data",
    "adapter",
    "delimiter",
    "encoding",
}
_SAMPLES, _SAMPLE_BYTES = 64, 4096

Identity = dict[str, Any]


def identify(job: Job, model: str, weights: list[Path], data: PreparedData) -> Identity:
    """By content, so that files may move, and a run may go on on another machine."""
    adapter = job.adapter and fetch_first(job.adapter, ADAPTER_WEIGHTS)
    identity = {flag(name): value for name, value in asdict(job).items() if name not in _INCIDENTAL} | {
        "the model": _sampled([*filter(None, [fetch(model, "config.json")]), *weights]),
        "the adapter": _sampled([adapter]) if adapter else None,
        "the training data": [data.train.examples, Examples(data.train).digest],
        "the held-out data": data.held_out and [data.held_out.examples, Examples(data.held_out).digest],
    }
    return json.loads(json.dumps(identity))


def _sampled(paths: list[Path]) -> str:
    """Reading all of a large model would take minutes."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
        digest.update(str(size).encode())
    return digest.hexdigest()


def differences(saved: Identity, given: Identity) -> list[str]:
    """A flag that the saved run did not know yet is no difference."""

    def told(name: str) -> str:
        was, now = saved[name], given[name]
        if name.startswith("--"):
            return f"{name} was {excerpt(was)} and is now {excerpt(now)}"
        if name.endswith("data"):
            counts = [each[0] if each else 0 for each in (was, now)]
            change = "had {:,} examples and now has {:,}".format(*counts)
            return f"{name} {change if counts[0] != counts[1] else 'has other contents, or is tokenized otherwise'}"
        return f"{name} is another one"

    return [told(name) for name in given if name in saved and saved[name] != given[name]]


def write_identity(live: Path, identity: Identity) -> None:
    (folder := live / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
    (partial := folder / f".{IDENTITY_FILE}.partial").write_text(
        json.dumps({"version": VERSION, "job": identity}, indent=1)
    )
    partial.replace(folder / IDENTITY_FILE)


def read_identity(live: Path) -> Identity | None:
    path = live / CHECKPOINTS / IDENTITY_FILE
    return _read(path, "job")["job"] if path.exists() else None


@dataclass
class Progress:
    """With the weights and the optimizer, all that a run is. Data order, schedule and masks follow from `step`."""

    step: int = 0
    best_loss: float | None = None
    saved_step: int = 0
    loss_scale: dict[str, Any] = field(default_factory=dict)
    history: list[Step | Evaluation] = field(default_factory=list)

    def write(self, checkpoint: Path) -> None:
        fields = {"version": VERSION, **vars(self), "history": list(map(encode, self.history))}
        (checkpoint / _PROGRESS_FILE).write_text(json.dumps(fields))

    @classmethod
    def read(cls, checkpoint: Path) -> "Progress":
        fields = _read(checkpoint / _PROGRESS_FILE, "history")
        del fields["version"]
        fields["history"] = [decode(*each) for each in fields["history"]]
        return cls(**fields)


def checkpoints_in(folder: Path) -> list[Path]:
    """The oldest first. A checkpoint gets its name only when it is whole."""
    numbered = {path.name.removeprefix(STEP_PREFIX): path for path in folder.glob(f"{STEP_PREFIX}*")}
    return [numbered[step] for step in sorted(filter(str.isdecimal, numbered), key=int)]


def checkpoint_bytes(*lives: Path) -> int:
    """Measure the checkpoints that a resumed run's own would replace."""
    found = (checkpoint for live in lives for checkpoint in checkpoints_in(live / CHECKPOINTS))
    return sum(path.stat().st_size for checkpoint in found for path in checkpoint.iterdir())


def damaged(path: Path, error: BaseException) -> InputError:
    return InputError(
        f"{path} is damaged, so the run cannot go on from it: {first_line(error)}",
        "copy it again; or delete that checkpoint, to go on from an earlier one or from the start.",
    )


def _read(path: Path, needed: str) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] > VERSION:
            raise InputError(
                f"{path} is of checkpoint format {fields['version']}, not {VERSION}.", "upgrade loadmaster."
            )
        fields[needed]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise damaged(path, error) from None
    return fields
