"""Choosing free GPUs so that two launches or runs never take the same, even before either has allocated anything.

A claim is a name in Linux's abstract socket namespace. Binding one is atomic, works between users, leaves no file, and
ends with the last process that holds it. Nothing listens on it.
"""

import contextlib
import errno
import socket
import time
from collections.abc import Callable, Iterator, Sequence

from loadmaster.config.devices import Device, is_taken, size
from loadmaster.config.errors import Log, RunError

POLL_SECONDS = 2.0
_TURN_SECONDS = 0.02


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
def turn(name: str, patience_seconds: float = 10) -> Iterator[None]:
    """Let one process of this machine in at a time. One that was suspended inside holds the others only so long."""
    for _ in range(round(patience_seconds / _TURN_SECONDS)):
        if holder := _claim(name):
            break
        time.sleep(_TURN_SECONDS)
    with holder or contextlib.nullcontext():
        yield


@contextlib.contextmanager
def claim_gpus(
    find: Callable[[], Sequence[Device]], count: int | None, *, named: bool, wait: bool, log: Log
) -> Iterator[dict[Device, socket.socket]]:
    """`count` of the GPUs that `find` gives, or all free ones. A `named` GPU may be shared with other programs."""
    told = False
    while True:
        with turn("choosing"):  # Else two launches could each get half of what both need.
            cards = find()
            claims = {card: _claim(str(card.uuid)) for card in cards if (named and not wait) or not is_taken(card)}
            free = {card: holder for card, holder in claims.items() if holder}
            enough = len(free) >= (count or 1)
            chosen = {card: free[card] for card in _best(list(free), count)} if enough else {}
            for card in free.keys() - chosen.keys():
                free[card].close()
        reasons = [
            f"{card} is claimed by another launch"
            if card in claims
            else f"{card} has {size(card.free_bytes)} of {size(card.capacity_bytes)} free"
            for card in cards
            if card not in free
        ]
        if enough:
            break
        problem = (
            f"{len(free)} of the {len(cards)} GPUs are free, and the launch needs {count or 1}: {'; '.join(reasons)}."
        )
        if not wait:
            raise RunError(problem, "add --wait, or ask for fewer with --count.")
        if not told:
            log(f"{problem} Waiting.")
            told = True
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
        """It leaves out the GPUs of another run, unless they were `named`. CPU workers need no claim."""
        cards, told = [device for device in devices if device.is_gpu], False
        while True:
            with turn("choosing"):
                self._held = {card.uuid: holder for card in cards if (holder := _claim(str(card.uuid)))}
                marks = [_claim(f"planning/{card.uuid}") for card in cards]
                self._marks = [
                    mark for card, mark in zip(cards, marks, strict=True) if mark and card.uuid in self._held
                ]
                for mark in set(filter(None, marks)) - set(self._marks):
                    mark.close()
            if self._held or named or all(marks):
                break
            if not told:
                log("another run is still planning, and may leave a GPU free. Waiting.")
                told = True
            time.sleep(POLL_SECONDS)
        others = [card for card in cards if card.uuid not in self._held]
        self.devices = tuple(device for device in devices if named or device not in others)
        if not self.devices:
            raise RunError(
                f"every usable GPU is claimed by another run or launch: {', '.join(map(str, cards))}.",
                f"wait for it, or share a GPU with --devices {cards[0].index}.",
            )
        for card in others:
            log(f"{card} is claimed by another run or launch, so it is {'shared' if named else 'left out'}.")

    def keep_only(self, used: Sequence[Device]) -> set[str | None]:
        """Give up the other claims, and return their GPUs' UUIDs."""
        released = self._held.keys() - {device.uuid for device in used}
        for holder in (*map(self._held.pop, released), *self._marks):
            holder.close()
        return released

    def close(self) -> None:
        self.keep_only(())


def _best(free: list[Device], count: int | None) -> list[Device]:
    """Like GPUs on one NVLink if there are enough of them, and of those the emptiest."""
    if count is None or count == len(free):
        return free

    def merit(card: Device) -> tuple[object, ...]:
        alike = [other for other in free if other.name == card.name]
        linked = sum(card.nvlink_group is not None and other.nvlink_group == card.nvlink_group for other in alike)
        group = card.nvlink_group if linked >= count > 1 else None
        return len(alike) < count, group is None, group or 0, -card.capacity_bytes, card.name, -(card.free_bytes >> 30)

    best = sorted(free, key=merit)[:count]
    return [card for card in free if card in best]
