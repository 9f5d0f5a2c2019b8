"""Moving a finished run's result into `--out`, so that a kill at any point loses nothing.

The run first notes that it has finished, and then lists every move. The next run that claims the folder goes on from
there. The old files move aside before the new ones move in, so one of the two models is always whole, and the folder
never opens as a mix.
"""

import contextlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from loadmaster.config.files import from_json, load_json
from loadmaster.config.ownership import (
    RECORD,
    are_alike,
    by_name,
    files_in,
    has_digest,
    move,
    read_record,
    refuse_to_replace,
    sampled_digest,
    unchanged_files,
    write_record,
    write_through,
    write_whole,
)
from loadmaster.training.results import LOGS, saved_files, snapshots_in
from loadmaster.training.resumption import Origin, forget_resumption
from loadmaster.training.run import METRICS_FILE, RUN_FILE, holds_our_metrics

_FINISHED, _MOVES = "finished.json", "moves.json"
# A folder opens as a model only when it has its config, and counts as finished only when it has its run.json.
_SEALS = ("config.json", "adapter_config.json", RUN_FILE)


@dataclass(frozen=True)
class FinishedRun:
    """A run whose result is saved and not yet published. Its paths are from `--out`, which may move."""

    result: str
    live: str
    run_json: str
    origin: Origin

    def write(self, scratch: Path) -> None:
        write_through(scratch / _FINISHED, json.dumps(asdict(self)))

    @classmethod
    def read(cls, scratch: Path) -> "FinishedRun | None":
        try:
            fields = json.loads((scratch / _FINISHED).read_bytes())
        except (FileNotFoundError, ValueError):  # Nothing has moved before the file is whole.
            return None
        return from_json(cls, fields)

    def publish(self, folder: Path, scratch: Path) -> None:
        """Make the moves that are not yet made."""
        if not (scratch / _MOVES).exists():
            write_whole(scratch / _MOVES, json.dumps(self._list_moves(folder, scratch)))
        old, new = load_json(scratch / _MOVES)
        waiting = {name: folder / source for name, source in new.items() if (folder / source).exists()}
        arrived = new.keys() - waiting.keys()
        leaving = [name for name, digest in old.items() if name not in arrived and has_digest(folder / name, digest)]
        refuse_to_replace(
            "--out",
            folder,
            (folder / name for name in waiting if name not in leaving and os.path.lexists(folder / name)),
            "move what is named out of the way, and run the same command. The result is kept until then.",
        )
        for name in sorted(leaving, key=_seals_last, reverse=True):
            set_aside(folder / name, scratch / "replaced" / name)
        for name in sorted(waiting, key=_seals_last):
            move(waiting[name], folder / name)
        (folder / self.result / RECORD).unlink(missing_ok=True)
        forget_resumption(folder / self.live)
        forget_resumption(folder)
        emptied = {parent for name in (*old, *new.values()) for parent in Path(name).parents[:-1]}
        for each in sorted(emptied, reverse=True):
            with contextlib.suppress(OSError):  # It holds something else.
                (folder / each).rmdir()
        (scratch / _FINISHED).unlink()

    def _list_moves(self, folder: Path, scratch: Path) -> tuple[dict[str, str], dict[str, str]]:
        """Return the digest of each file that leaves, and the present place of each that comes."""
        result, live = folder / self.result, folder / self.live
        old = [folder / RECORD]
        for record in {*folder.glob(f"{LOGS}*/{RECORD}"), *live.glob(f"{LOGS}*/{RECORD}")}:
            old += [record, *unchanged_files(record)]  # Of a failure that the run has got over.
        if live != folder:
            old += saved_files(folder) + [snapshot / RECORD for snapshot in snapshots_in(folder)]
            old += [folder / METRICS_FILE] if holds_our_metrics(folder / METRICS_FILE) else []
        write_through(scratch / RUN_FILE, self.run_json)
        new = by_name(result, filter(Path.exists, read_record(result / RECORD))) | {RUN_FILE: scratch / RUN_FILE}
        # A file of the user's that is the same as ours stays theirs.
        new = {name: path for name, path in new.items() if folder / name in old or not are_alike(path, folder / name)}
        write_record(scratch / RECORD, new)
        new[RECORD] = scratch / RECORD
        if live != folder:
            new[METRICS_FILE] = live / METRICS_FILE
            for snapshot in set(snapshots_in(live)) - {result}:
                new |= by_name(live, files_in(snapshot).values())
        return (
            {name: sampled_digest(path) for name, path in by_name(folder, filter(Path.exists, old)).items()},
            {name: str(path.relative_to(folder)) for name, path in new.items()},
        )


def set_aside(path: Path, destination: Path) -> None:
    """Move an old file to where it waits to be deleted. A rehearsal deletes it at once."""
    move(path, destination)


def _seals_last(name: str) -> tuple[bool, int]:
    """Order the snapshots' files before the result's, and among each the seals after the rest."""
    path = Path(name)
    return len(path.parts) == 1, _SEALS.index(path.name) if path.name in _SEALS else -1
