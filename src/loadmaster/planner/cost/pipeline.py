"""`pipeline`: consecutive units on each device, all busy with different micro-batches; also several such chains.

The schedule is one forward, one backward, so a stage holds as many micro-batches as there are stages from it on.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from loadmaster.config.devices import Device
from loadmaster.planner.cost import speed
from loadmaster.planner.cost.context import Choice, CostContext, Estimate, Holding
from loadmaster.planner.cost.cuts import best_cuts, range_sums
from loadmaster.planner.cost.stages import MAX_STAGES, Stages


def choices(context: CostContext, devices: tuple[Device, ...]) -> Iterator[Choice]:
    unlike = len({device.name for device in devices}) > 1
    for stages in range(2, min(len(devices), MAX_STAGES, context.structure.blocks) + 1):
        if len(devices) % stages == 0:
            yield Choice(layout="pipeline", devices=devices, group=stages)
            if unlike and not context.stages:  # Early stages hold more micro-batches, and the last holds the head.
                yield Choice(layout="pipeline", devices=devices[::-1], group=stages)


def estimate(context: CostContext, choice: Choice) -> Estimate:
    count, replicas = choice.group, len(choice.devices) // choice.group
    members = [choice.devices[stage::count] for stage in range(count)]
    load = context.measures.load([1 / replicas] * replicas, choice.tokens)
    one = context.measures.memory(load.worst_size, choice.recompute, cast=False)
    typical = context.measures.work(float(load.size.max(axis=1).mean()), choice.recompute, cast=False)
    stages = Stages(context.structure, one)
    footprint = context.footprint(choice, one)
    in_flight = [min(load.max_passes, count - stage) for stage in range(count)]
    # A stage ends with a block, or with the model.
    uncuttable = np.where(np.concatenate([[False], context.structure.is_block[:-1], [True]]), 0.0, np.inf)
    rooms = [min(device.free_bytes for device in each) for each in members]

    bandwidth = context.machine.bandwidth(choice.devices[:count])
    sent = np.concatenate([[0.0], typical.output[:-1], [0.0]]) / bandwidth
    slowest: list[Device] = [min(each, key=lambda device: device.rates.half_tflops) for each in members]
    work = typical.forward_work + typical.backward_work
    by_name = {
        device.name: range_sums(speed.unit_seconds(work, device, context.loop.tf32)) + sent[:, None] + sent[None, :]
        for device in {device.name: device for device in slowest}.values()
    }
    seconds = [by_name[device.name] for device in slowest]
    needs = {flying: footprint.needed(stages.peaks(flying)) + uncuttable for flying in set(in_flight)}

    # The fastest cuts that fit, or else those that miss by least.
    fitting = (np.where(needs[in_flight[stage]] <= rooms[stage], seconds[stage], np.inf) for stage in range(count))
    bounds = _saved_bounds(context, count) or best_cuts(fitting)
    bounds = bounds or best_cuts(needs[in_flight[stage]] - rooms[stage] for stage in range(count))
    assert bounds is not None
    ranges = list(itertools.pairwise(bounds))
    times = [float(seconds[stage][at]) for stage, at in enumerate(ranges)]
    gradient_bytes = max(float(stages.gradients[at]) for at in ranges)
    tied_bytes = sum(float(tie.weights.trainable_bytes) for tie in context.structure.ties)
    reduction = 2 * speed.ring_seconds(gradient_bytes, replicas, context.machine.bandwidth(members[0]))
    finish = reduction + tied_bytes / bandwidth + speed.update_seconds(context, gradient_bytes, slowest)
    evaluation = context.measures.evaluation_bytes(load.worst_size) / count
    holdings = [
        Holding(members[stage], stages.timeline(*at, in_flight[stage], evaluation), range(*at))
        for stage, at in enumerate(ranges)
    ]
    return Estimate(
        choice=choice,
        seconds=sum(times) + (float(load.passes.max(axis=1).mean()) - 1) * max(times) + finish,
        holdings=holdings,
        footprint=footprint,
        slowest_stage_seconds=max(times),
        load=load,
        shares=[1 / replicas] * replicas,
    )


def _saved_bounds(context: CostContext, count: int) -> list[int] | None:
    """Those of the plan that is replayed, if it cut these very blocks."""
    structure, stages = context.structure, context.stages or {}
    blocks = {structure.names[unit]: int(unit) for unit in np.flatnonzero(structure.is_block)}
    if blocks.keys() != stages.keys():
        return None
    ends = {stages[name]: unit + 1 for name, unit in blocks.items()}
    inner = [ends.get(stage) for stage in range(count - 1)]
    return None if None in inner else [0, *filter(None, inner), len(structure.names)]
