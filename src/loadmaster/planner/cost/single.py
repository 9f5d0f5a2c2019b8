"""`single`: the whole model on one device."""

from collections.abc import Iterator

from loadmaster.config.devices import Device
from loadmaster.planner.cost.replica import replica_timeline
from loadmaster.planner.cost.context import Choice, Estimate, Holding, Setting
from loadmaster.planner.cost.speed import pass_seconds, share_out, update_seconds


def choices(setting: Setting, devices: tuple[Device, ...]) -> Iterator[Choice]:
    """Of each kind of card, the emptiest."""
    by_room = sorted(devices, key=lambda device: (device.free_bytes, -device.node, -device.index))
    for device in {device.name: device for device in by_room}.values():
        yield Choice(layout="single", devices=(device,))


def estimate(setting: Setting, choice: Choice) -> Estimate:
    load, _ = share_out(setting, choice)
    one = setting.measures.memory(load.worst_size, choice.recompute, cast=False)
    forward, backward = pass_seconds(setting, choice, load.size, cast=False)
    update = update_seconds(setting, setting.structure.weights.trainable_bytes.sum(), choice.devices)
    timeline = replica_timeline(setting, choice, one, load.max_passes > 1, load.worst_size)
    return Estimate(
        choice=choice,
        seconds=float((load.passes * (forward + backward)).mean()) + update,
        holdings=[Holding(choice.devices, timeline)],
        footprint=setting.footprint(choice, one),
        load=load,
    )
