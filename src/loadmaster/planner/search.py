"""The search: for each way to use the machine, the micro-batch and recomputation with the least step time."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from loadmaster.config.devices import Device
from loadmaster.planner.cost import LAYOUTS
from loadmaster.planner.cost.context import Choice, Estimate, Setting
from loadmaster.config.plan import Pins

_EXACT_BLOCKS = 100  # In a model of twice as many or more, the search stops within 1% of the fewest.
CLEARLY_FASTER = 1.1  # Times the speed of a simpler layout. Less than that is within the error of a prediction.
_WORTHWHILE_GAIN = 0.02  # A larger micro-batch must save this share of the time to be worth its memory.


def search(setting: Setting, layouts: Sequence[str], pins: Pins, sizes: Sequence[int]) -> list[Estimate]:
    """The best estimate of each layout, with and without offload: those that fit first, the winner leading.

    `sizes` are the micro-batch sizes to try, in tokens, from the smallest.
    """
    best: dict[tuple[str, bool], Estimate] = {}
    merit = functools.partial(_merit, setting)
    tried: set[Choice] = set()
    for devices in _device_sets(setting):
        for choice in (choice for name in layouts for choice in LAYOUTS[name].choices(setting, devices)):
            if choice not in tried and _is_wanted(choice, pins):
                tried.add(choice)
                found, key = _tune(setting, choice, pins, sizes), (choice.layout, choice.offload)
                best[key] = min(best.get(key, found), found, key=merit)
        if pins.layout and any(each.fits for each in best.values()):  # A pinned layout gets every device, if it can.
            break
    return list(_ranked(setting, list(best.values())))


def _ranked(setting: Setting, estimates: list[Estimate]) -> Iterator[Estimate]:
    """Each is the simplest of those that the fastest of the rest does not clearly beat."""
    left = sorted(estimates, key=functools.partial(_merit, setting))
    while left:
        fastest = _merit(setting, left[0])
        close = [
            place
            for place, each in enumerate(left)
            if each.fits and _merit(setting, each) <= (*fastest[:2], fastest[2] * CLEARLY_FASTER)
        ]
        yield left.pop(min(close, key=lambda place: _complexity(left[place].choice), default=0))


def _complexity(choice: Choice) -> tuple[bool, int]:
    return choice.offload, list(LAYOUTS).index(choice.layout)


def _device_sets(setting: Setting) -> Iterator[tuple[Device, ...]]:
    """All devices; then without the fullest, the slowest, or those that the batch has no even share for."""
    devices = setting.machine.devices
    yield devices
    if devices[0].kind == "cpu":
        return
    for measure in (lambda device: device.free_bytes >> 30, lambda device: device.rates.half_tflops):
        for least in sorted(set(map(measure, devices)))[1:]:
            if len(kept := tuple(device for device in devices if measure(device) >= least)) > 1:
                yield kept
    batch, per_node = setting.measures.batch_size, sum(device.node == 0 for device in devices)
    if batch < len(devices) or (setting.loop.stock and batch % len(devices)):
        whole = (count for count in range(len(devices), 1, -1) if count <= per_node or count % per_node == 0)
        if count := next((count for count in whole if batch % count == 0), 0):
            yield devices[:count]


def _merit(setting: Setting, estimate: Estimate) -> tuple[bool, bool, float]:
    if not estimate.fits:
        return True, False, estimate.excess_bytes
    return False, _changes_the_batch(setting, estimate.choice), estimate.seconds


def _changes_the_batch(setting: Setting, choice: Choice) -> bool:
    """A stock loop runs the same number of whole micro-batches on every rank."""
    examples = max(1, choice.tokens // setting.measures.width)
    return setting.loop.stock and setting.measures.batch_size % (examples * choice.data_ranks) != 0


def _is_wanted(choice: Choice, pins: Pins) -> bool:
    offload = bool(pins.offload) if pins.layout else pins.offload
    if offload not in {None, choice.offload} or pins.replicas not in {None, len(choice.devices) // choice.group}:
        return False
    if choice.offload and choice.devices[0].unified_memory and not pins.offload:  # It would gain no room.
        return False
    # CPU workers are in host memory already, and `split` would make one worker of them all.
    if choice.devices[0].kind == "cpu" and (
        choice.offload > bool(pins.offload) or choice.layout == "split" != pins.layout
    ):
        return False
    # On one device, the other layouts are `single` with more buffers.
    return len(choice.devices) > 1 or choice.layout in {"single", pins.layout} or choice.offload


def _tune(setting: Setting, choice: Choice, pins: Pins, sizes: Sequence[int]) -> Estimate:
    best = None
    each_rank = -(-setting.measures.batch_size // choice.data_ranks)
    for tokens in sizes:
        if best and setting.loop.stock and each_rank % (tokens // setting.measures.width):
            continue
        estimates = _recomputations(setting, replace(choice, tokens=tokens), pins)
        found = min(estimates, key=functools.partial(_merit, setting))
        if best is None or (found.fits and (not best.fits or found.seconds < best.seconds * (1 - _WORTHWHILE_GAIN))):
            best = found
        # A stock loop can need less with one large pass than with several, since FSDP then keeps no whole gradients.
        if found.load.passes.max() <= 1 or not (found.fits or setting.loop.stock):
            break
    assert best is not None
    return best


def _recomputations(setting: Setting, choice: Choice, pins: Pins) -> Iterator[Estimate]:
    """Estimates on the way to the fewest recomputed blocks that fit."""
    blocks = setting.structure.blocks

    def estimate(count: int) -> Estimate:
        return LAYOUTS[choice.layout].estimate(setting, replace(choice, recompute=count))

    if pins.recompute is not None:
        yield estimate(
            {"none": 0, "all": blocks}[pins.recompute]
            if isinstance(pins.recompute, str)
            else min(pins.recompute, blocks)
        )
        return
    yield (found := estimate(0))
    if found.fits:
        return
    yield (found := estimate(blocks))
    if not found.fits or setting.loop.stock:  # gradient_checkpointing is all or nothing.
        return
    too_few, enough = 0, blocks
    while enough - too_few > max(1, blocks // _EXACT_BLOCKS):
        middle = (too_few + enough) // 2
        yield (found := estimate(middle))
        too_few, enough = (too_few, middle) if found.fits else (middle, enough)
