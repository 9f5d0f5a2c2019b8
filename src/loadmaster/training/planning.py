"""The plan that a run follows, and a smaller one if memory runs out all the same."""

from collections.abc import Callable
from dataclasses import replace

from loadmaster.errors import InputError, RunError
from loadmaster.hardware.devices import Machine
from loadmaster.planning.advice import plan_with_advice
from loadmaster.planning.defaults import default_plan
from loadmaster.planning.planner import Planner, Question
from loadmaster.planning.tracer import TraceError
from loadmaster.plans import Plan

_SHRINK = 0.75  # Of what the failed plan was to hold, the room that the next one gets.


def check_runnable(machine: Machine) -> None:
    if machine.described:
        raise InputError(
            f"--devices describes a machine ({machine.devices[0].name}), but training needs devices of this one.",
            "give local GPUs as --devices 0,2 or CPU workers as --devices 2xcpu, or leave it out.",
        )


def plan_run(question: Question, tell: Callable[[str], None]) -> Plan:
    pins = question.pins
    try:
        plan = plan_with_advice(question)
    except TraceError as error:
        tell(f"{error.problem}. Its memory is not predicted, and the micro-batch is a modest default.")
        return default_plan(replace(question.job, precision=question.precision), question.machine.devices, pins)
    for note in plan.notes:
        tell(note)
    if plan.fits:
        return plan
    if pins.layout and pins.recompute is not None and (pins.micro_batch or pins.micro_batch_tokens):
        tell(f"{plan.why} Everything is pinned, so it is tried all the same.")
        return plan
    raise RunError(plan.why, f"{'; or '.join(plan.advice) or 'use devices with more free memory'}.")


def smaller_plan(question: Question, failed: Plan) -> Plan | None:
    """After `failed` ran out of memory. The precision stays, and so do the pins. None if nothing needs less."""
    pins = question.pins
    needed = max(device.peak_total_bytes / max(device.free_bytes, 1) for device in failed.devices)
    if not needed:  # It could not be traced.
        tokens = failed.micro_batch_tokens if pins.micro_batch_tokens else max(1, failed.micro_batch_tokens // 4)
        plan = replace(failed, micro_batch_tokens=tokens, recompute="all" if pins.recompute is None else pins.recompute)
        return plan if plan != failed else None
    free = {(device.node, device.index): device.free_bytes for device in failed.devices}
    devices = tuple(
        replace(each, free_bytes=int(free.get((each.node, each.index), each.free_bytes) * needed * _SHRINK))
        for each in question.machine.devices
    )
    job, machine = replace(question.job, precision=failed.precision), replace(question.machine, devices=devices)
    plan = Planner(replace(question, job=job, machine=machine)).plan()
    before, after = (max(device.peak_total_bytes for device in each.devices) for each in (failed, plan))
    return plan if after < before else None
