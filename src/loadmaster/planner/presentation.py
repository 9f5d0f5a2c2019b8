"""From estimates to a plan that a person can read."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from loadmaster.config.devices import size
from loadmaster.config.parallelism import LAYOUTS
from loadmaster.config.plan import DevicePlan, Overrides, Plan
from loadmaster.planner.cost.context import CostContext, Estimate, Holding
from loadmaster.planner.cost.host import disk_use
from loadmaster.planner.cost.memory import PARTS
from loadmaster.planner.cost.profile import Structure
from loadmaster.planner.profile.workload import Workload
from loadmaster.planner.search import CLEARLY_FASTER


def as_plan(estimate: Estimate, context: CostContext, workload: Workload, precision: str, overrides: Overrides) -> Plan:
    choice, structure = estimate.choice, context.structure
    places = {(device.node, device.index): place for place, device in enumerate(choice.devices)}
    each_share = len(choice.devices) // len(estimate.shares)
    devices: dict[int, DevicePlan] = {}
    device_map: dict[str, int] = {}
    stages: dict[str, int] = {}
    for number, holding in enumerate(estimate.holdings):
        if choice.parallel.staged:
            stages |= {structure.names[unit]: number for unit in holding.units or () if structure.is_block[unit]}
        figures = _figures(estimate, holding, structure)
        for device in holding.devices:
            place = places[device.node, device.index]
            devices[place] = DevicePlan(**vars(device), share=estimate.shares[place // each_share], **figures)
            if choice.parallel.device_mapped:
                device_map |= {name: place for unit in holding.units or () for name in structure.modules[unit]}
    tokens = workload.step_tokens
    if workload.whole_micro_batches:  # Every rank runs whole ones, even if that is more than was asked.
        tokens *= estimate.load.passes.sum() * estimate.load.worst_size / workload.batch_size
    machine, excess_bytes = context.machine, estimate.excess_bytes
    if (over := -min(device.spare_bytes for device in devices.values())) > 0 and not estimate.fits:
        excess_bytes = over  # The host may miss by more, but `shortage` names the devices.
    disk = disk_use(context, estimate, workload.job, workload.steps)
    if estimate.fits and machine.disk_bytes is not None:
        excess_bytes = sum(disk.values()) - machine.disk_bytes
    return Plan(
        parallel=choice.parallel,
        fits=excess_bytes <= 0,
        step_seconds=estimate.seconds,
        tokens_per_second=float(tokens / estimate.seconds),
        devices=tuple(devices[place] for place in sorted(devices)),
        precision=precision,
        loop=context.loop,
        host_bytes=round(sum(estimate.host)),
        host_breakdown={name: round(part) for name, part in estimate.host._asdict().items()},
        host_free_bytes=machine.host_bytes,
        host_assumed=machine.host_assumed,
        disk_bytes=sum(disk.values()),
        disk_breakdown=disk,
        disk_free_bytes=machine.disk_bytes,
        rates="measured" if all(device.rates.measured for device in choice.devices) else "catalogue",
        excess_bytes=max(0, round(excess_bytes)),
        micro_batch=int(estimate.load.worst_size) if workload.whole_micro_batches else overrides.micro_batch,
        micro_batch_tokens=choice.tokens,
        passes=int(estimate.load.passes.max()),
        recompute={structure.blocks: "all", 0: "none"}.get(choice.recompute, choice.recompute),
        optimizations=structure.optimizations,
        device_map=device_map or None,
        stages=stages or None,
    )


def _figures(estimate: Estimate, holding: Holding, structure: Structure) -> dict[str, Any]:
    timeline, footprint = holding.timeline, estimate.footprint
    parts = {name: round(part) for name, part in zip(PARTS, timeline.table[:, timeline.peak], strict=True)}
    total = max(round(footprint.total(timeline.peak_bytes)), sum(parts.values()))
    shards = estimate.choice.parallel.shard
    if holding.units is not None:
        holds = _ranges([structure.names[unit] for unit in sorted(holding.units)])
        holds += f" (1/{shards} of each block)" if shards > 1 else ""
    else:
        holds = f"1/{shards} of every block" if shards > 1 else "the whole model"
    return {
        "holds": holds,
        "peak_allocated_bytes": round(footprint.allocated(timeline.peak_bytes - timeline.paged_bytes)),
        "peak_total_bytes": total,
        "peak_phase": timeline.phases[timeline.peak],
        "breakdown": parts | {"overhead": total - sum(parts.values())},
    }


def _ranges(names: list[str]) -> str:
    """Write units as ranges, such as "embedding, layers 0-11"."""
    pieces = []
    named = (name for name in names if name != "between stacks")
    for stack, members in itertools.groupby(named, key=lambda name: name.rpartition(".")[0] or name):
        numbers = [member.rpartition(".")[2] for member in members]
        span = numbers[0] if len(numbers) == 1 else f"{numbers[0]}-{numbers[-1]}"
        pieces.append(f"{stack.removeprefix('model.')} {span}" if numbers[0].isdigit() else stack)
    return ", ".join(pieces)


def fullest_timeline(estimate: Estimate) -> tuple[tuple[Any, ...], ...]:
    timeline = max((holding.timeline for holding in estimate.holdings), key=lambda each: each.peak_bytes)
    columns = timeline.table.T.round().astype(int).tolist()
    return tuple((phase, *sizes) for phase, sizes in zip(timeline.phases, columns, strict=True))


def why(plans: Sequence[Plan]) -> str:
    winner, *others = plans
    if not winner.fits:
        return f"Nothing fits: the nearest, {winner.name}, misses by {size(winner.excess_bytes)} of {winner.shortage}."
    if not others:
        return f"{winner.name} is the only layout that the devices and the overrides leave, and it fits."
    reasons = ["it keeps its shards in host memory" if winner.offload else LAYOUTS[winner.layout].strength]
    rival = min((other for other in others if other.fits), key=lambda other: other.step_seconds, default=None)
    if rival is None:
        reasons.append("nothing else fits")
    elif 1 < winner.step_seconds / rival.step_seconds <= CLEARLY_FASTER:
        gain = winner.step_seconds / rival.step_seconds - 1
        reasons.append(f"it is simpler than {rival.name}, which would be only {max(gain, 0.01):.0%} faster")
    elif (slower := rival.step_seconds / winner.step_seconds - 1) < 0:
        reasons.append(
            "it keeps the batch size" if winner.loop.model.whole_micro_batches else "it uses every CPU worker"
        )
    else:
        reasons.append(
            f"the next best, {rival.name}, would take {slower:.0%} longer"
            if slower >= 0.005
            else f"{rival.name} is no faster"
        )
    missing = [other for other in others if not other.fits and other.parallel.keeps_weights_whole]
    if nearest := min(missing, key=lambda other: other.excess_bytes, default=None):
        reasons.append(f"{nearest.name} misses by {size(nearest.excess_bytes)}")
    return f"{winner.name} wins because {reasons[0]}; {', and '.join(reasons[1:])}."


def notes(plans: Sequence[Plan], workload: Workload, structure: Structure) -> Iterator[str]:
    winner = plans[0]
    if workload.examples is None:
        sides = " on each side" if workload.encoder_decoder and not structure.inputs else ""
        media = f", with {structure.inputs}" if structure.inputs else ""
        yield f"Every example is taken to have {workload.width:,} tokens{sides}{media}. Give DATA to use real lengths."
    elif structure.inputs:
        yield f"Every example is taken to come with {structure.inputs}."
    if structure.unquantized_bytes > structure.weights.frozen_bytes.sum() / 10:
        yield f"bitsandbytes cannot quantize this model's experts, which take {size(structure.unquantized_bytes)}."
    batch = (winner.micro_batch or 1) * winner.passes * winner.processes
    if workload.whole_micro_batches and batch != workload.batch_size:
        yield f"A stock loop cannot divide a batch of {workload.batch_size} in this way, so a step has {batch}."
