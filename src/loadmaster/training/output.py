"""The `--out` folder: claimed before a run, and given its result only once that is whole."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from loadmaster.config.errors import InputError, listing
from loadmaster.config.job import Job
from loadmaster.config.ownership import (
    RECORD,
    are_alike,
    by_name,
    files_in,
    refuse_to_replace,
    unchanged_files,
    write_record,
)
from loadmaster.training.publishing import FinishedRun
from loadmaster.training.results import (
    BEST,
    LOGS,
    SNAPSHOTS,
    model_files,
    saved_files,
    snapshots_in,
    tidy_snapshots,
    unrecorded_models,
)
from loadmaster.training.resumption import (
    CHECKPOINTS,
    ORIGIN_FILE,
    Origin,
    checkpoints_in,
    forget_resumption,
    read_origin,
    require_origin,
    tidy_checkpoints,
)
from loadmaster.training.run import METRICS_FILE, RUN_FILE, Run, holds_our_metrics

_RANK_LOGS = "rank-*.log"
_INCOMING = "incoming"
_SCRATCH = ".loadmaster"
_SCRATCH_MARKS = ("loadmaster-scratch", "train.tokens")  # The first format left no mark, but began with the second.


@dataclass(frozen=True)
class Output:
    folder: Path
    live: Path  # For metrics and snapshots: the folder itself, unless an earlier run is still in it.
    scratch: Path  # Gone when the run ends.
    published: Origin | None = None  # Of a run that was stopped while it published, which the claim has finished.

    def unfinished(self, overwrite: bool) -> list[tuple[Path, Origin]]:
        """List the runs that a job may go on from, each with its live folder."""
        lives = [self.folder, *sorted(self.folder.glob(f"{_INCOMING}-*"))] if overwrite else [self.folder]
        origins = ((live, read_origin(live)) for live in lives if _holds_work(live) and not (live / RUN_FILE).exists())
        return [(live, origin) for live, origin in origins if origin]

    def refuse_collisions(self, tokenizer: Path) -> None:
        """Raise if a file of the saved `tokenizer`, whose names were not known before, would replace the user's."""
        own = saved_files(self.folder)
        there = {self.folder / name: path for name, path in files_in(tokenizer).items()}
        taken = (path for path in there if os.path.lexists(path) and path not in own)
        refuse_to_replace("--out", self.folder, (path for path in taken if not are_alike(there[path], path)))

    @contextlib.contextmanager
    def resumable(self, origin: Origin) -> Iterator[None]:
        """Mark the live folder as this job's, for as long as it has anything to resume from."""
        tidy_snapshots(self.live)
        tidy_checkpoints(self.live)
        for model, paths in unrecorded_models(self.live).items():
            write_record(model / RECORD, by_name(model, paths))
        origin.write(self.live)
        try:
            yield
        finally:
            if not _holds_work(self.live):
                forget_resumption(self.live)

    @contextlib.contextmanager
    def logging(self) -> Iterator[Path]:
        """Give a folder for the logs of workers that fail, in which they replace none of the user's."""
        names = itertools.chain([LOGS], (f"{LOGS}-{number}" for number in itertools.count(2)))
        logs = next(filter(_is_free_for_logs, (self.live / name for name in names)))
        try:
            yield logs
        except BaseException:
            if written := by_name(logs, logs.glob(_RANK_LOGS)):
                with contextlib.suppress(OSError):  # A full disk must not hide the cause.
                    write_record(logs / RECORD, written)
            raise

    def publish(self, model: Path, run: Run, origin: Origin) -> None:
        """Move a saved model in, and the earlier run's files out."""
        result, live = (str(path.relative_to(self.folder)) for path in (model, self.live))
        finished = FinishedRun(result, live, run.to_json(), origin)
        finished.write(self.scratch)
        finished.publish(self.folder, self.scratch)


@contextlib.contextmanager
def claim_output(out: str | os.PathLike[str], job: Job, model: str) -> Iterator[Output]:
    """Lock the folder, and refuse it if the job would replace anything that it may not."""
    folder, base = Path(out).expanduser().absolute(), Path(model).expanduser().resolve()
    # An adapter opens only while its base lasts.
    if base == folder.resolve() or (job.method != "full" and base.parent == folder.resolve() / SNAPSHOTS):
        raise InputError(f"--out {out} holds the model itself, which the result would destroy.", "give another --out.")
    with _locked(folder, out), _scratch_in(folder) as (scratch, published):
        _refuse_collisions(folder, job)
        taken = _holds_work(folder)
        finished = (folder / RUN_FILE).exists()
        if taken and not (job.overwrite or published) and (finished or read_origin(folder) is None):
            raise already_holds(folder)
        yield Output(folder, _free_incoming(folder) if taken else folder, scratch, published)


