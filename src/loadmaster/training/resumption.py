"""What a stopped run leaves to go on from, and whether it is of the job at hand."""

import contextlib
import json
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from loadmaster.config.errors import InputError, Log, excerpt, first_line
from loadmaster.config.files import Checksum, checksum_of, load_json
from loadmaster.config.job import Job
from loadmaster.config.options import flag
from loadmaster.config.ownership import files_in, move, sampled_digest, write_whole
from loadmaster.config.pretrained.hub import Pinned, fetch_first, fetch_weights
from loadmaster.data.preparation import PreparedData
from loadmaster.data.store import Examples
from loadmaster.models.adapters import ADAPTER_WEIGHTS
from loadmaster.training.events import Evaluation, Step, decode, encode

VERSION = 2
CHECKPOINTS = "checkpoints"
ORIGIN_FILE = "job.json"
STEP_PREFIX = "at-step-"
_CHECKSUMS_FILE = "checksums.json"
_PROGRESS_FILE = "progress.json"
_CHECKPOINT_FILE = re.compile(rf"\.metadata|__\d+_\d+\.distcp|{_CHECKSUMS_FILE}|{_PROGRESS_FILE}")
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
    "media_folder",
    "chat_template",
    "revision",
}
_TRAINING_DATA, _HELD_OUT_DATA = "the training data", "the held-out data"
_READING_THREADS = 8

Identity = dict[str, Any]


def identify(job: Job, data: PreparedData | None = None) -> Identity:
    """Describe a job's flags and data. Files count by content, so they may move, and a run may change machines."""
    identity = {flag(name): value for name, value in asdict(job).items() if name not in _INCIDENTAL}
    identity["the chat template"] = job.chat_template is not None  # Which one, the data shows.
    if job.max_length is None:  # The data will decide it.
        del identity["--max-length"]
    if data:
        identity[_TRAINING_DATA] = [data.train.examples, Examples(data.train).digest]
        identity[_HELD_OUT_DATA] = data.held_out and [data.held_out.examples, Examples(data.held_out).digest]
    return json.loads(json.dumps(identity))


def identify_weights(job: Job, model: Pinned) -> Identity:
    """Describe the model and the adapter that a job starts from. It downloads their weights."""
    weights = fetch_weights(model.name, model.commit)
    adapter = job.adapter and fetch_first(job.adapter, ADAPTER_WEIGHTS)
    return {
        "the model": sampled_digest(Path(model.folder, "config.json"), *weights),
        "the adapter": sampled_digest(adapter) if adapter else None,
    }


def differences(saved: Identity, given: Identity) -> list[str]:
    """Describe how `given` differs from `saved`. A flag that the saved run did not know yet is no difference."""

    def describe(name: str) -> str:
        was, now = saved[name], given[name]
        if name.startswith("--"):
            return f"{name} was {excerpt(was)} and is now {excerpt(now)}"
        if name.endswith("data"):
            counts = [each[0] if each else 0 for each in (was, now)]
            change = "had {:,} examples and now has {:,}".format(*counts)
            return f"{name} {change if counts[0] != counts[1] else 'has other contents, or is tokenized otherwise'}"
        return f"{name} is another one"

    return [describe(name) for name in given if name in saved and saved[name] != given[name]]


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What was fixed when a run began, so that it is the same run on any later day."""

    identity: Identity = field(default_factory=dict)
    date: str  # That the chat template sees.
    model: str | None = None
    revision: str | None = None  # As the user gave it.
    commit: str | None = None  # That it stood for.
    max_length: int | None = None  # None if the data decided it, which it then does again.
    implied: dict[str, Any] = field(default_factory=dict)  # The defaults of the first format, if it began in that.
    version: int = VERSION

    def resuming(self, job: Job, model: str) -> Job:
        """Fill in what the command leaves open as this run had it."""
        kept = dict(self.implied)
        if job.max_length is not None:
            kept.pop("max_length", None)
        elif self.max_length and not job.overwrite:  # With it, leaving the flag out asks for another job.
            kept["max_length"] = self.max_length
        if self.commit and (self.model, self.revision) == (model, job.revision):
            kept["revision"] = self.commit
        return replace(job, **kept)

    def differences(self, given: Identity) -> list[str]:
        """Say how a job differs from this run's. The first format labelled otherwise, so its data is only counted."""
        saved = {"--task": "sft"} | self.identity
        if self.version == 1:
            saved = {"--add-tokens": None, "the chat template": False} | saved
            was, now = saved.get(_TRAINING_DATA), given.get(_TRAINING_DATA)
            if was and now and was[0] == now[0]:
                del saved[_TRAINING_DATA]
            saved.pop(_HELD_OUT_DATA, None)  # Repeats of the training data are now left out of it.
        return differences(saved, given)

    def write(self, live: Path) -> None:
        (folder := live / CHECKPOINTS).mkdir(parents=True, exist_ok=True)
        fields = asdict(self)
        write_whole(folder / ORIGIN_FILE, json.dumps({"job": fields.pop("identity"), **fields}, indent=1))


def read_origin(live: Path) -> Origin | None:
    """Read the job.json of the run in `live`. None if there is none, or if the file is no such thing."""
    path = live / CHECKPOINTS / ORIGIN_FILE
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        fields = load_json(path)
        identity = fields.pop("job")
        if identity.keys() >= {"--method", "--max-length", _TRAINING_DATA}:
            _check_version(path, fields["version"])
            if fields["version"] > 1:
                return Origin(identity=identity, **fields)
            implied = {"max_length": identity["--max-length"], "line_by_line": True, "truncate": True}
            date = datetime.fromtimestamp(path.stat().st_mtime).isoformat()
            return Origin(identity=identity, date=date, implied=implied, version=1)
    return None


