"""A plan in words and figures, for the terminal and the page alike."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

from loadmaster.config.devices import MARGIN
from loadmaster.config.devices import size as size
from loadmaster.config.plan import DevicePlan, Plan

_RATES = {
    "catalogue": "Speeds rest on the catalogue's rates; `loadmaster selftest` measures a machine's own.",
    "measured": "Speeds rest on rates that `loadmaster selftest` measured here.",
}


def caveats(plan: Plan) -> list[str]:
    fits = f"All figures are estimates. Fits means that the total and {MARGIN:.0%} more is within free memory."
    return [*plan.notes, _RATES[plan.rates], fits]


def host(plan: Plan) -> str:
    pinned = plan.host_breakdown.get("pinned")
    free = "" if plan.host_free_bytes is None else f" of {size(plan.host_free_bytes)}"
    assumed = " (assumed; give --host-memory)" if plan.host_assumed else ""
    each = " a node" if len({device.node for device in plan.devices}) > 1 else ""
    return f"{size(plan.host_bytes)}{free}{each}{assumed}" + (f"; {size(pinned)} of it pinned" if pinned else "")


def disk(plan: Plan) -> str:
    free = "" if plan.disk_free_bytes is None else f" of {size(plan.disk_free_bytes)}"
    parts = ", ".join(f"{name} {size(part)}" for name, part in plan.disk_breakdown.items() if part)
    return f"{size(plan.disk_bytes)}{free} under --out: {parts}"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}{'es' if noun.endswith(('s', 'ch')) else 's'}"


def machine(plan: Plan) -> str:
    nodes = len({device.node for device in plan.devices})
    gpus = " + ".join(f"{number} × {name}" for name, number in Counter(each.name for each in plan.devices).items())
    devices = gpus if plan.devices[0].is_gpu else count(len(plan.devices), "CPU worker")
    return f"{devices} in {nodes} nodes" if nodes > 1 else devices


def job(plan: Plan) -> str:
    fields, loop = plan.job, plan.loop
    engine = f" on {loop.engine}" if len(plan.devices) > 1 or plan.parallel.sharded else ""
    return (
        f"{fields['method']}, {plan.precision}, {fields['optimizer']}, batch {fields['batch_size']:,}, "
        f"up to {fields['max_length']:,} tokens; for {f'a stock loop{engine}' if loop.stock else 'loadmaster train'}"
    )


def micro_batch(plan: Plan) -> str:
    return count(plan.micro_batch or 1, "example") if plan.loop.stock else f"{plan.micro_batch_tokens:,} tokens"


def recomputed(plan: Plan) -> str:
    return plan.recompute if isinstance(plan.recompute, str) else count(plan.recompute, "block")


def step(plan: Plan) -> str:
    return f"{count(plan.passes, 'micro-batch')} of {micro_batch(plan)}; gradient checkpointing: {recomputed(plan)}"


def speed(plan: Plan) -> str:
    return f"{plan.step_seconds:.3g} s a step, {plan.tokens_per_second:,.0f} tokens/s"


def headline(plan: Plan) -> str:
    return f"{'Fits' if plan.fits else 'Does not fit'}: {plan.name} on {machine(plan)}"


def total_time(plan: Plan) -> str:
    """Say how long the steps take. Loading, evaluation and saving are not counted."""
    if not plan.steps:
        return "give DATA or --steps for the total time"
    minutes = (seconds := plan.steps * plan.step_seconds) / 60
    hours = f"{round(minutes) // 60:,} h {round(minutes) % 60} min"
    took = f"{math.ceil(seconds)} s" if seconds < 90 else f"{minutes:.0f} min" if minutes < 90 else hours
    return f"about {took} for {count(plan.steps, 'step')}"


def verdict(plan: Plan, winner: Plan) -> str:
    if not plan.fits:
        what = "" if plan.shortage == "device memory" else f" of {plan.shortage}"
        return f"misses by {size(plan.excess_bytes)}{what}"
    relative = "" if plan is winner else f" ({plan.step_seconds / winner.step_seconds - 1:+.0%})"
    return speed(plan) + relative


def fullest(plan: Plan) -> DevicePlan:
    return min(plan.devices, key=lambda device: device.spare_bytes)


@dataclass(frozen=True)
class Row:
    """Devices with the same figures."""

    label: str
    device: DevicePlan


def rows(plan: Plan) -> list[Row]:
    alike: dict[tuple[object, ...], list[DevicePlan]] = {}
    for place, device in enumerate(plan.devices):
        own_row = place if len(plan.devices) <= 8 else None  # Up to a node's worth, each device has one.
        key = device.name, device.holds, device.peak_total_bytes, device.free_bytes >> 28, own_row
        alike.setdefault(key, []).append(device)
    return [Row(_label(group), group[0]) for group in alike.values()]


def _label(group: list[DevicePlan]) -> str:
    label = f"{'GPU' if group[0].is_gpu else 'CPU'} {_numbers(sorted({each.index for each in group}))}"
    return f"{label} (×{len(group)})" if len(group) > 1 else label


def _numbers(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
