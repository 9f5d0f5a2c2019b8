"""`ddp`: a replica on each device, and one gradient reduction per step."""

from collections.abc import Iterator

from loadmaster.config.devices import Device
from loadmaster.planner.cost import speed
from loadmaster.planner.cost.context import Choice, CostContext, Estimate, Holding
from loadmaster.planner.cost.replica import replica_timeline


def choices(context: CostContext, devices: tuple[Device, ...]) -> Iterator[Choice]:
    yield Choice(layout="ddp", devices=devices)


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
