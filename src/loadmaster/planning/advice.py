"""When nothing fits: the smallest changes that would, each tried by itself."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from loadmaster.errors import LoadmasterError
from loadmaster.hardware.devices import Machine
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
    while (length := max(_SHORTEST, 1 << (length - 1).bit_length() - 1)) and not (best := at(length)):
        pass
    assert best is not None
    yield f"--max-length {length} {_with(best)}"


def _more_cards(planner: Planner) -> Iterator[str]:
    card = max(planner.question.machine.devices, key=lambda device: device.capacity_bytes)
    if card.kind != "cuda":
        return
    count = len(planner.question.machine.devices)
    while (count := count + 1 if count < _CARDS_A_NODE else 2 * count // _CARDS_A_NODE * _CARDS_A_NODE) <= _MOST_CARDS:
        cards = (
            replace(card, node=place // _CARDS_A_NODE, index=place % _CARDS_A_NODE, free_bytes=card.capacity_bytes)
            for place in range(count)
        )
        if (best := planner.estimates(Machine(devices=tuple(cards), described=True))[0]).fits:
            nodes = f", in {count // _CARDS_A_NODE} nodes," if count > _CARDS_A_NODE else ""
            yield f"a machine of {count} × {card.name}{nodes} {_with(best)}"
            return
