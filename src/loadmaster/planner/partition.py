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
from loadmaster.kernels.registry import checkpointed_blocks
from loadmaster.planner.cost import fsdp, replica, split
from loadmaster.planner.cost.context import Choice, CostContext, Holding
from loadmaster.planner.cost.cuts import best_cuts, dearest, even_cuts
from loadmaster.planner.cost.profile import Array
from loadmaster.planner.cost.split import Chain
from loadmaster.planner.planner import Planner, PlanRequest
from loadmaster.planner.profile.config import Script

EVEN = 1.10  # The fullest GPU over the emptiest, up to which a split counts as even.
_WORTH_REORDERING = 0.02  # Of the fullest GPU's memory.


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """One way in which the script may train, traced when it is first asked about."""

    request: PlanRequest  # Its job has the length, and its overrides the micro-batch and the checkpointing.
    script: Script
    bits: int | None  # Of its weights, if they are quantized.
    replicated: bool  # Under DDP.
    returns_logits: bool  # The script loads the model itself, with accelerate's hooks.
    may_upcast: bool  # Its model is quantized, and it has not said whether it calls prepare_model_for_kbit_training.

    @cached_property
    def context(self) -> CostContext:
        return Planner(self.request).context()

    @cached_property
    def choice(self) -> Choice:
        overrides = self.request.overrides
        recompute = checkpointed_blocks(overrides.recompute or 0, self.context.structure.blocks)
        tokens = (overrides.micro_batch or 1) * self.context.measures.width
        parallel = Parallelism("ddp" if self.replicated else "split")
        return Choice(parallel, self.request.machine.devices, tokens, recompute)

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
    gpus: tuple[Device, ...]  # In the order of the forward pass.
    bounds: Sequence[int]

    def holdings(self, scenario: Scenario) -> list[Holding]:
        return scenario.chain.holdings(self.gpus, self.bounds)

    def needs(self, scenario: Scenario) -> Array:
        """Estimate the bytes on each GPU, with the allocator's slack and the margin."""
        return scenario.chain.footprint.needed(self.peaks(scenario))

    def peaks(self, scenario: Scenario) -> Array:
        return np.array([holding.timeline.peak_bytes for holding in self.holdings(scenario)])

    def fills(self, scenario: Scenario) -> Array:
        return self.needs(scenario) / np.maximum([gpu.free_bytes for gpu in self.gpus], 1)

    def fits(self, scenario: Scenario) -> bool:
        return bool(self.fills(scenario).max() <= 1)

    def could_run(self, scenario: Scenario) -> bool:
        """Say whether it would fit if the allocator wasted nothing."""
        return bool((self.peaks(scenario) + CONTEXT_BYTES <= [gpu.free_bytes for gpu in self.gpus]).all())

    def places(self) -> dict[str, int]:
        """Return each module's GPU, by nvidia-smi's number."""
        modules, order = self.scenarios[0].context.structure.modules, self.scenarios[0].chain.order
        ranges = zip(self.gpus, itertools.pairwise(self.bounds), strict=True)
        return {name: gpu.index for gpu, at in ranges for unit in order[slice(*at)] for name in modules[unit]}


def best_partition(scenarios: Sequence[Scenario], gpus: Sequence[Device], keep_order: bool) -> Partition:
    """Find the most even partition for the likeliest scenario alone."""
    chain, best = scenarios[0].chain, None
    for lineup in _lineups(gpus, len(chain.order) - chain.pinned + 1, keep_order):
        bounds = even_cuts(chain.fills(lineup))
        assert bounds is not None
        found = Partition(scenarios, lineup, bounds)
        if best is None or found.fills(scenarios[0]).max() < best.fills(scenarios[0]).max() * (1 - _WORTH_REORDERING):
            best = found
    assert best is not None
    return best


def hedge(partition: Partition) -> Partition:
    """Move the cuts so that the other scenarios fit too, and are as even as leaves the likeliest even."""
    likeliest, gpus = partition.scenarios[0], partition.gpus
    if len(gpus) == 1:
        return partition
    fills = [likeliest.chain.fills(gpus)]
    barred = [np.zeros_like(fill, dtype=bool) for fill in fills[0]]
    for scenario in partition.scenarios:
        if scenario.chain.order != likeliest.chain.order:
            continue
        own = scenario.chain.fills(gpus)
        stricter = [before | (fill > 1) for before, fill in zip(barred, own, strict=True)]
        if best_cuts(np.where(stricter, np.inf, fills[0])):
            barred = stricter
            fills += [] if scenario is likeliest else [own]
    safest = even_cuts(list(np.where(barred, np.inf, fills[0])))
    assert safest is not None
    # Each scenario's fills, as multiples of the best that its fullest GPU could be.
    shares = np.array([np.array(own) / dearest(own, best_cuts(own) or ()) for own in fills])
    fairest = even_cuts(list(np.where(barred, np.inf, shares.max(axis=0))), list(shares.min(axis=0)))
    assert fairest is not None
    hedged = replace(partition, bounds=fairest)
    # prepare_model_for_kbit_training turns gradient checkpointing on, so a script that has it on may well call it.
    toss_up = likeliest.choice.recompute and likeliest.may_upcast
    return hedged if toss_up or unevenness(hedged, likeliest) <= EVEN else replace(partition, bounds=safest)


