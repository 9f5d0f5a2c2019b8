"""Seconds from traced work and a device's rated speeds."""

from collections.abc import Sequence

import numpy as np

from loadmaster.config.devices import Device
from loadmaster.planner.cost.context import Choice, CostContext, Load
from loadmaster.planner.cost.profile import Array

PRODUCT_EFFICIENCY = 0.8  # Of the rated arithmetic, about what the best products reach.
MEMORY_EFFICIENCY = 0.8
_LAUNCH_SECONDS = 10e-6  # For Python and the dispatcher to issue an operator.
_KERNEL_SECONDS = 2e-6  # Between two kernels on a GPU.
_HOP_SECONDS = 10e-6  # For each doubling of a collective's group.
_EXPOSED_SHARE = 0.2  # Of work that runs beside other work, what still shows: both need the same cores and bus.


def unit_seconds(work: Array, device: Device, tf32: bool) -> Array:
    half_flops, fp32_flops, moved_bytes, launches = work
    rates = device.rates
    fp32_tflops = rates.half_tflops / 2 if tf32 and device.has_bf16 else rates.fp32_tflops
    busy = (half_flops / rates.half_tflops + fp32_flops / fp32_tflops) / 1e12 / PRODUCT_EFFICIENCY
    busy = busy + moved_seconds(moved_bytes, device)
    if not device.is_gpu:
        return busy + launches * _LAUNCH_SECONDS
    return np.maximum(busy + launches * _KERNEL_SECONDS, launches * _LAUNCH_SECONDS)  # The host runs ahead.


def moved_seconds(moved_bytes: Array | float, device: Device) -> Array:
    return np.divide(moved_bytes, device.rates.memory_gbps * 1e9 * MEMORY_EFFICIENCY)


def update_seconds(context: CostContext, trainable_bytes: float, devices: Sequence[Device]) -> float:
    slowest = min(devices, key=lambda device: device.rates.memory_gbps)
    return float(moved_seconds(trainable_bytes * context.structure.update.moved_share, slowest))


def ring_seconds(size_bytes: float, members: int, bandwidth: float, calls: int = 1) -> float:
    """Estimate an all-gather or a reduce-scatter. An all-reduce is one of each."""
    return size_bytes * (members - 1) / members / bandwidth + calls * float(np.log2(members)) * _HOP_SECONDS


def overlapped(first: Array | float, second: Array | float) -> Array:
    return np.maximum(first, second) + _EXPOSED_SHARE * np.minimum(first, second)


def pass_seconds(context: CostContext, choice: Choice, size: Array, cast: bool) -> tuple[Array, Array]:
    """Estimate the forward and the backward pass of the whole model, at the sizes of [steps, devices]."""
    ends = [max(float(size[size > 0].min()), 1e-3), max(float(size.max()), 1e-3)]
    passes = [context.measures.work(end, choice.recompute, cast) for end in ends]
    forward, backward = np.zeros_like(size), np.zeros_like(size)
    for device, columns in _alike(choice.devices).items():
        for seconds, side in ((forward, "forward_work"), (backward, "backward_work")):
            at_ends = [unit_seconds(getattr(each, side), device, context.loop.tf32).sum() for each in passes]
            seconds[:, columns] = np.interp(size[:, columns], ends, at_ends)
    return forward, backward


def share_out(context: CostContext, choice: Choice) -> tuple[Load, list[float]]:
    """Divide a step among replicas. Under `train` a faster GPU takes more; a stock loop gives all the same."""
    kinds = _alike(choice.devices)
    speeds = np.ones(len(choice.devices))
    if len(kinds) > 1 and not context.loop.model.whole_micro_batches:
        one = context.measures.work(float(context.measures.load([1.0], choice.tokens).size.mean()), 0, False)
        for device, columns in kinds.items():
            speeds[columns] = 1 / unit_seconds(one.forward_work + one.backward_work, device, False).sum()
    shares = (speeds / speeds.sum()).tolist()
    return context.measures.load(shares, choice.tokens), shares


def _alike(devices: Sequence[Device]) -> dict[Device, list[int]]:
    """Group the places of the devices of each speed, by the first of them."""
    places: dict[str, list[int]] = {}
    for place, device in enumerate(devices):
        places.setdefault(device.name, []).append(place)
    return {devices[each[0]]: each for each in places.values()}
