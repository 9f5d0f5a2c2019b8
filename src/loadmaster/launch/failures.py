"""A worker's failure: written by the worker, and reported once by its parent, as its cause."""

import re
import shutil
import signal
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from loadmaster.config.devices import Device
from loadmaster.config.errors import InputError, LoadmasterError, RunError, is_full_disk
from loadmaster.config.files import read_dataclass, write_dataclass

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|MemoryError|ALLOC_FAILED", re.IGNORECASE)
_LOST_PEER = re.compile(r"(closed|reset) by peer|remote process exited|Broken pipe", re.IGNORECASE)
_ROOM_FOR_A_REPORT = 2**16
_QUOTED_LINES = 30
_LESS_MEMORY = "use --recompute all (gradient checkpointing), --micro-batch 1, a lower --max-length or --method qlora."


class OutOfMemoryError(RunError):
    pass


class BrokenLinkError(RunError):
    """Values sent between devices that came late, or came wrong."""


class AllocatorError(RunError):
    """A CUDA driver's refusal of expandable segments, as on a vGPU."""


class Fp16OverflowError(RunError):
    """A step that no loss scale makes finite."""


class PlanMismatchError(RunError):
    """A worker's request for a plan without some `optimizations`, which are not exact on it."""

    def __init__(self, problem: str, fix: str, *optimizations: str) -> None:
        super().__init__(problem, fix)
        self.args, self.optimizations = (problem, fix, *optimizations), optimizations


class SnapshotError(RunError):
    """A rank's failure to write its part of a snapshot, in the middle of which the others cannot be told."""


class LostPeerError(RunError):
    """What follows from a failure on another node."""


class StoppedError(RunError):
    """A stop by a signal."""


KINDS: dict[str, type[LoadmasterError]] = {"InputError": InputError, "RunError": RunError}
KINDS |= {kind.__name__: kind for kind in RunError.__subclasses__() if kind.__module__ == __name__}


def as_plain(error: LoadmasterError) -> list[str]:
    return [next((kind.__name__ for kind in type(error).__mro__ if kind in KINDS.values()), "RunError"), *error.args]


def from_plain(kind: str, *arguments: str) -> LoadmasterError:
    return KINDS[kind](*arguments)


@dataclass(frozen=True)
class _Report:
    time: float
    problem: str
    error: list[str] | None  # As `as_plain` gives it, if it is one of ours.


def write_report(folder: Path, rank: int, error: BaseException) -> None:
    if isinstance(error, LoadmasterError):
        report = _Report(time.time(), error.problem, as_plain(error))
    else:
        report = _Report(time.time(), "".join(traceback.format_exception_only(error)).strip(), None)
    write_dataclass(folder / f"failure-{rank}.json", report)


def first_cause(folder: Path, statuses: Mapping[int, int], devices: Sequence[Device], logs: Path) -> LoadmasterError:
    """Find the failure that came first. The other workers lose their peer or are stopped, and neither is the cause."""
    paths = {rank: folder / f"failure-{rank}.json" for rank in range(len(devices))}
    reports = {rank: read_dataclass(_Report, path) for rank, path in paths.items() if path.exists()}
    by_time = sorted(reports, key=lambda rank: reports[rank].time)
    own = [rank for rank in by_time if not _LOST_PEER.search(reports[rank].problem)]
    silent = sorted(set(statuses) - set(reports), key=lambda rank: statuses[rank] == -signal.SIGTERM)
    rank = [*own, *silent, *by_time][0]
    see_log = f"see {logs / f'rank-{rank}.log'} for what the worker printed."
    if rank in reports:
        return _reported(reports[rank], devices[rank], see_log)
    if statuses[rank] == -signal.SIGKILL:
        return RunError(
            f"{devices[rank]} was killed (SIGKILL), which usually means that the machine ran out of RAM.",
            f"start fewer workers, or {_LESS_MEMORY}",
        )
    if statuses[rank] < 0:
        return RunError(f"{devices[rank]} was ended by a signal: {signal.strsignal(-statuses[rank])}.", see_log)
    if shutil.disk_usage(folder).free < _ROOM_FOR_A_REPORT:
        return full_disk(f"{devices[rank]} could not even write why it failed.")
    return RunError(f"{devices[rank]} exited with status {statuses[rank]}.", see_log)


def _reported(report: _Report, device: Device, see_log: str) -> LoadmasterError:
    if report.error:
        return from_plain(*report.error)
    if _OUT_OF_MEMORY.search(report.problem):
        return OutOfMemoryError(f"{device} ran out of memory: {report.problem}", _LESS_MEMORY)
    if is_full_disk(report.problem):
        return full_disk(report.problem)
    kind = LostPeerError if _LOST_PEER.search(report.problem) else RunError
    return kind(f"{device} failed: {report.problem}", see_log)


def full_disk(detail: str) -> RunError:
    return RunError(f"the disk is full: {detail}", "free some space and run the same command, or give another --out.")


def quoting_log(error: LoadmasterError, logs: Path) -> LoadmasterError:
    """Put the end of a worker's log in place of its path, for logs that are about to be deleted."""
    for log in logs.glob("rank-*.log"):
        if str(log) in error.fix:
            ending = "\n".join(log.read_text(errors="replace").splitlines()[-_QUOTED_LINES:])
            return type(error)(error.problem, f"see the end of what the worker printed:\n{ending}")
    return error
