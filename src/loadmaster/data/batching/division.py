"""Dividing one step's examples among ranks and micro-batches, so that the ranks finish together.

These are pure functions of lengths, so every rank works out the same division without talking.
A division lists, for each rank, its micro-batches, and for each of those the positions of its examples.
`shares` has a number for each rank, in proportion to its speed.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Division = list[list[list[int]]]
Costs = NDArray[np.float64]

_CLOSE_ENOUGH = 0.002  # Of the busiest rank's work.
_MAX_EXCHANGED = 64  # Of each rank's examples, which bounds the search on huge batches.


def divide_packed(lengths: Sequence[int], costs: Costs, shares: Sequence[float], row_tokens: int) -> Division:
    """Divide examples into rows of at most `row_tokens`. A longer example gets a row of its own."""
    return [_fill_rows(examples, lengths, row_tokens) for examples in _balance(costs, np.array(shares))]


def divide_padded(
    widths: NDArray[np.int64], shares: Sequence[float], max_tokens: int, max_examples: int, pass_tokens: int
) -> Division:
    """Divide examples into groups of like length.

    `widths` is [examples, sides], with a source and a target side for encoder-decoders, each padded by
    itself. A forward pass has a fixed cost worth `pass_tokens`, which is weighed against the padding.
    """
    order = np.argsort(-widths.sum(axis=1), kind="stable")
    ordered = widths[order]

    def group(start: int, end: int) -> list[range]:
        groups = _group(ordered[start:end], max_tokens, max_examples, pass_tokens)
        return [range(start + each.start, start + each.stop) for each in groups]

    # Each rank takes a run of the sorted examples, cut where it has its share of the padded work.
    groups = group(0, len(order))
    padded = [[ordered[each].max(axis=0).sum() + pass_tokens / len(each)] * len(each) for each in groups]
    work = np.array(list(itertools.chain.from_iterable(padded)))
    middles = np.cumsum(work) - work / 2
    cuts = np.searchsorted(middles, np.cumsum([0, *shares]) * work.sum() / sum(shares)).tolist()
    runs = [groups] if len(shares) == 1 else [group(start, end) for start, end in itertools.pairwise(cuts)]
    return [[order[each].tolist() for each in run] for run in runs]


def _balance(costs: Costs, speeds: Costs) -> list[list[int]]:
    """Give the dearest example first to the rank that would finish it soonest, then exchange between the extremes."""
    taken: list[list[int]] = [[] for _ in speeds]
    finish = np.zeros(len(speeds))
    for example in np.argsort(-costs, kind="stable").tolist():
        with_it = finish + costs[example] / speeds
        rank = with_it.argmin()
        finish[rank] = with_it[rank]
        taken[rank].append(example)
    for _ in range(4 * len(speeds)):
        late, early = finish.argmax(), finish.argmin()
        busy, idle = taken[late], taken[early]
        if finish[late] - finish[early] <= _CLOSE_ENOUGH * finish[late] or not idle:
            break
        moved = costs[busy[-_MAX_EXCHANGED:], None] - costs[None, idle[-_MAX_EXCHANGED:]]
        later = np.maximum(finish[late] - moved / speeds[late], finish[early] + moved / speeds[early])
        give, take = np.unravel_index(later.argmin(), later.shape)
        if later[give, take] >= finish[late]:
            break
        finish[[late, early]] += moved[give, take] * np.array([-1, 1]) / speeds[[late, early]]
        give, take = give - later.shape[0], take - later.shape[1]  # Counted from the end, as the slices are.
        busy[give], idle[take] = idle[take], busy[give]
    return taken


def _fill_rows(examples: list[int], lengths: Sequence[int], row_tokens: int) -> list[list[int]]:
    """Put each example, longest first, into the emptiest row, starting from the fewest rows that could do."""
    tokens = sum(min(lengths[example], row_tokens) for example in examples)
    rows: list[list[int]] = [[] for _ in range(-(-tokens // row_tokens))]
    heap = [(0, row) for row in range(len(rows))]
    for example in sorted(examples, key=lambda example: -lengths[example]):
        if heap[0][0] and heap[0][0] + lengths[example] > row_tokens:
            heapq.heappush(heap, (0, len(rows)))
            rows.append([])
        used, row = heap[0]
        heapq.heapreplace(heap, (used + lengths[example], row))
        rows[row].append(example)
    return rows


def _group(widths: NDArray[np.int64], max_tokens: int, max_examples: int, pass_tokens: int) -> list[range]:
    """Find the cheapest way to cut sorted examples into consecutive groups, by dynamic programming."""
    cheapest = np.zeros(len(widths) + 1)
    last_size = [0] * (len(widths) + 1)
    for end in range(1, len(widths) + 1):
        reach = min(end, max_examples, max(1, max_tokens // int(widths[end - 1].max())))
        sizes = np.arange(1, reach + 1)
        padded = np.maximum.accumulate(widths[end - sizes]) * sizes[:, None]  # [size of the last group, sides]
        fits = (padded.max(axis=1) <= max_tokens) | (sizes == 1)
        totals = np.where(fits, cheapest[end - sizes] + padded.sum(axis=1) + pass_tokens, np.inf)
        last_size[end] = int(totals.argmin()) + 1
        cheapest[end] = totals.min()
    groups, end = [], len(widths)
    while end:
        groups.append(range(end - last_size[end], end))
        end -= last_size[end]
    return groups[::-1]


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How a model takes its examples, and what they cost it, counted in tokens."""

    packed: bool
    encoder_decoder: bool
    pad_id: int
    max_tokens: int  # In a micro-batch.
    max_examples: int | None = None
    longest_row: int | None = None  # Past which a packed row would not be exact.
    pass_tokens: int  # The fixed cost of a forward pass.
    label_cost: float  # The head's cost for one label.
    attention_span: float  # The length at which attention costs as much as the rest of a block.
