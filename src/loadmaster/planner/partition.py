"""The device map for a user's script: safe for whatever it may do that fits, and as even as those allow."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from loadmaster.config.devices import Device, Machine
from loadmaster.config.errors import LoadmasterError
from loadmaster.config.parallelism import Parallelism
from loadmaster.hardware.overhead import CONTEXT_BYTES
from loadmaster.planner.cost import fsdp, replica, split
from loadmaster.planner.cost.context import Choice, CostContext, Holding
from loadmaster.planner.cost.cuts import best_cuts, even_cuts
from loadmaster.planner.cost.profile import Array
from loadmaster.planner.cost.split import Chain
from loadmaster.planner.planner import Planner, PlanRequest

EVEN = 1.10  # The fullest GPU over the emptiest, up to which a split counts as even.
_WORTH_REORDERING = 0.02  # Of the fullest GPU's memory.


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """One way in which the script may train, traced when it is first asked about."""

    request: PlanRequest  # Its job has the length, and its overrides the micro-batch and the checkpointing.
    replicated: bool  # Under DDP.
    returns_logits: bool  # The script loads the model itself, with accelerate's hooks.
    may_upcast: bool  # Its model is quantized, and it has not said whether it calls prepare_model_for_kbit_training.

    @cached_property
    def context(self) -> CostContext:
        return Planner(self.request).context()

    @cached_property
    def choice(self) -> Choice:
        blocks, overrides = self.context.structure.blocks, self.request.overrides
        recompute = (
            min(overrides.recompute, blocks)
            if isinstance(overrides.recompute, int)
            else blocks * (overrides.recompute == "all")
        )
        tokens = (overrides.micro_batch or 1) * self.context.measures.width
        return Choice(
            Parallelism("ddp" if self.replicated else "split"), self.request.machine.devices, tokens, recompute
        )

    def min_sharded_bytes(self, ranks: int, engine: str, offload: bool) -> float:
        """Estimate a rank's peak under the most frugal sharding."""
        devices = tuple(replace(self.request.machine.devices[0], index=index) for index in range(ranks))
        context = replace(
            self.context, machine=Machine(devices=devices), loop=replace(self.request.loop, engine=engine)
        )
        options = (Parallelism.over("zero3", ranks, each) for each in {False, offload})
        estimates = (fsdp.estimate(context, replace(self.choice, parallel=each, devices=devices)) for each in options)
        return min(each.holdings[0].timeline.peak_bytes for each in estimates)

    @cached_property
    def chain(self) -> Chain:
        return Chain(self.context, self.choice, self.returns_logits)

    def can_be_traced(self) -> bool:
        try:
            return bool(self.chain)
        except LoadmasterError:
            return False


@dataclass(frozen=True)
class Partition:
    scenarios: Sequence[Scenario]  # The likeliest first.
    cards: tuple[Device, ...]  # In the order of the forward pass.
    bounds: Sequence[int]

    def holdings(self, scenario: Scenario) -> list[Holding]:
        return scenario.chain.holdings(self.cards, self.bounds)

    def needs(self, scenario: Scenario) -> Array:
        """Bytes on each GPU, with the allocator's slack and the margin."""
        return scenario.chain.footprint.needed(self.peaks(scenario))

    def peaks(self, scenario: Scenario) -> Array:
        return np.array([holding.timeline.peak_bytes for holding in self.holdings(scenario)])

    def fills(self, scenario: Scenario) -> Array:
        return self.needs(scenario) / np.maximum([card.free_bytes for card in self.cards], 1)

    def fits(self, scenario: Scenario) -> bool:
        return bool(self.fills(scenario).max() <= 1)

    def could_run(self, scenario: Scenario) -> bool:
        """If the allocator wastes nothing."""
        return bool((self.peaks(scenario) + CONTEXT_BYTES <= [card.free_bytes for card in self.cards]).all())

    def places(self) -> dict[str, int]:
        """Each module's GPU, by nvidia-smi's number."""
        modules, order = self.scenarios[0].context.structure.modules, self.scenarios[0].chain.order
        ranges = zip(self.cards, itertools.pairwise(self.bounds), strict=True)
        return {name: card.index for card, at in ranges for unit in order[slice(*at)] for name in modules[unit]}


