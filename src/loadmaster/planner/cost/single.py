"""`single`: the whole model on one device."""

from collections.abc import Iterator

from loadmaster.config.devices import Device
from loadmaster.planner.cost.context import Choice, CostContext, Estimate, Holding
from loadmaster.planner.cost.replica import replica_timeline
from loadmaster.planner.cost.speed import pass_seconds, share_out, update_seconds


def choices(context: CostContext, devices: tuple[Device, ...]) -> Iterator[Choice]:
    """Of each kind of GPU, the emptiest."""
    by_room = sorted(devices, key=lambda device: (device.free_bytes, -device.node, -device.index))
    for device in {device.name: device for device in by_room}.values():
        yield Choice(layout="single", devices=(device,))


def estimate(context: CostContext, choice: Choice) -> Estimate:
    load, _ = share_out(context, choice)
    one = context.measures.memory(load.worst_size, choice.recompute, cast=False)
    forward, backward = pass_seconds(context, choice, load.size, cast=False)
    update = update_seconds(context, context.structure.weights.trainable_bytes.sum(), choice.devices)
    timeline = replica_timeline(context, choice, one, load.max_passes > 1, load.worst_size)
    return Estimate(
        choice=choice,
        seconds=float((load.passes * (forward + backward)).mean()) + update,
        holdings=[Holding(choice.devices, timeline)],
        footprint=context.footprint(choice, one),
        load=load,
    )
