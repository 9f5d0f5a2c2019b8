"""When nothing fits: the smallest changes that would. Each is itself planned, on the rest of the machine as it is."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from loadmaster.data.store import Examples
from loadmaster.config.errors import LoadmasterError
from loadmaster.hardware.catalogue import described_card
from loadmaster.config.devices import AMPERE, GIB, Device, size
from loadmaster.hardware.overhead import MARGIN
from loadmaster.hardware.selection import usual_host_bytes
from loadmaster.models.lora import resolve_lora
from loadmaster.models.quantization import check_stored_format
from loadmaster.planner.planner import Planner, Question
from loadmaster.planner.search import CLEARLY_FASTER
from loadmaster.config.plan import Pins, Plan

_CARDS_A_NODE = 8
_MOST_CARDS = 1024
_SHORTEST = 64
_LARGEST_CARD = "B200"


def plan_with_advice(question: Question) -> Plan:
    plan = Planner(question).plan()
    # One old card would hold the others to its precision and its attention kernels.
    newer = tuple(device for device in question.machine.devices if (device.capability or 0) >= AMPERE)
    if 0 < len(newer) < len(question.machine.devices) and not question.pins.layout:
        without = Planner(replace(question, machine=replace(question.machine, devices=newer))).plan()
        if without.fits and (not plan.fits or without.step_seconds <= plan.step_seconds * CLEARLY_FASTER):
            return without
    if plan.fits:
        return plan
    return replace(plan, advice=tuple(_alone(question) or _together(question)))


class _Change(NamedTuple):
    text: str
    question: Question  # With the change made.
    plan: Plan  # For that question, and it fits.


def _alone(question: Question) -> list[str]:
    changes = [*_more_room(question), *_changes(question)]
    return [f"{change.text} fits with {change.plan.name}" for change in changes]


def _together(question: Question) -> list[str]:
    """No one change is enough, so each is tried on top of ever more others, with the RAM and disk that it needs."""
    for texts, relaxed in _relaxations(question):
        unlimited = _on(relaxed, host_bytes=None, disk_bytes=None)
        found = itertools.chain(_tried("", unlimited) if texts else (), _changes(unlimited))
        for change in found:
            machine = relaxed.machine
            host_bytes = machine.host_bytes
            if machine.host_assumed:
                host_bytes = usual_host_bytes([each for each in change.question.machine.devices if not each.node])
            limited = _on(change.question, host_bytes=host_bytes, disk_bytes=machine.disk_bytes)
            for whole in itertools.chain(_tried("", limited), _more_room(limited)):
                return [f"{' and '.join(filter(None, (*texts, change.text, whole.text)))} fits with {whole.plan.name}"]
    return []


def _relaxations(question: Question) -> Iterator[tuple[list[str], Question]]:
    texts: list[str] = []
    yield texts, question
    if question.pins != Pins():
        yield (texts := [*texts, "leaving the pins out"]), (question := replace(question, pins=Pins()))
    if question.job.method != "qlora":
        with contextlib.suppress(LoadmasterError):  # The model may take no adapter.
            Planner(adapted := _with_job(question, method="qlora"))
            yield [*texts, "--method qlora"], adapted
    largest = _described(question, described_card(_LARGEST_CARD), _CARDS_A_NODE)
    yield [*texts, f"nodes of {_CARDS_A_NODE} × {_LARGEST_CARD}"], largest


def _changes(question: Question) -> Iterator[_Change]:
    if question.pins != Pins():
        yield from _tried("leaving the pins out", replace(question, pins=Pins()))
    yield from _methods(question)
    yield from _shorter(question)
    yield from _more_cards(question) if question.machine.devices[0].kind == "cuda" else _larger_workers(question)


def _tried(text: str, question: Question) -> Iterator[_Change]:
    """Plan it as the command would. A quick estimate comes first, since most that are tried do not fit."""
    with contextlib.suppress(LoadmasterError):
        if (planner := Planner(question)).estimates()[0].fits and (plan := planner.plan()).fits:
            yield _Change(text, question, plan)


def _on(question: Question, **changes: Any) -> Question:
    return replace(question, machine=replace(question.machine, **changes))


def _with_job(question: Question, **changes: Any) -> Question:
    check_stored_format(question.source, job := replace(question.job, **changes))
    return replace(question, job=resolve_lora(job, question.source))


def _more_room(question: Question) -> Iterator[_Change]:
    """The least host RAM and disk, in whole GiB, with which the devices are enough."""
    machine = question.machine
    for roomy in _tried("", _on(question, host_bytes=None, disk_bytes=None)):
        plans = [each for each in (roomy.plan, *roomy.plan.alternatives) if each.fits]
        for plan in sorted(plans, key=lambda each: each.host_bytes):
            needed, texts = {}, []
            host_gib, disk_gib = math.ceil(plan.host_bytes * (1 + MARGIN) / GIB), math.ceil(plan.disk_bytes / GIB)
            if machine.host_bytes is not None and plan.host_bytes * (1 + MARGIN) > machine.host_bytes:
                needed["host_bytes"] = host_gib * GIB
                texts.append(f"{host_gib} GiB of free host RAM, in place of {size(machine.host_bytes)},")
            if machine.disk_bytes is not None and plan.disk_bytes > machine.disk_bytes:
                needed["disk_bytes"] = disk_gib * GIB
                texts.append(f"an --out with {disk_gib} GiB free, in place of {size(machine.disk_bytes)},")
            for change in _tried(" and ".join(texts), _on(question, **needed)) if needed else ():
                yield change
                return


def _methods(question: Question) -> Iterator[_Change]:
    changes = {
        "full": [("optimizer", "adamw-8bit"), ("method", "lora"), ("method", "qlora")],
        "lora": [("method", "qlora")],
    }
    for name, value in changes.get(question.job.method, []):
        with contextlib.suppress(LoadmasterError):
            for change in _tried(f"--{name} {value}", _with_job(question, **{name: value})):
                yield change
                if name == "method":
                    return


def _shorter(question: Question) -> Iterator[_Change]:
    """Judged as if every example were of that length."""

    def at(length: int) -> Iterator[_Change]:
        shorter = replace(question, job=replace(question.job, max_length=length), data=None)
        for change in _tried(f"--max-length {length}", shorter):
            yield change._replace(text=change.text + _cost_of_cutting(question, length))

    powers = [1 << power for power in range(((question.job.max_length or 1) - 1).bit_length())]
    lengths = [length for length in powers if length >= _SHORTEST]
    # Below some length, an image leaves no room for text. So the shortest may fail where a longer one fits.
    if any(any(at(length)) for length in lengths[:1] + lengths[5:6]):
        yield from itertools.islice(itertools.chain.from_iterable(map(at, reversed(lengths))), 1)


def _cost_of_cutting(question: Question, length: int) -> str:
    if question.data is None:
        return ""
    share = Examples(question.data.train).lost_share(length, windows_too=question.job.truncate)
    lost = "none" if not share else f"{share:.1%}" if share >= 0.001 else "under 0.1%"
    return f", which loses {lost} of the labelled tokens,"


def _more_cards(question: Question) -> Iterator[_Change]:
    """On a machine with the same RAM, unless that was only assumed."""
    devices = question.machine.devices
    card = max(devices, key=lambda device: device.capacity_bytes)
    emptied = tuple(replace(each, free_bytes=each.capacity_bytes) for each in devices)
    if emptied != devices:
        for change in _tried("freeing the memory that is taken or reserved", _on(question, devices=emptied)):
            yield change
            return
    count, planner = len(devices), Planner(_described(question, card, len(devices)))
    while (count := count + 1 if count < _CARDS_A_NODE else 2 * count // _CARDS_A_NODE * _CARDS_A_NODE) <= _MOST_CARDS:
        larger = _described(question, card, count)
        nodes = f", in {count // _CARDS_A_NODE} nodes," if count > _CARDS_A_NODE else ""
        with contextlib.suppress(LoadmasterError):  # A pin may not divide so many.
            if planner.estimates(larger.machine)[0].fits:
                for change in _tried(f"a machine of {count} × {card.name}{nodes}", larger):
                    yield change
                    return


def _larger_workers(question: Question) -> Iterator[_Change]:
    """The least power of two that is enough for each CPU worker, within the machine's RAM."""
    machine, planner = question.machine, Planner(question)
    most_bytes = (machine.host_bytes or 0) // len(machine.devices)
    for power in range(machine.devices[0].capacity_bytes.bit_length(), most_bytes.bit_length()):
        workers = tuple(replace(each, capacity_bytes=1 << power, free_bytes=1 << power) for each in machine.devices)
        if planner.estimates(replace(machine, devices=workers))[0].fits:
            for change in _tried(f"{size(1 << power)} for each CPU worker", _on(question, devices=workers)):
                yield change
                return


def _described(question: Question, card: Device, count: int) -> Question:
    cards = tuple(
        replace(card, node=place // _CARDS_A_NODE, index=place % _CARDS_A_NODE, free_bytes=card.capacity_bytes)
        for place in range(count)
    )
    machine = question.machine
    assumed = machine.host_assumed and machine.host_bytes is not None
    return _on(
        question, devices=cards, host_bytes=usual_host_bytes(cards[:_CARDS_A_NODE]) if assumed else machine.host_bytes
    )