def already_holds(folder: Path) -> InputError:
    what = "a finished run" if (folder / RUN_FILE).exists() else "a saved model"
    return InputError(
        f"{folder} already holds {what}: {listing(by_name(folder, saved_files(folder)), 3)}.",
        "give another --out, or add --overwrite to replace it.",
    )


@contextlib.contextmanager
def _locked(folder: Path, out: str | os.PathLike[str]) -> Iterator[None]:
    created = not folder.exists()
    lock = filelock.FileLock(folder / f"{_SCRATCH}.lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another run is writing to {out}.", "wait for it, or give another --out.") from None
    except OSError as error:
        raise InputError(
            f"--out {out} cannot be written as a folder: {error.strerror}.", "give another --out."
        ) from None
    try:
        yield
    finally:
        try:
            Path(lock.lock_file).unlink(missing_ok=True)
        finally:
            lock.release()
        if created:
            with contextlib.suppress(OSError):  # It is not empty.
                folder.rmdir()


@contextlib.contextmanager
def _scratch_in(folder: Path) -> Iterator[tuple[Path, Origin | None]]:
    """Give an empty scratch folder, once a result that waits in it has been published."""
    scratch = folder / _SCRATCH
    if os.path.lexists(scratch):
        ours = scratch.is_dir() and (not any(scratch.iterdir()) or any((scratch / n).exists() for n in _SCRATCH_MARKS))
        refuse_to_replace("--out", folder, [] if ours else [scratch])
    if finished := FinishedRun.read(scratch):
        finished.publish(folder, scratch)
    scratch.mkdir(exist_ok=True)
    mark = scratch / _SCRATCH_MARKS[0]
    mark.touch()
    _empty_but_for(mark)
    try:
        yield scratch, finished.origin if finished else None
    finally:
        if FinishedRun.read(scratch) is None:
            _empty_but_for(mark)
            if list(scratch.iterdir()) == [mark]:  # NFS keeps a file for as long as it is mapped.
                mark.unlink()
                scratch.rmdir()


def _empty_but_for(mark: Path) -> None:
    for path in set(mark.parent.iterdir()) - {mark}:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with contextlib.suppress(OSError):
                path.unlink()


def _refuse_collisions(folder: Path, job: Job) -> None:
    require_origin(folder)
    own, origin = set(saved_files(folder)), read_origin(folder)
    foreign = [path for path in model_files(folder) if path not in own]
    if os.path.lexists(metrics := folder / METRICS_FILE) and not holds_our_metrics(metrics):
        foreign.append(metrics)
    if origin is None:
        foreign += [*folder.glob(f"{CHECKPOINTS}/{ORIGIN_FILE}"), *checkpoints_in(folder / CHECKPOINTS)]
    written = [CHECKPOINTS, SNAPSHOTS] if job.save_every or job.keep_best else [CHECKPOINTS]
    foreign += [folder / name for name in written if os.path.lexists(folder / name) and not (folder / name).is_dir()]
    for snapshot in snapshots_in(folder):
        step = re.sub(r"\D", "", snapshot.name)
        if job.keep_best if snapshot.name == BEST else job.save_every and int(step) % job.save_every == 0:
            if not any(path.parent == snapshot for path in own):
                foreign.append(snapshot)
            elif job.overwrite or snapshot.name == BEST:  # A resumed run leaves its earlier snapshots alone.
                foreign += [path for path in model_files(snapshot) if path not in own]
    refuse_to_replace("--out", folder, foreign)


def _holds_work(folder: Path) -> bool:
    return bool(saved_files(folder) or checkpoints_in(folder / CHECKPOINTS))


def _free_incoming(folder: Path) -> Path:
    """Find a name that no work has taken, since a failed run's snapshots may be what this one continues from."""
    names = (folder / f"{_INCOMING}-{number}" for number in itertools.count(1))
    return next(path for path in names if not os.path.lexists(path) or (read_origin(path) and not _holds_work(path)))


def _is_free_for_logs(logs: Path) -> bool:
    if not logs.is_dir():
        return not os.path.lexists(logs)
    return set(logs.glob(_RANK_LOGS)) <= set(unchanged_files(logs / RECORD))