def best_partition(scenarios: Sequence[Scenario], cards: Sequence[Device], keep_order: bool) -> Partition:
    """By the likeliest habit alone."""
    chain, best = scenarios[0].chain, None
    for lineup in _lineups(cards, len(chain.order) - chain.pinned + 1, keep_order):
        bounds = even_cuts(chain.fills(lineup))
        assert bounds is not None
        found = Partition(scenarios, lineup, bounds)
        if best is None or found.fills(scenarios[0]).max() < best.fills(scenarios[0]).max() * (1 - _WORTH_REORDERING):
            best = found
    assert best is not None
    return best


def hedge(partition: Partition) -> Partition:
    """Move the cuts so that the other habits fit too, and are as even as leaves the likeliest even."""
    likeliest, cards = partition.scenarios[0], partition.cards
    if len(cards) == 1:
        return partition
    fills = [likeliest.chain.fills(cards)]
    barred = [np.zeros_like(fill, dtype=bool) for fill in fills[0]]
    for scenario in partition.scenarios:
        if scenario.chain.order != likeliest.chain.order:
            continue
        own = scenario.chain.fills(cards)
        stricter = [before | (fill > 1) for before, fill in zip(barred, own, strict=True)]
        if best_cuts(np.where(stricter, np.inf, fills[0])):
            barred = stricter
            fills += [own] * (scenario is not likeliest)
    safest = even_cuts(list(np.where(barred, np.inf, fills[0])))
    assert safest is not None
    # Each habit's fills, as multiples of the best that its fullest GPU could be.
    shares = np.array([np.array(own) / _along(own, best_cuts(own)).max() for own in fills])
    fairest = even_cuts(list(np.where(barred, np.inf, shares.max(axis=0))), list(shares.min(axis=0)))
    assert fairest is not None
    hedged = replace(partition, bounds=fairest)
    # prepare_model_for_kbit_training turns recomputation on, so a script that recomputes may as well call it as not.
    toss_up = likeliest.choice.recompute and likeliest.may_upcast
    return hedged if toss_up or unevenness(hedged, likeliest) <= EVEN else replace(partition, bounds=safest)


def unevenness(partition: Partition, scenario: Scenario) -> float:
    shares = partition.peaks(scenario) / np.maximum([card.free_bytes for card in partition.cards], 1)
    return float(shares.max() / max(shares.min(), 1e-12))


def _along(costs: Sequence[Array], bounds: Sequence[int] | None) -> Array:
    return np.array([cost[at] for cost, at in zip(costs, itertools.pairwise(bounds or ()), strict=True)])


def _lineups(cards: Sequence[Device], most: int, keep_order: bool) -> Iterator[tuple[Device, ...]]:
    """All GPUs as they are numbered; then with the largest first or last, and without the smallest."""
    if keep_order:
        yield tuple(cards[:most])
        return
    by_room = sorted(cards, key=lambda card: -card.free_bytes)[:most]
    seen = set()
    for count in range(len(by_room), 0, -1):
        kept = by_room[:count]
        for lineup in ([card for card in cards if card in kept], kept, kept[::-1], [kept[0], *kept[:0:-1]]):
            if (rooms := tuple(card.free_bytes >> 28 for card in lineup)) not in seen:
                seen.add(rooms)
                yield tuple(lineup)
        if by_room[count - 1].free_bytes > by_room[0].free_bytes * (1 - _WORTH_REORDERING):
            return


def gain_of_a_launch(partition: Partition, scenario: Scenario) -> float:
    """Estimate how many times as fast DDP would be, in examples a second, with the same micro-batch on every GPU."""
    choice = replace(scenario.choice, devices=partition.cards)
    replicas = replica.estimate(
        scenario.context, replace(choice, parallel=Parallelism.over("ddp", len(choice.devices)))
    )
    if not replicas.fits:
        return 0.0
    chain = split.estimate_cuts(scenario.context, choice, scenario.chain, partition.bounds)
    gain = replicas.load.passes.sum() / replicas.seconds / (chain.load.passes.sum() / chain.seconds)
    return min(float(gain), len(partition.cards))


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
