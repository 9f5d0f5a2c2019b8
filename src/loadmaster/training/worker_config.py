"""What the parent hands to its workers: plain data in one file."""

from dataclasses import dataclass

from loadmaster.config.job import Job
from loadmaster.config.plan import Plan
from loadmaster.data.store import StoredSplit
from loadmaster.data.summary import DataSummary

WORKER_CONFIG = "worker.json"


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
    store: str = ""  # Where the ranks meet: a file, or with several nodes HOST:PORT/PREFIX.
