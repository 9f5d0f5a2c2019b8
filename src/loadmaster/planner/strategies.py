"""The uneven strategies of from_pretrained's `device_map`, by training peaks in place of weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from loadmaster.config.devices import Device
from loadmaster.planner.cost.cuts import best_cuts
from loadmaster.planner.cost.profile import Array
from loadmaster.planner.partition import Partition, Scenario, best_partition, hedge


def apply_strategy(strategy: str, even: Partition, gpus: Sequence[Device], gpu_0: int | None) -> Partition | None:
    """Cut again by `strategy`, so that all that fits in `even` still does. None if there are no such cuts.

    `gpu_0` is nvidia-smi's number for cuda:0.
    """
    order = even.scenarios[0].chain.order
    required = [scenario for scenario in even.scenarios if scenario.chain.order == order and even.fits(scenario)]
    if not required or required[0] is not even.scenarios[0]:
        return None
    if strategy == "sequential":
        return next(_sequential(even, required, gpus), None)
    return _low_0(even, required, gpus, gpu_0)


def _fills(scenarios: Sequence[Scenario], lineup: Sequence[Device]) -> list[Array]:
    """Give each GPU's fill for each range under the neediest habit, or infinity where that does not fit."""
    fills = np.max([scenario.chain.fills(lineup) for scenario in scenarios], axis=0)
    return list(np.where(fills <= 1, fills, np.inf))


def _any_fit(fills: Sequence[Array]) -> list[Array]:
    return [np.where(np.isfinite(fill), 0.0, np.inf) for fill in fills]


def _sequential(even: Partition, scenarios: Sequence[Scenario], gpus: Sequence[Device]) -> Iterator[Partition]:
    """Yield the fewest GPUs in their order, each as full as lets the rest fit. Then skip those that `even` does."""
    for candidates in (gpus, [gpu for gpu in gpus if gpu in even.cards]):
        for count in range(1, len(candidates) + 1):
            costs = _any_fit(_fills(scenarios, candidates[:count]))
            ends = np.arange(len(costs[0]))
            for place in range(count):
                if not (bounds := best_cuts([*costs[:place], costs[place] + ends[::-1], *costs[place + 1 :]])):
                    break
                costs[place] = np.where(ends == bounds[place + 1], costs[place], np.inf)
            if bounds:
                yield replace(even, cards=tuple(candidates[:count]), bounds=bounds)


def _low_0(even: Partition, scenarios: Sequence[Scenario], gpus: Sequence[Device], gpu_0: int | None) -> Partition:
    """Leave GPU 0 empty if the others suffice. Else give it the least that it must take, and even out the rest."""
    first = next((gpu for gpu in even.cards if gpu.index == gpu_0), None)
    if first is None or len(gpus) == 1:
        return even
    without = hedge(best_partition(even.scenarios, [gpu for gpu in gpus if gpu != first], keep_order=False))
    if all(map(without.fits, scenarios)):
        return without
    others, found = [gpu for gpu in even.cards if gpu != first], []
    for place in range(len(others) + 1):
        lineup = (*others[:place], first, *others[place:])
        fills = _fills(scenarios, lineup)
        free = _any_fit(fills)
        if lightest := best_cuts([*free[:place], fills[place], *free[place + 1 :]]):
            least = fills[place][lightest[place], lightest[place + 1]]
            fills[place] = np.where(fills[place] <= least, 0.0, np.inf)
            found.append((least, replace(even, cards=lineup, bounds=best_cuts(fills) or lightest)))
    return min(found, key=lambda each: each[0])[1]