def unevenness(partition: Partition, scenario: Scenario) -> float:
    shares = partition.peaks(scenario) / np.maximum([gpu.free_bytes for gpu in partition.gpus], 1)
    return float(shares.max() / max(shares.min(), 1e-12))


def _lineups(gpus: Sequence[Device], max_gpus: int, keep_order: bool) -> Iterator[tuple[Device, ...]]:
    """Yield all GPUs as they are numbered; then with the largest first or last, and without the smallest."""
    if keep_order:
        yield tuple(gpus[:max_gpus])
        return
    by_room = sorted(gpus, key=lambda gpu: -gpu.free_bytes)[:max_gpus]
    seen = set()
    for count in range(len(by_room), 0, -1):
        kept = by_room[:count]
        for lineup in ([gpu for gpu in gpus if gpu in kept], kept, kept[::-1], [kept[0], *kept[:0:-1]]):
            if (rooms := tuple(gpu.free_bytes >> 28 for gpu in lineup)) not in seen:
                seen.add(rooms)
                yield tuple(lineup)
        if by_room[count - 1].free_bytes > by_room[0].free_bytes * (1 - _WORTH_REORDERING):
            return


def gain_of_a_launch(partition: Partition, scenario: Scenario) -> float:
    """Estimate how many times as fast DDP would be, in examples a second, with the same micro-batch on every GPU."""
    choice = replace(scenario.choice, devices=partition.gpus)
    ddp = Parallelism.over("ddp", len(choice.devices))
    replicas = replica.estimate(scenario.context, replace(choice, parallel=ddp))
    if not replicas.fits:
        return 0.0
    chain = split.estimate_cuts(scenario.context, choice, scenario.chain, partition.bounds)
    gain = replicas.load.passes.sum() / replicas.seconds / (chain.load.passes.sum() / chain.seconds)
    return min(float(gain), len(partition.gpus))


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
    """Give each GPU's fill for each range under the neediest scenario, or infinity where that does not fit."""
    fills = np.max([scenario.chain.fills(lineup) for scenario in scenarios], axis=0)
    return list(np.where(fills <= 1, fills, np.inf))


def _any_fit(fills: Sequence[Array]) -> list[Array]:
    return [np.where(np.isfinite(fill), 0.0, np.inf) for fill in fills]


def _sequential(even: Partition, scenarios: Sequence[Scenario], gpus: Sequence[Device]) -> Iterator[Partition]:
    """Yield the fewest GPUs in their order, each as full as lets the rest fit. Then skip those that `even` does."""
    for candidates in (gpus, [gpu for gpu in gpus if gpu in even.gpus]):
        for count in range(1, len(candidates) + 1):
            costs = _any_fit(_fills(scenarios, candidates[:count]))
            ends = np.arange(len(costs[0]))
            for place in range(count):
                if not (bounds := best_cuts([*costs[:place], costs[place] + ends[::-1], *costs[place + 1 :]])):
                    break
                costs[place] = np.where(ends == bounds[place + 1], costs[place], np.inf)
            if bounds:
                yield replace(even, gpus=tuple(candidates[:count]), bounds=bounds)


def _low_0(even: Partition, scenarios: Sequence[Scenario], gpus: Sequence[Device], gpu_0: int | None) -> Partition:
    """Leave GPU 0 empty if the others suffice. Else give it the least that it must take, and even out the rest."""
    first = next((gpu for gpu in even.gpus if gpu.index == gpu_0), None)
    if first is None or len(gpus) == 1:
        return even
    without = hedge(best_partition(even.scenarios, [gpu for gpu in gpus if gpu != first], keep_order=False))
    if all(map(without.fits, scenarios)):
        return without
    others, found = [gpu for gpu in even.gpus if gpu != first], []
    for place in range(len(others) + 1):
        lineup = (*others[:place], first, *others[place:])
        fills = _fills(scenarios, lineup)
        free = _any_fit(fills)
        if lightest := best_cuts([*free[:place], fills[place], *free[place + 1 :]]):
            min_fill = fills[place][lightest[place], lightest[place + 1]]
            fills[place] = np.where(fills[place] <= min_fill, 0.0, np.inf)
            found.append((min_fill, replace(even, gpus=lineup, bounds=best_cuts(fills) or lightest)))
    return min(found, key=lambda each: each[0])[1]
