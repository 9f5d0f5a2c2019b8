"""`split`: one process with a device map. One device works at a time, so the cuts even out the peaks."""

import itertools
from collections.abc import Iterator, Sequence

from loadmaster.config.devices import Device
from loadmaster.planner.cost import speed
from loadmaster.planner.cost.chain import Chain
from loadmaster.planner.cost.context import Choice, CostContext, Estimate
from loadmaster.planner.cost.cuts import even_cuts
from loadmaster.planner.cost.stages import MAX_STAGES


def choices(context: CostContext, devices: tuple[Device, ...]) -> Iterator[Choice]:
    devices = tuple(device for device in devices if device.node == 0)
    devices = devices[: min(MAX_STAGES, context.structure.blocks)]
    if len(devices) > 1:
        yield Choice(layout="split", devices=devices, group=len(devices))


def estimate(context: CostContext, choice: Choice) -> Estimate:
    chain = Chain(context, choice, returns_logits=context.loop.stock)
    bounds = even_cuts(chain.fills(choice.devices))
    assert bounds is not None
    return estimate_cuts(context, choice, chain, bounds)


def estimate_cuts(context: CostContext, choice: Choice, chain: Chain, bounds: Sequence[int]) -> Estimate:
    typical = context.measures.work(float(chain.load.size.mean()), choice.recompute, cast=False)
    work, bandwidth = typical.forward_work + typical.backward_work, context.machine.bandwidth(choice.devices)
    seconds, update = 0.0, 0.0
    for device, at in zip(choice.devices, itertools.pairwise(bounds), strict=True):
        units = chain.order[slice(*at)]
        seconds += speed.unit_seconds(work, device, context.loop.tf32)[units].sum()
        seconds += 2 * typical.output[units[-1]] / bandwidth
        trainable_bytes = float(context.structure.weights.trainable_bytes[units].sum())
        update = max(update, speed.update_seconds(context, trainable_bytes, [device]))
    return Estimate(
        choice=choice,
        seconds=float(chain.load.passes.mean() * seconds) + update,
        holdings=chain.holdings(choice.devices, bounds),
        footprint=chain.footprint,
        load=chain.load,
    )
