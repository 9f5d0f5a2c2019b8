"""The search: for each way to use the machine, the micro-batch and recomputation with the least step time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from loadmaster.layouts import LAYOUTS
from loadmaster.layouts.setting import Choice, Estimate, Setting
from loadmaster.plans import Pins

_EXACT_BLOCKS = 100  # In a model of twice as many or more, the search stops within 1% of the fewest.
_WORTHWHILE_GAIN = 0.02  # A larger micro-batch must save this share of the time to be worth its memory.


def search(setting: Setting, layouts: Sequence[str], pins: Pins, sizes: Sequence[int]) -> list[Estimate]:
    """The best estimate of each layout, with and without offload: those that fit first, the fastest leading.

    `sizes` are the micro-batch sizes to try, in tokens, from the smallest.
    """
    best: dict[tuple[str, bool], Estimate] = {}
    for name in layouts:
        for choice in LAYOUTS[name].choices(setting):
            if _is_wanted(choice, pins):
                found, key = _tune(setting, choice, pins, sizes), (name, choice.offload)
                best[key] = min(best.get(key, found), found, key=_merit)
    return sorted(best.values(), key=_merit)


def _merit(estimate: Estimate) -> tuple[bool, float]:
    return (False, estimate.seconds) if estimate.fits else (True, estimate.excess_bytes)


def _is_wanted(choice: Choice, pins: Pins) -> bool:
    offload = bool(pins.offload) if pins.layout else pins.offload
    if offload not in {None, choice.offload}:
        return False
    # On one device, the other layouts are `single` with more buffers.
    return len(choice.devices) > 1 or choice.layout in {"single", pins.layout} or choice.offload


def _tune(setting: Setting, choice: Choice, pins: Pins, sizes: Sequence[int]) -> Estimate:
    best = None
    replicas = len(choice.devices) // choice.group if choice.layout in {"pipeline", "split"} else len(choice.devices)
    for tokens in sizes:
        if best and setting.loop.stock and not setting.measures.divides_evenly(replicas, tokens):
            continue
        found = min(_recomputations(setting, replace(choice, tokens=tokens), pins), key=_merit)
        if best is None or (found.fits and found.seconds < best.seconds * (1 - _WORTHWHILE_GAIN)):
            best = found
        if not found.fits or found.load.passes.max() <= 1:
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
