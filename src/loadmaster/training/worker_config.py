"""What the parent hands to its workers: plain data in one file."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from loadmaster.config.job import Job
from loadmaster.config.plan import Plan
from loadmaster.data.store import StoredSplit

_FILE = "assignment.json"


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    model: str  # A folder, or a hub id whose commit is the job's `revision`.
    job: Job  # With every default filled in.
    plan: Plan
    steps: int
    train: StoredSplit
    held_out: StoredSplit | None
    pad_id: int
    languages: Sequence[str] | None  # The source's and target's codes, if the tokenizer uses codes.
    target_lang: str | None  # As far as it is known, for BLEU's tokenizer.
    tokenizer: str  # A folder whose files go into every saved model.
    snapshots: str | None  # None once one has failed.
    result: str  # Where the finished model goes, for the parent to publish.
    checkpoints: str
    resume: str | None = None  # The checkpoint to go on from.
    stop_after: int | None = None  # The step after which to stop, as on a signal.
    store: str = ""  # Where the ranks meet: a file, or with several nodes HOST:PORT/PREFIX.

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "WorkerConfig":
        fields = json.loads((folder / _FILE).read_text())
        fields["job"] = Job(**fields["job"])
        fields["plan"] = Plan.from_dict(fields["plan"])
        for split in ("train", "held_out"):
            fields[split] = fields[split] and StoredSplit(**fields[split])
        return cls(**fields)
