"""The cost of the whole model on one device, or of a replica on each under DDP."""

from collections.abc import Iterator

from loadmaster.config.devices import Device
from loadmaster.config.parallelism import Parallelism
from loadmaster.planner.cost import speed
from loadmaster.planner.cost.context import Choice, CostContext, Estimate, Holding
from loadmaster.planner.cost.memory import Resting, Timeline, after, moments, pass_moments
from loadmaster.planner.cost.profile import Pass


def choices(layout: str, context: CostContext, devices: tuple[Device, ...]) -> Iterator[Choice]:
    """Take all devices for DDP. Else try the emptiest of each kind by itself."""
    if (parallel := Parallelism.over(layout, len(devices))).ddp:
        yield Choice(parallel, devices)
        return
    by_room = sorted(devices, key=lambda device: (device.free_bytes, -device.node, -device.index))
    yield from (Choice(parallel, (device,)) for device in {device.name: device for device in by_room}.values())


def estimate(context: CostContext, choice: Choice) -> Estimate:
    load, shares = speed.share_out(context, choice)
    one = context.measures.memory(load.worst_size, choice.recompute, cast=False)
    forward, backward = speed.pass_seconds(context, choice, load.size, cast=False)
    weights = context.structure.weights
    reduced_bytes = weights.trainable.sum() * context.reduce_itemsize
    reduction = 2 * speed.ring_seconds(reduced_bytes, len(shares), context.machine.bandwidth(choice.devices))
    # The reduction runs beside the last backward pass.
    busy = (load.passes * (forward + backward)).max(axis=1)
    last = backward.max(axis=1)
    update = speed.update_seconds(context, weights.trainable_bytes.sum(), choice.devices)
    timeline = replica_timeline(context, choice, one, load.max_passes > 1, load.worst_size)
    return Estimate(
        choice=choice,
        seconds=float((busy - last + speed.overlapped(last, reduction)).mean()) + update,
        holdings=[Holding(choice.devices, timeline)],
        footprint=context.footprint(choice, one),
        load=load,
        shares=shares,
    )


def replica_timeline(
    context: CostContext, choice: Choice, one: Pass, accumulating: bool, size: float, first_step: bool = False
) -> Timeline:
    """Estimate a replica's memory. With `accumulating`, an earlier micro-batch of the step has left its gradients."""
    structure = context.structure
    weights, gradients = float(structure.weights.weight_bytes.sum()), float(structure.weights.trainable_bytes.sum())
    optimizer = float(structure.weights.state_bytes.sum())
    buckets = gradients if choice.parallel.ddp else 0.0
    # `train` keeps gradients in DDP's buckets once a first step has shown where. A stock loop holds both.
    in_buckets = bool(buckets) and context.loop.model.gradients_in_buckets and not (first_step and accumulating)
    fresh = not accumulating and not in_buckets
    apart = 0.0 if in_buckets or fresh else gradients
    step = pass_moments(
        one,
        fresh=fresh,
        optimizer=0.0 if first_step else optimizer,
        weights=(weights, weights),
        gradients=(buckets + apart, buckets + apart + after(one.gradients) * fresh),
    )
    update = moments(
        "optimizer",
        weights=weights,
        gradients=gradients if context.loop.model.gradients_in_buckets else gradients + buckets,
        optimizer=optimizer + structure.update.scratch(gradients),
    )
    resting = Resting(
        weights=weights,
        optimizer=optimizer,
        gradients=buckets,
        staging=structure.staging_bytes,
        paged=structure.update.paged,
    )
    return resting.around([*step, update], context.measures.evaluation_bytes(size))