def require_origin(live: Path) -> None:
    """Refuse checkpoints of ours whose job.json is lost, since nothing then says which job they are of."""
    folder = live / CHECKPOINTS
    if read_origin(live) is None and any((each / _PROGRESS_FILE).exists() for each in checkpoints_in(folder)):
        raise InputError(
            f"{folder / ORIGIN_FILE} is damaged or missing, so the checkpoints beside it cannot be matched to a job.",
            f"copy that file again. To start from the first step, give another --out or move {folder} away.",
        )


def forget_resumption(live: Path) -> None:
    """Delete the checkpoints of the run in `live`, and last the file that shows them to be ours."""
    folder = live / CHECKPOINTS
    if read_origin(live):
        for checkpoint in checkpoints_in(folder):
            discard(checkpoint)
        tidy_checkpoints(live)
        (folder / ORIGIN_FILE).unlink()
    with contextlib.suppress(OSError):  # It holds something else.
        folder.rmdir()


def tidy_checkpoints(live: Path) -> None:
    """Clear away what a kill left of a checkpoint."""
    for path in live.glob(f"{CHECKPOINTS}/.*"):
        if re.fullmatch(rf"\.{STEP_PREFIX}\d+\.partial", path.name):
            shutil.rmtree(path)


def discard(checkpoint: Path) -> None:
    """Delete a checkpoint. It is renamed first, so that half of one is never taken for a whole one.

    What the user has put into it moves to a folder beside it.
    """
    for name, path in files_in(checkpoint).items():
        if not _CHECKPOINT_FILE.fullmatch(name):
            move(path, Path(tempfile.mkdtemp(prefix=f"kept-from-{checkpoint.name}-", dir=checkpoint.parent), name))
    shutil.rmtree(checkpoint.replace(checkpoint.with_name(f".{checkpoint.name}.partial")))


@dataclass
class Progress:
    """A run's state besides weights and optimizer. Data order, schedule and masks follow from `step`."""

    step: int = 0
    best_loss: float | None = None
    saved_step: int = 0
    loss_scale: dict[str, Any] = field(default_factory=dict)
    history: list[Step | Evaluation] = field(default_factory=list)

    def write(self, checkpoint: Path) -> None:
        fields = {"version": VERSION, **vars(self), "history": list(map(encode, self.history))}
        (checkpoint / _PROGRESS_FILE).write_text(json.dumps(fields))

    @classmethod
    def read(cls, checkpoint: Path, verify: bool = False) -> "Progress":
        """Read a checkpoint's progress, and with `verify` check all its files. Raises `DamagedError`."""
        try:
            fields = json.loads((checkpoint / _PROGRESS_FILE).read_bytes())
            _check_version(checkpoint, version := fields.pop("version"))
            if verify and version > 1:  # The first format has no checksums.
                verify_checksums(checkpoint)
            return cls(**fields | {"history": [decode(*each) for each in fields["history"]]})
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged(checkpoint, error) from None


def write_checksums(checkpoint: Path, known: dict[str, Checksum]) -> None:
    """List each file's checksum. Those that are `known` from when they were written are not read again."""
    checksums = {path.name: known.get(path.name) or checksum_of(path) for path in sorted(checkpoint.iterdir())}
    (checkpoint / _CHECKSUMS_FILE).write_text(json.dumps(checksums))


def verify_checksums(checkpoint: Path) -> None:
    listed = json.loads((checkpoint / _CHECKSUMS_FILE).read_bytes())
    with ThreadPoolExecutor(_READING_THREADS) as threads:
        for name, found in zip(listed, threads.map(checksum_of, (checkpoint / name for name in listed)), strict=True):
            if list(found) != listed[name]:
                raise ValueError(f"{name} does not match its checksum")


def latest_checkpoint(folder: Path, overwrite: bool, log: Log) -> tuple[Path | None, Progress]:
    """Find the latest checkpoint that is whole, and delete the damaged ones after it.

    If all are damaged they stay and the run is refused, unless `overwrite` lets it start again.
    """
    failures: dict[Path, DamagedError] = {}
    latest, progress = None, Progress()
    for checkpoint in reversed(checkpoints_in(folder)):
        try:
            latest, progress = checkpoint, Progress.read(checkpoint, verify=True)
            break
        except DamagedError as error:
            failures[checkpoint] = error
    if failures and not (latest or overwrite):
        problems = " ".join(failure.problem for failure in failures.values())
        raise DamagedError(problems, "copy a checkpoint again, or add --overwrite to start from the first step.")
    for checkpoint, failure in failures.items():
        log(f"{failure.problem} Going back to {f'step {progress.step}' if latest else 'the start'}.")
        discard(checkpoint)
    return latest, progress


def checkpoints_in(folder: Path) -> list[Path]:
    """List the checkpoints, the oldest first. A checkpoint gets its name only when it is whole."""
    numbered = {path.name.removeprefix(STEP_PREFIX): path for path in folder.glob(f"{STEP_PREFIX}*")}
    return [numbered[step] for step in sorted(filter(str.isdecimal, numbered), key=int)]


def checkpoint_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for checkpoint in checkpoints_in(folder) for path in checkpoint.iterdir())


class DamagedError(InputError):
    pass


def damaged(path: Path, error: BaseException) -> DamagedError:
    return DamagedError(
        f"{path} is damaged, so the run cannot go on from it: {first_line(error).rstrip('.')}.",
        "copy it again; or delete that checkpoint, to go on from an earlier one or from the start.",
    )


def _check_version(path: Path, version: int) -> None:
    if version > VERSION:
        raise InputError(f"{path} is of checkpoint format {version}, not {VERSION}.", "upgrade loadmaster.")
