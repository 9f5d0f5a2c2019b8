"""`split`: one process with a device map. One device works at a time, so the cuts even out the peaks."""

import itertools
from collections.abc import Iterator, Sequence

from loadmaster.config.devices import Device
from loadmaster.planner.cost import speed
from loadmaster.planner.cost.chain import Chain
from loadmaster.planner.cost.cuts import even_cuts
from loadmaster.planner.cost.context import Choice, Estimate, Setting
from loadmaster.planner.cost.stages import MOST_STAGES


def choices(setting: Setting, devices: tuple[Device, ...]) -> Iterator[Choice]:
    devices = tuple(device for device in devices if device.node == 0)
    devices = devices[: min(MOST_STAGES, setting.structure.blocks)]
    if len(devices) > 1:
        yield Choice(layout="split", devices=devices, group=len(devices))


def estimate(setting: Setting, choice: Choice) -> Estimate:
    chain = Chain(setting, choice, returns_logits=setting.loop.stock)
    bounds = even_cuts(chain.fills(choice.devices))
    assert bounds is not None
    return estimate_cuts(setting, choice, chain, bounds)


def estimate_cuts(setting: Setting, choice: Choice, chain: Chain, bounds: Sequence[int]) -> Estimate:
    typical = setting.measures.work(float(chain.load.size.mean()), choice.recompute, cast=False)
    work, bandwidth = typical.forward_work + typical.backward_work, setting.machine.bandwidth(choice.devices)
    seconds, update = 0.0, 0.0
    for device, at in zip(choice.devices, itertools.pairwise(bounds), strict=True):
        units = chain.order[slice(*at)]
        seconds += speed.unit_seconds(work, device, setting.loop.tf32)[units].sum()
        seconds += 2 * typical.output[units[-1]] / bandwidth
        trainable_bytes = float(setting.structure.weights.trainable_bytes[units].sum())
        update = max(update, speed.update_seconds(setting, trainable_bytes, [device]))
    return Estimate(
        choice=choice,
        seconds=float(chain.load.passes.mean() * seconds) + update,
        holdings=chain.holdings(choice.devices, bounds),
        footprint=chain.footprint,
        load=chain.load,
    )
