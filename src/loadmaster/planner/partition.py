"""The cuts for a script: safe for whatever it may do that fits, and as even as those allow."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from loadmaster.config.devices import AMPERE, Device, Machine
from loadmaster.config.errors import LoadmasterError
from loadmaster.config.job import Job
from loadmaster.config.plan import Loop
from loadmaster.config.precision import Precision
from loadmaster.hardware.overhead import CONTEXT_BYTES
from loadmaster.integration.load_options import LoadOptions
from loadmaster.planner.cost.chain import Chain
from loadmaster.planner.cost.context import Choice, CostContext, Holding
from loadmaster.planner.cost.cuts import best_cuts, even_cuts
from loadmaster.planner.cost.profile import Array
from loadmaster.planner.profile.config import Script, TraceConfig
from loadmaster.planner.profile.measures import TracedMeasures
from loadmaster.planner.profile.profiler import Profiler
from loadmaster.planner.profile.workload import Workload

EVEN = 1.10  # The fullest GPU over the emptiest, up to which a split counts as even.
_WORTH_REORDERING = 0.02  # Of the fullest GPU's memory.


@dataclass(frozen=True, kw_only=True)
class MicroBatchSize:
    """Of one forward and backward pass."""

    length: int
    micro_batch: int
    recompute: str | int


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """One way in which the script may train, traced when it is first asked about."""

    load_options: LoadOptions
    job: Job
    script: Script
    size: MicroBatchSize
    machine: Machine
    replicated: bool  # Under DDP.
    returns_logits: bool  # The script loads the model itself, with accelerate's hooks.

    @cached_property
    def context(self) -> CostContext:
        source, size, script = self.load_options.source, self.size, self.script
        job = replace(self.job, max_length=size.length, batch_size=max(self.job.batch_size, size.micro_batch))
        oldest = min(card.capability or 0 for card in self.machine.devices)
        trace_config = TraceConfig(
            source=source,
            job=job,
            precision="fp16-mixed" if script.autocast == "float16" and script.weights == "float32" else "fp32",
            capability=AMPERE if oldest >= AMPERE else 7.0,
            stock=True,
            attention=self.load_options.attention,
            media=True,
            text_is_given=False,
            script=script,
        )
        workload = Workload.of_full_length(job, size.length, source.encoder_decoder, stock=True)
        beams = source.beams if workload.evaluated and source.encoder_decoder else 1
        measures = TracedMeasures(Profiler(trace_config), workload, [size.micro_batch], size.micro_batch, beams)
        precision = Precision(torch.float32, getattr(torch, script.autocast or "float32"))
        return CostContext(measures, self.machine, precision, Loop(stock=True))

    @cached_property
    def choice(self) -> Choice:
        blocks, recompute = self.context.structure.blocks, self.size.recompute
        return Choice(
            layout="ddp" if self.replicated else "split",
            devices=self.machine.devices,
            tokens=self.size.micro_batch * self.context.measures.width,
            recompute=min(recompute, blocks) if isinstance(recompute, int) else blocks * (recompute == "all"),
        )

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
    toss_up = likeliest.choice.recompute and likeliest.load_options.bits and likeliest.load_options.upcast is None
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
