"""When nothing fits: the smallest changes that would, each tried by itself."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from loadmaster.errors import LoadmasterError
from loadmaster.hardware.devices import AMPERE, Device, Machine
from loadmaster.hardware.selection import usual_host_bytes
from loadmaster.layouts.setting import Estimate
from loadmaster.models.lora import resolve_lora
from loadmaster.planning.planner import Planner, Question
from loadmaster.plans import Pins, Plan

_CARDS_A_NODE = 8
_MOST_CARDS = 1024
_SHORTEST = 64


def plan_with_advice(question: Question) -> Plan:
    planner = Planner(question)
    plan = planner.plan()
    # One old card would hold the others to its precision and its attention kernels.
    newer = tuple(device for device in question.machine.devices if (device.capability or 0) >= AMPERE)
    if 0 < len(newer) < len(question.machine.devices) and not question.pins.layout:
        without = Planner(replace(question, machine=replace(question.machine, devices=newer))).plan()
        if without.fits and (not plan.fits or without.step_seconds < plan.step_seconds):
            return without
    if plan.fits:
        return plan
    advice = [*_unpinned(question), *_methods(question), *_shorter(question), *_more_cards(planner)]
    if not advice and question.job.method != "qlora":
        job = resolve_lora(replace(question.job, method="qlora"), question.source)
        advice = [f"--method qlora {change}" for change in _shorter(replace(question, job=job))]
    return replace(plan, advice=tuple(advice))


def _winner(question: Question) -> Estimate | None:
    with contextlib.suppress(LoadmasterError):
        if (best := Planner(question).estimates()[0]).fits:
            return best
    return None


def _with(estimate: Estimate) -> str:
    return f"fits with {estimate.choice.layout}{' + offload' * estimate.choice.offload}"


def _unpinned(question: Question) -> Iterator[str]:
    if question.pins != Pins() and (best := _winner(replace(question, pins=Pins()))):
        yield f"leaving the pins out {_with(best)}"


def _methods(question: Question) -> Iterator[str]:
    job = question.job
    changes = {
        "full": [{"optimizer": "adamw-8bit"}, {"method": "lora"}, {"method": "qlora"}],
        "lora": [{"method": "qlora"}],
    }
    for change in changes.get(job.method, []):
        if best := _winner(replace(question, job=resolve_lora(replace(job, **change), question.source))):  # type: ignore[arg-type]
            ((name, value),) = change.items()
            yield f"--{name} {value} {_with(best)}"
            if name == "method":
                return


def _shorter(question: Question) -> Iterator[str]:
    """Judged as if every example were of that length."""

    def at(length: int) -> Estimate | None:
        return _winner(replace(question, job=replace(question.job, max_length=length), data=None))

    length = question.job.max_length or 0
    if length <= _SHORTEST or not at(_SHORTEST):
        return
    for power in range((length - 1).bit_length() - 1, 0, -1):
        if best := at(1 << power):
            yield f"--max-length {1 << power} {_with(best)}"
            return


def _more_cards(planner: Planner) -> Iterator[str]:
    card = max(planner.question.machine.devices, key=lambda device: device.capacity_bytes)
    if card.kind != "cuda":
        return
    machine = planner.question.machine
    emptied = replace(machine, devices=tuple(replace(each, free_bytes=each.capacity_bytes) for each in machine.devices))
    if emptied != machine and (best := planner.estimates(emptied)[0]).fits:
        yield f"freeing the memory that is taken or reserved {_with(best)}"
        return

    def larger(cards: tuple[Device, ...]) -> Machine:
        return Machine(devices=cards, described=True, host_bytes=usual_host_bytes(cards[:_CARDS_A_NODE]))

    count = len(machine.devices)
    while (count := count + 1 if count < _CARDS_A_NODE else 2 * count // _CARDS_A_NODE * _CARDS_A_NODE) <= _MOST_CARDS:
        cards = (
            replace(card, node=place // _CARDS_A_NODE, index=place % _CARDS_A_NODE, free_bytes=card.capacity_bytes)
            for place in range(count)
        )
        if (best := planner.estimates(larger(tuple(cards)))[0]).fits:
            nodes = f", in {count // _CARDS_A_NODE} nodes," if count > _CARDS_A_NODE else ""
            yield f"a machine of {count} × {card.name}{nodes} {_with(best)}"
            return
