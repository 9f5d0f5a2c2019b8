"""The `--out` folder: claimed before a run, and given its result only once that is whole."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import filelock

from loadmaster.errors import InputError, listing
from loadmaster.training.resumption import (
    CHECKPOINTS,
    IDENTITY_FILE,
    STEP_PREFIX,
    Identity,
    differences,
    read_identity,
    write_identity,
)
from loadmaster.training.run import METRICS_FILE, RUN_FILE, Run

SNAPSHOTS = "snapshots"
LOGS = "logs"
_INCOMING = "incoming"
_SCRATCH = ".loadmaster"
# A folder opens as a model only when it has its config, and counts as finished only when it has its record.
_SEALS = ("config.json", "adapter_config.json", RUN_FILE)
# What a saved model consists of. Only these are ever replaced; a user's other files stay.
_MODEL_FILES = (
    *_SEALS,
    "model.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "pytorch_model*.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    f"{SNAPSHOTS}/step-[0-9]*",
    f"{SNAPSHOTS}/best",
    f"{CHECKPOINTS}/{STEP_PREFIX}[0-9]*",
)


@dataclass(frozen=True)
class Output:
    folder: Path
    live: Path  # For metrics and snapshots: the folder itself, unless an earlier run is still in it.
    scratch: Path  # Gone when the run ends.

    def continuing(self, identity: Identity, overwrite: bool) -> "Output":
        """Where an unfinished run of this very job lies, if there is one; else where a new one starts."""
        own, *incoming = self.lives()
        for live in [own] * _is_unfinished(own) + incoming * overwrite:
            if (saved := read_identity(live)) and not differences(saved, identity):
                return replace(self, live=live)
        if self.live != self.folder and not overwrite:
            raise InputError(
                f"{self.folder} holds an unfinished run of another job: "
                f"{'; '.join(differences(read_identity(self.folder) or {}, identity))}.",
                "change that back to resume it, give another --out, or add --overwrite to start again.",
            )
        return self

    def lives(self) -> list[Path]:
        """List the folders that may hold an unfinished run."""
        return [self.folder, *sorted(self.folder.glob(f"{_INCOMING}-*"))]

    @contextlib.contextmanager
    def resumable(self, identity: Identity) -> Iterator[None]:
        """Mark the live folder as this job's, for as long as it has anything to resume from."""
        best = self.live / SNAPSHOTS / "best"
        if not best.exists() and (replaced := best.with_name(".best.old")).exists():
            replaced.replace(best)  # Killed between two renames.
        for pattern in (f"{SNAPSHOTS}/.*.partial", f"{SNAPSHOTS}/.*.old", f"{CHECKPOINTS}/.*.partial"):
            for path in self.live.glob(pattern):
                _remove(path)
        write_identity(self.live, identity)
        try:
            yield
        finally:
            if not _saved_files(self.live):
                _forget_resumption(self.live)

    def publish(self, model: Path, run: Run) -> None:
        """Move a saved model in. At no moment does the folder open as half of one, or a mix of two."""
        (model / RUN_FILE).write_text(run.to_json(), encoding="utf-8")
        if model.parent.name == SNAPSHOTS:  # The best so far, which a checkpoint would expect to find there.
            _forget_resumption(self.live)
        # Out of the scratch folder first, so that an interruption from here on deletes none of it.
        waiting = model.replace(_fresh_incoming(self.folder))
        if self.live != self.folder:
            for path in _saved_files(self.folder):
                _remove(path)
            for path in sorted(self.live.glob("*/*")):  # Snapshots, and trackers' files.
                (self.folder / path.parent.name).mkdir(exist_ok=True)
                _move(path, self.folder / path.parent.name)
            _move(self.live / METRICS_FILE, self.folder)
            shutil.rmtree(self.live)
        for path in sorted(waiting.iterdir(), key=lambda path: _SEALS.index(path.name) if path.name in _SEALS else -1):
            _move(path, self.folder)
        waiting.rmdir()
        _forget_resumption(self.folder)
        for path in self.folder.glob(f"{LOGS}/rank-[0-9]*.log"):  # Of a failure that the run has got over.
            path.unlink()
        for name in (SNAPSHOTS, LOGS):
            _remove_if_empty(self.folder / name)


@contextlib.contextmanager
def claim_output(
    out: str | os.PathLike[str], overwrite: bool, model: str, keeps_base: bool = False
) -> Iterator[Output]:
    """`keeps_base` says that the result is an adapter, which opens only while `model` lasts."""
    folder, base = Path(out).expanduser().absolute(), Path(model).expanduser().resolve()
    if base == folder.resolve() or (keeps_base and base.parent == folder.resolve() / SNAPSHOTS):
        raise InputError(f"--out {out} holds the model itself, which the result would destroy.", "give another --out.")
    created = not folder.exists()
    scratch = folder / _SCRATCH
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
        earlier = _saved_files(folder)
        if earlier and not overwrite and not _is_unfinished(folder):
            what = "a finished run" if (folder / RUN_FILE).exists() else "a saved model"
            raise InputError(
                f"{out} already holds {what}: {listing((str(path.relative_to(folder)) for path in earlier), 3)}.",
                "give another --out, or add --overwrite to replace it.",
            )
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(exist_ok=True)
        yield Output(folder, _fresh_incoming(folder) if earlier else folder, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # NFS keeps a file for as long as it is mapped.
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
        if created:
            _remove_if_empty(folder)


def _is_unfinished(folder: Path) -> bool:
    return (folder / CHECKPOINTS / IDENTITY_FILE).exists() and not (folder / RUN_FILE).exists()


def _forget_resumption(folder: Path) -> None:
    for path in (*folder.glob(f"{CHECKPOINTS}/{STEP_PREFIX}[0-9]*"), folder / CHECKPOINTS / IDENTITY_FILE):
        _remove(path)
    _remove_if_empty(folder / CHECKPOINTS)


def _fresh_incoming(folder: Path) -> Path:
    """A name not yet taken, since a failed run's snapshots may be what this one continues from."""
    names = (folder / f"{_INCOMING}-{number}" for number in itertools.count(1))
    return next(path for path in names if not path.exists())


def _saved_files(folder: Path) -> list[Path]:
    """Seals first, so that removing them in order starts by making the folder unopenable."""
    return [path for pattern in _MODEL_FILES for path in sorted(folder.glob(pattern))]


def _move(path: Path, folder: Path) -> None:
    if path.is_dir():
        _remove(folder / path.name)
    path.replace(folder / path.name)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
