"""The cuts for a script: safe for whatever it may do that fits, and as even as those allow."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from loadmaster.integration.load_options import Wishes
from loadmaster.config.errors import LoadmasterError
from loadmaster.config.devices import AMPERE, Device, Machine
from loadmaster.hardware.overhead import CONTEXT_BYTES
from loadmaster.config.job import Job
from loadmaster.planner.cost.chain import Chain
from loadmaster.planner.cost.cuts import best_cuts, even_cuts
from loadmaster.planner.cost.profile import Array
from loadmaster.planner.cost.context import Choice, Holding, Setting
from loadmaster.config.precision import Precision
from loadmaster.planner.profile.measures import TracedMeasures
from loadmaster.planner.profile.profiler import Profiler
from loadmaster.planner.profile.config import Script, Subject
from loadmaster.planner.profile.workload import Workload
from loadmaster.config.plan import Loop

EVEN = 1.10  # The fullest card over the emptiest, up to which a split counts as even.
_WORTH_REORDERING = 0.02  # Of the fullest card's memory.


@dataclass(frozen=True, kw_only=True)
class Size:
    """Of one forward and backward pass."""

    length: int
    micro_batch: int
    recompute: str | int


@dataclass(frozen=True, kw_only=True)
class Habit:
    """One way in which the script may train, traced when it is first asked about."""

    wishes: Wishes
    job: Job
    script: Script
    size: Size
    machine: Machine
    replicated: bool  # Under DDP.
    returns_logits: bool  # The script loads the model itself, with accelerate's hooks.

    @cached_property
    def setting(self) -> Setting:
        source, size, script = self.wishes.source, self.size, self.script
        job = replace(self.job, max_length=size.length, batch_size=max(self.job.batch_size, size.micro_batch))
        oldest = min(card.capability or 0 for card in self.machine.devices)
        subject = Subject(
            source=source,
            job=job,
            precision="fp16-mixed" if script.autocast == "float16" and script.weights == "float32" else "fp32",
            capability=AMPERE if oldest >= AMPERE else 7.0,
            stock=True,
            attention=self.wishes.attention,
            media=True,
            text_is_given=False,
            script=script,
        )
        workload = Workload.of_full_length(job, size.length, source.encoder_decoder, stock=True)
        beams = source.beams if workload.evaluated and source.encoder_decoder else 1
        measures = TracedMeasures(Profiler(subject), workload, [size.micro_batch], size.micro_batch, beams)
        precision = Precision(torch.float32, getattr(torch, script.autocast or "float32"))
        return Setting(measures, self.machine, precision, Loop(stock=True))

    @cached_property
    def choice(self) -> Choice:
        blocks, recompute = self.setting.structure.blocks, self.size.recompute
        return Choice(
            layout="ddp" if self.replicated else "split",
            devices=self.machine.devices,
            tokens=self.size.micro_batch * self.setting.measures.width,
            recompute=min(recompute, blocks) if isinstance(recompute, int) else blocks * (recompute == "all"),
        )

    @cached_property
    def chain(self) -> Chain:
        return Chain(self.setting, self.choice, self.returns_logits)

    def can_be_traced(self) -> bool:
        try:
            return bool(self.chain)
        except LoadmasterError:
            return False


@dataclass(frozen=True)
class Arrangement:
    habits: Sequence[Habit]  # The likeliest first.
    cards: tuple[Device, ...]  # In the order of the forward pass.
    bounds: Sequence[int]

    def holdings(self, habit: Habit) -> list[Holding]:
        return habit.chain.holdings(self.cards, self.bounds)

    def needs(self, habit: Habit) -> Array:
        """Bytes on each card, with the allocator's slack and the margin."""
        return habit.chain.footprint.needed(self.peaks(habit))

    def peaks(self, habit: Habit) -> Array:
        return np.array([holding.timeline.peak_bytes for holding in self.holdings(habit)])

    def fills(self, habit: Habit) -> Array:
        return self.needs(habit) / np.maximum([card.free_bytes for card in self.cards], 1)

    def fits(self, habit: Habit) -> bool:
        return bool(self.fills(habit).max() <= 1)

    def could_run(self, habit: Habit) -> bool:
        """If the allocator wastes nothing."""
        return bool((self.peaks(habit) + CONTEXT_BYTES <= [card.free_bytes for card in self.cards]).all())

    def places(self) -> dict[str, int]:
        """Each module's card, by nvidia-smi's number."""
        modules, order = self.habits[0].setting.structure.modules, self.habits[0].chain.order
        ranges = zip(self.cards, itertools.pairwise(self.bounds), strict=True)
        return {name: card.index for card, at in ranges for unit in order[slice(*at)] for name in modules[unit]}


def arrange(habits: Sequence[Habit], cards: Sequence[Device], keep_order: bool) -> Arrangement:
    """By the likeliest habit alone."""
    chain, best = habits[0].chain, None
    for lineup in _lineups(cards, len(chain.order) - chain.pinned + 1, keep_order):
        bounds = even_cuts(chain.fills(lineup))
        assert bounds is not None
        found = Arrangement(habits, lineup, bounds)
        if best is None or found.fills(habits[0]).max() < best.fills(habits[0]).max() * (1 - _WORTH_REORDERING):
            best = found
    assert best is not None
    return best


def hedge(arrangement: Arrangement) -> Arrangement:
    """Move the cuts so that the other habits fit too, and are as even as leaves the likeliest even."""
    likeliest, cards = arrangement.habits[0], arrangement.cards
    if len(cards) == 1:
        return arrangement
    fills = [likeliest.chain.fills(cards)]
    barred = [np.zeros_like(fill, dtype=bool) for fill in fills[0]]
    for habit in arrangement.habits:
        if habit.chain.order != likeliest.chain.order:
            continue
        own = habit.chain.fills(cards)
        stricter = [before | (fill > 1) for before, fill in zip(barred, own, strict=True)]
        if best_cuts(np.where(stricter, np.inf, fills[0])):
            barred = stricter
            fills += [own] * (habit is not likeliest)
    safest = even_cuts(list(np.where(barred, np.inf, fills[0])))
    assert safest is not None
    # Each habit's fills, as multiples of the best that its fullest card could be.
    shares = np.array([np.array(own) / _along(own, best_cuts(own)).max() for own in fills])
    fairest = even_cuts(list(np.where(barred, np.inf, shares.max(axis=0))), list(shares.min(axis=0)))
    assert fairest is not None
    hedged = replace(arrangement, bounds=fairest)
    # prepare_model_for_kbit_training turns recomputation on, so a script that recomputes may as well call it as not.
    toss_up = likeliest.choice.recompute and likeliest.wishes.bits and likeliest.wishes.upcast is None
    return hedged if toss_up or unevenness(hedged, likeliest) <= EVEN else replace(arrangement, bounds=safest)


def unevenness(arrangement: Arrangement, habit: Habit) -> float:
    shares = arrangement.peaks(habit) / np.maximum([card.free_bytes for card in arrangement.cards], 1)
    return float(shares.max() / max(shares.min(), 1e-12))


def _along(costs: Sequence[Array], bounds: Sequence[int] | None) -> Array:
    return np.array([cost[at] for cost, at in zip(costs, itertools.pairwise(bounds or ()), strict=True)])


def _lineups(cards: Sequence[Device], most: int, keep_order: bool) -> Iterator[tuple[Device, ...]]:
    """All cards as they are numbered; then with the largest first or last, and without the smallest."""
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
