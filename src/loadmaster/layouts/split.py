"""`split`: one process with a device map. One device works at a time, so the cuts even out the peaks."""

import itertools
from collections.abc import Iterator

import numpy as np

from loadmaster.hardware.devices import Device
from loadmaster.layouts import speed
from loadmaster.layouts.partition import best_cuts
from loadmaster.layouts.setting import Choice, Estimate, Holding, Setting
from loadmaster.layouts.stages import MOST_STAGES, Stages


def choices(setting: Setting, devices: tuple[Device, ...]) -> Iterator[Choice]:
    devices = tuple(device for device in devices if device.node == 0)
    devices = devices[: min(MOST_STAGES, setting.structure.blocks)]
    if len(devices) > 1:
        yield Choice(layout="split", devices=devices, group=len(devices))


def estimate(setting: Setting, choice: Choice) -> Estimate:
    structure, devices = setting.structure, choice.devices
    load = setting.measures.load([1.0], choice.tokens)
    one = setting.measures.memory(load.worst_size, choice.recompute, cast=False)
    typical = setting.measures.work(float(load.size.mean()), choice.recompute, cast=False)
    # One process has one copy of a tied weight, so every unit that uses one stays on the first device.
    tied = sorted({0, *(unit for tie in structure.ties for unit in tie.units)})
    order = tied + [unit for unit in range(len(one.kept)) if unit not in tied]
    stages = Stages(structure, one, order)
    footprint = setting.footprint(choice, one)
    # accelerate's hook brings the model's logits back to the device of its inputs.
    returned = float(one.output[-1]) * (setting.loop.stock and order[-1] == len(order) - 1)
    buffers = [stages.crossing + returned, *[stages.crossing] * (len(devices) - 1)]
    fills = [
        footprint.needed(stages.peaks(1, extra)) / max(device.free_bytes, 1)
        for device, extra in zip(devices, buffers, strict=True)
    ]
    fills[0][:, : len(tied)] = np.inf
    bounds = best_cuts(fills)
    assert bounds is not None
    work, bandwidth = typical.forward_work + typical.backward_work, setting.machine.bandwidth(devices)
    evaluation = setting.measures.evaluation_bytes(load.worst_size) / len(devices)
    holdings, seconds, update = [], 0.0, 0.0
    for device, extra, at in zip(devices, buffers, itertools.pairwise(bounds), strict=True):
        units = order[slice(*at)]
        holdings.append(Holding([device], stages.timeline(*at, 1, float(extra[at]), evaluation), units))
        seconds += speed.unit_seconds(work, device, setting.loop.tf32)[units].sum()
        seconds += 2 * typical.output[units[-1]] / bandwidth
        update = max(update, speed.update_seconds(setting, float(stages.gradients[at]), [device]))
    return Estimate(
        choice=choice,
        seconds=float(load.passes.mean() * seconds) + update,
        holdings=holdings,
        footprint=footprint,
        load=load,
    )
