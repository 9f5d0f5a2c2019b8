"""The plan that a run follows: the best of the layouts that it can run."""

from collections.abc import Callable
from dataclasses import replace

from loadmaster.errors import InputError, RunError
from loadmaster.hardware.devices import Machine
from loadmaster.layouts import RUNNABLE
from loadmaster.planning.advice import plan_with_advice
from loadmaster.planning.defaults import default_plan
from loadmaster.planning.planner import Question
from loadmaster.planning.tracer import TraceError
from loadmaster.plans import Pins, Plan


def check_runnable(machine: Machine, pins: Pins) -> None:
    if machine.described:
        raise InputError(
            f"--devices describes a machine ({machine.devices[0].name}), but training needs devices of this one.",
            "give local GPUs as --devices 0,2 or CPU workers as --devices 2xcpu, or leave it out.",
        )
    if machine.devices[-1].node:
        raise InputError("--nodes is for planning: train runs on one machine.", "leave --nodes out.")
    if pins.offload or pins.layout not in {None, *RUNNABLE}:
        raise InputError(
            f"train runs {' and '.join(RUNNABLE)}, not {'--offload' if pins.offload else pins.layout}.",
            "pin one of those, or use `loadmaster plan --emit DIR` with your own script.",
        )


def plan_run(question: Question, tell: Callable[[str], None]) -> Plan:
    pins = question.pins
    try:
        plan = plan_with_advice(replace(question, layouts=tuple(RUNNABLE)))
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
    raise RunError(
        f"{plan.why} (train runs {' and '.join(RUNNABLE)}; `loadmaster plan` shows the other layouts.)",
        f"{'; or '.join(plan.advice) or 'use devices with more free memory'}.",
    )
