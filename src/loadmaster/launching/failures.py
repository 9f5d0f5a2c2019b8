"""A worker's failure: written by the worker, and told once by its parent, as its cause."""

import json
import re
import signal
import time
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from loadmaster.errors import InputError, LoadmasterError, RunError
from loadmaster.hardware.devices import Device

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|MemoryError|ALLOC_FAILED", re.IGNORECASE)
_LOST_PEER = re.compile(r"(closed|reset) by peer|remote process exited|Broken pipe", re.IGNORECASE)
_LESS_MEMORY = "use less memory with --recompute all, --micro-batch 1, a lower --max-length or --method qlora."


@dataclass(frozen=True)
class _Report:
    time: float
    problem: str
    fix: str | None = None  # None for an error that is not one of ours.
    bad_input: bool = False


def write_report(folder: Path, rank: int, error: BaseException) -> None:
    if isinstance(error, LoadmasterError):
        report = _Report(time.time(), error.problem, error.fix, isinstance(error, InputError))
    else:
        report = _Report(time.time(), "".join(traceback.format_exception_only(error)).strip())
    partial = folder / f"failure-{rank}.partial"
    partial.write_text(json.dumps(asdict(report)))
    partial.replace(partial.with_suffix(".json"))


def first_cause(folder: Path, statuses: Mapping[int, int], devices: Sequence[Device], logs: Path) -> LoadmasterError:
    """When one worker fails, the others lose their peer or are stopped. Neither is the cause."""
    paths = {rank: folder / f"failure-{rank}.json" for rank in range(len(devices))}
    reports = {rank: _Report(**json.loads(path.read_text())) for rank, path in paths.items() if path.exists()}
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
            f"use fewer workers, or {_LESS_MEMORY}",
        )
    if statuses[rank] < 0:
        return RunError(f"{devices[rank]} was ended by a signal: {signal.strsignal(-statuses[rank])}.", see_log)
    return RunError(f"{devices[rank]} exited with status {statuses[rank]}.", see_log)


def _reported(report: _Report, device: Device, see_log: str) -> LoadmasterError:
    if report.fix is not None:
        return (InputError if report.bad_input else RunError)(report.problem, report.fix)
    if _OUT_OF_MEMORY.search(report.problem):
        return RunError(f"{device} ran out of memory: {report.problem}", _LESS_MEMORY)
    if "No space left on device" in report.problem:
        return RunError(f"the disk is full: {report.problem}", "free some space, or give another --out.")
    return RunError(f"{device} failed: {report.problem}", see_log)
