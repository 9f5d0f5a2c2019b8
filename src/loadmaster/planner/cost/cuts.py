"""Cutting a chain into consecutive stages so that the dearest stage is as cheap as can be."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from loadmaster.planner.cost.profile import Array


def best_cuts(costs: Iterable[Array]) -> list[int] | None:
    """Find the bounds of the stages, from 0 to the chain's length, or None if every way costs infinity.

    Each stage brings a matrix whose [i, j] is its cost for the units from i up to j. Costs need not grow with
    the range, and stages may be unlike. Every stage gets at least one unit.
    """
    starts = []
    worst: Array | None = None  # [j]: the least cost of the dearest stage so far, if they end at j.
    for cost in costs:
        size = len(cost)
        if worst is None:
            worst = np.where(np.arange(size) == 0, -np.inf, np.inf)
            backwards = np.tri(size, dtype=bool)
        options = np.maximum(worst[:, None], cost)
        options[backwards] = np.inf
        starts.append(options.argmin(axis=0))
        worst = options[starts[-1], np.arange(size)]
    if worst is None or worst[-1] == np.inf:
        return None
    bounds = [len(worst) - 1]
    for start in reversed(starts):
        bounds.append(int(start[bounds[-1]]))
    return bounds[::-1]


def even_cuts(costs: Sequence[Array], floors: Sequence[Array] | None = None) -> list[int] | None:
    """Find, of the best cuts, those whose cheapest stage is dearest, by `floors` if that is given.

    When one unit outweighs the rest, many cuts are best, and some would leave a stage nearly empty.
    """
    bounds = best_cuts(costs)
    if bounds is None:
        return None
    worst = dearest(costs, bounds)
    return best_cuts(
        np.where(cost <= worst, -floor, np.inf) for cost, floor in zip(costs, floors or costs, strict=True)
    )


def dearest(costs: Sequence[Array], bounds: Sequence[int]) -> float:
    return max(cost[at] for cost, at in zip(costs, itertools.pairwise(bounds), strict=True))


def range_sums(values: Array) -> Array:
    """Return the matrix whose [i, j] is the sum from i up to j."""
    totals = np.concatenate([[0.0], np.cumsum(values)])
    return totals[None, :] - totals[:, None]


def range_maxima(values: Array) -> Array:
    """Return the matrix whose [i, j] is the largest from i up to j, for values that are not negative."""
    return np.maximum.accumulate(np.triu(np.tile(np.concatenate([[0.0], values]), (len(values) + 1, 1)), 1), axis=1)


def forward_peaks(kept: Array, peak: Array) -> Array:
    """Return the matrix whose [i, j] is the most that the units from i up to j hold in a forward pass."""
    before = np.concatenate([[0.0], np.cumsum(kept)])
    return _maxima(before[:-1] + peak) - before[:, None]


def backward_peaks(change: Array, peak: Array) -> Array:
    """Return the matrix whose [i, j] is the most that their backward pass adds to what it starts with."""
    undone = np.concatenate([[0.0], np.cumsum(change)])
    return _maxima(peak - undone[1:]) + undone[None, :]


def _maxima(values: Array) -> Array:
    return range_maxima(values - values.min()) + values.min()
