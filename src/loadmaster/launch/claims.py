"""Choosing free GPUs so that two launches or runs never take the same, even before either has allocated anything.

A claim is a name in Linux's abstract socket namespace. Binding one is atomic, works between users, leaves no file, and
ends with the last process that holds it. Nothing listens on it.
"""

import contextlib
import errno
import functools
import socket
import time
from collections.abc import Callable, Iterator, Sequence

from loadmaster.config.devices import Device, is_taken, size
from loadmaster.config.errors import Log, RunError

POLL_SECONDS = 2.0
_LOCK_POLL_SECONDS = 0.02


def _claim(name: str) -> socket.socket | None:
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0loadmaster/{name}")
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return holder


@contextlib.contextmanager
def machine_lock(name: str, patience_seconds: float = 10) -> Iterator[None]:
    """Let one process of this machine in at a time. One that was suspended inside holds the others only so long."""
    for _ in range(round(patience_seconds / _LOCK_POLL_SECONDS)):
        if holder := _claim(name):
            break
        time.sleep(_LOCK_POLL_SECONDS)
    with holder or contextlib.nullcontext():
        yield


@contextlib.contextmanager
def claim_gpus(
    find: Callable[[], Sequence[Device]], count: int | None, *, named: bool, wait: bool, log: Log
) -> Iterator[dict[Device, socket.socket]]:
    """Claim `count` of the GPUs that `find` gives, or all free ones. A `named` GPU may be shared with a program."""
    logged = False
    while True:
        with machine_lock("choosing"):  # Else two launches could each get half of what both need.
            gpus = find()
            claims = {gpu: _claim(str(gpu.uuid)) for gpu in gpus if (named and not wait) or not is_taken(gpu)}
            free = {gpu: holder for gpu, holder in claims.items() if holder}
            enough = len(free) >= (count or 1)
            chosen = {gpu: free[gpu] for gpu in _best(list(free), count)} if enough else {}
            for gpu in free.keys() - chosen.keys():
                free[gpu].close()
        reasons = [
            f"{gpu} is claimed by another launch"
            if gpu in claims
            else f"{gpu} has {size(gpu.free_bytes)} of {size(gpu.capacity_bytes)} free"
            for gpu in gpus
            if gpu not in free
        ]
        if enough:
            break
        problem = (
            f"{len(free)} of the {len(gpus)} GPUs are free, and the launch needs {count or 1}: {'; '.join(reasons)}."
        )
        if not wait:
            raise RunError(problem, "add --wait, or ask for fewer with --count.")
        if not logged:
            log(f"{problem} Waiting.")
            logged = True
        time.sleep(POLL_SECONDS)
    for reason in reasons if count is None else ():
        log(f"{reason}, so it is left out.")
    try:
        yield chosen
    finally:
        for holder in chosen.values():
            holder.close()


class RunClaims:
    """The claims of one run: at first on every GPU that it may plan for, and then on those that the plan uses."""

    def __init__(self, devices: Sequence[Device], *, named: bool, log: Log) -> None:
        """Claim the GPUs, and leave out those of another run unless they were `named`. CPU workers need no claim."""
        gpus, log_once = [device for device in devices if device.is_gpu], functools.cache(log)
        while True:
            with machine_lock("choosing"):
                self._held = {gpu.uuid: holder for gpu in gpus if (holder := _claim(str(gpu.uuid)))}
                # A mark says that its GPU's holder is still planning. Those of other runs' GPUs are only tried.
                self._marks = {gpu.uuid: mark for gpu in gpus if (mark := _claim(f"planning/{gpu.uuid}"))}
                settled = len(self._marks) == len(gpus)
                for uuid in self._marks.keys() - self._held.keys():
                    self._marks.pop(uuid).close()
            if self._held or named or settled:
                break
            log_once("another run is still planning, and may leave a GPU free. Waiting.")
            time.sleep(POLL_SECONDS)
        others = [gpu for gpu in gpus if gpu.uuid not in self._held]
        self.devices = tuple(device for device in devices if named or device not in others)
        if not self.devices:
            raise RunError(
                f"every usable GPU is claimed by another run or launch: {', '.join(map(str, gpus))}.",
                f"wait for it, or share a GPU with --devices {gpus[0].index}.",
            )
        for gpu in others:
            log(f"{gpu} is claimed by another run or launch, so it is {'shared' if named else 'left out'}.")

    def keep_only(self, used: Sequence[Device]) -> set[str | None]:
        """Give up the other claims, and return their GPUs' UUIDs."""
        released = self._held.keys() - {device.uuid for device in used}
        for holder in (*map(self._held.pop, released), *self._marks.values()):
            holder.close()
        return released

    def close(self) -> None:
        self.keep_only(())


def _best(free: list[Device], count: int | None) -> list[Device]:
    """Choose like GPUs on one NVLink if there are enough of them, and of those the emptiest."""
    if count is None or count == len(free):
        return free

    def merit(gpu: Device) -> tuple[object, ...]:
        alike = [other for other in free if other.name == gpu.name]
        linked = sum(gpu.nvlink_group is not None and other.nvlink_group == gpu.nvlink_group for other in alike)
        group = gpu.nvlink_group if linked >= count > 1 else None
        return len(alike) < count, group is None, group or 0, -gpu.capacity_bytes, gpu.name, -(gpu.free_bytes >> 30)

    best = sorted(free, key=merit)[:count]
    return [gpu for gpu in free if gpu in best]
