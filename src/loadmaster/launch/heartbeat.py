"""Noticing a hang, and naming the rank that the others wait for.

A thread of each worker writes where it is, and whether anything has moved. The parent reads that. No
collective is involved, so it works when NCCL does not.
"""

import contextlib
import itertools
import json
import linecache
import os
import resource
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from loadmaster.config.devices import Device
from loadmaster.config.errors import InputError, Log, RunError, excerpt
from loadmaster.config.options import POSITIVE

PATIENCE = "LOADMASTER_HANG_SECONDS"
_USUAL_PATIENCE_SECONDS = 300
_PATIENCE_STEPS = 10
_DISK_PATIENCE = 6  # Times as long while loading and saving, where one call can wait minutes for a file system.
_WARNING_SHARE = 0.4
_BEAT_SECONDS = 5
_RECORD_BYTES = 1024  # Written over in place, so that a full disk does not silence a worker.
_MAX_POLL_SECONDS = 1  # A longer gap means that the whole job was suspended.
# A rank that stands in one of these is in a collective, or waits for its GPU, which is in one.
_WAITING_PATHS = ("/torch/distributed/", "/torch/autograd/", "/torch/nn/parallel/", "/parallel/collectives.py")
_WAITING_CALLS = (".item()", ".isfinite()", ".wait()", ".cpu()", ".to(", ".tolist()")

Stack = list[tuple[str, int, str]]  # Each frame's file, line and function, from the innermost.

_ticks = 0


@dataclass(frozen=True)
class _Beat:
    number: int
    moves: int  # How often it was seen to have got on.
    place: str
    waits: bool


def tick() -> None:
    """Mark progress. A worker that is seen on the same line each time may be in a later micro-batch."""
    global _ticks
    _ticks += 1


def start_beating(folder: Path, rank: int) -> None:
    threading.Thread(target=_beat, args=(_file(folder, rank), threading.get_ident()), daemon=True).start()


def _beat(path: Path, thread: int) -> None:
    interval, moves, before = _beat_seconds(), 0, None
    for number in itertools.count():
        stack = _stack(thread)
        usage = resource.getrusage(resource.RUSAGE_SELF)  # Blocks are of 512 bytes, and these beats write some too.
        now = _ticks, stack, usage.ru_majflt, usage.ru_inblock >> 11, usage.ru_oublock >> 16
        moves, before = moves + (now != before), now
        with contextlib.suppress(OSError), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w") as file:
            file.write(json.dumps(asdict(_Beat(number, moves, _place(stack), _waits(stack)))).ljust(_RECORD_BYTES))
        time.sleep(interval)


def _stack(main: int) -> Stack:
    """Read the stack of a thread that Python did not start, as a GPU's backward pass runs on, or else of `main`.

    A frame holds its tensors, so none is kept for longer than it takes to read.
    """
    started = {each.ident for each in threading.enumerate() if not each.name.startswith("Dummy")}
    frames = sys._current_frames()
    del frames[threading.get_ident()]  # This very frame: the cycle would keep all the others until a collection.
    innermost = frames[min(frames.keys() - started, default=main)]
    return [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_stack(innermost)]


def _place(stack: Stack) -> str:
    file, line, function = stack[0]
    return f"{function} ({'/'.join(Path(file).parts[-2:])}:{line})"[-200:]


def _waits(stack: Stack) -> bool:
    file, line, _ = stack[0]
    source = linecache.getline(file, line or 0)
    return any(each in file for each in _WAITING_PATHS) or any(each in source for each in _WAITING_CALLS)


def _file(folder: Path, rank: int) -> Path:
    return folder / f"heartbeat-{rank}.json"


def _patience_seconds() -> float:
    text = os.environ.get(PATIENCE) or _USUAL_PATIENCE_SECONDS
    try:
        return POSITIVE.convert(text)
    except ValueError:
        raise InputError(f"{PATIENCE} cannot be {excerpt(text)}.", "give a number of seconds, or unset it.") from None


def _beat_seconds() -> float:
    return min(_BEAT_SECONDS, _patience_seconds() / 20)


class Watchdog:
    """The parent's reader of the heartbeats. `devices` has one for each rank, on any node."""

    def __init__(self, folder: Path, devices: Sequence[Device], log: Log) -> None:
        self._folder, self._devices, self._log = folder, devices, log
        self._patience_seconds, self._read_seconds = _patience_seconds(), _beat_seconds()
        self._beats: dict[int, _Beat] = {}
        self._heard_at = dict.fromkeys(range(len(devices)), 0.0)
        self._clock = self._read_at = self._moved_at = 0.0  # Seconds for which this process has been polling.
        self._polled_at, self._warned = time.monotonic(), False
        for rank in self._heard_at:
            _file(folder, rank).unlink(missing_ok=True)

    def poll(self, step_seconds: float, on_disk: bool) -> None:
        """Warn once no rank has moved for a while, and later raise. `step_seconds` is the slowest of late."""
        now = time.monotonic()
        self._clock, self._polled_at = self._clock + min(now - self._polled_at, _MAX_POLL_SECONDS), now
        if self._clock - self._read_at < self._read_seconds:
            return
        self._read()
        stalled, patience = self._clock - self._moved_at, max(self._patience_seconds, _PATIENCE_STEPS * step_seconds)
        if stalled > patience * (_DISK_PATIENCE if on_disk else 1):
            raise RunError(
                f"training hangs: {self._finding(stalled)}",
                "run the same command again, to go on from the latest checkpoint. If the same GPU hangs again, look "
                f"for Xid lines in dmesg and run `loadmaster selftest`. If it is only slow, raise {PATIENCE}.",
            )
        if stalled > patience * _WARNING_SHARE and not self._warned:
            self._warned = True
            self._log(f"{self._finding(stalled)} Still waiting.")

    def _read(self) -> None:
        self._read_at = self._clock
        for rank in self._heard_at:
            try:
                beat = _Beat(**json.loads(_file(self._folder, rank).read_bytes()))
            except (OSError, ValueError):  # It has not started, or is being written.
                continue
            before, self._beats[rank] = self._beats.get(rank), beat
            if beat != before:
                self._heard_at[rank] = self._clock
            if before is None or beat.moves != before.moves:
                self._moved_at, self._warned = self._clock, False

    def _finding(self, stalled: float) -> str:
        def named(rank: int) -> str:
            return f"rank {rank}, on {self._devices[rank]},"

        silent = [rank for rank, at in self._heard_at.items() if self._clock - at > stalled / 2]
        stuck = [rank for rank, beat in sorted(self._beats.items()) if not beat.waits or len(self._devices) == 1]
        if silent:
            cause = f"{named(silent[0])} does not answer: it is suspended, or stuck in native code"
        elif stuck and (len(stuck) < len(self._devices) or len(stuck) == 1):
            cause = f"{named(stuck[0])} is stuck in {self._beats[stuck[0]].place}"
        else:
            places: dict[str, list[str]] = {}
            for rank, beat in sorted(self._beats.items()):
                places.setdefault(beat.place, []).append(str(rank))
            # The odd one out comes first.
            groups = sorted(places.items(), key=lambda each: len(each[1]))
            cause = "; ".join(f"{place} holds rank {', '.join(ranks[:8])}" for place, ranks in groups[:4])
        return f"no rank has moved for {stalled:.0f} s, and {cause}."
