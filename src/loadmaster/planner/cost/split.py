"""The cost of a device map. One micro-batch passes through all devices in turn, so the cuts even out the peaks."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from loadmaster.config.devices import Device
from loadmaster.config.parallelism import Parallelism
from loadmaster.config.plan import MAX_STAGES
from loadmaster.planner.cost import speed
from loadmaster.planner.cost.context import Choice, CostContext, Estimate, Holding
from loadmaster.planner.cost.cuts import backward_peaks, even_cuts, forward_peaks, range_sums
from loadmaster.planner.cost.memory import Resting, Timeline, after, moments
from loadmaster.planner.cost.profile import Array


class Chain:
    """The memory of every range of places in `order`, whose first `pinned` units stay on the first device.

    With `returns_logits`, accelerate's hook copies the logits to the first device after every pass.
    """

    def __init__(self, context: CostContext, choice: Choice, returns_logits: bool) -> None:
        self._structure = structure = context.structure
        self.load = load = context.measures.load([1.0], choice.tokens)
        self._one = one = context.measures.memory(load.worst_size, choice.recompute, cast=False)
        self.footprint = context.footprint(choice, one)
        self._evaluation_bytes = context.measures.evaluation_bytes(load.worst_size)
        # One process has one copy of a tied weight, so every unit that uses one stays with it.
        tied = sorted({0, *(unit for tie in structure.ties for unit in tie.units)})
        self.order = tied + [unit for unit in range(len(one.kept)) if unit not in tied]
        self.pinned = len(tied)
        self._buckets = choice.parallel.ddp  # A stock loop holds its gradients again in those.
        self._head = len(one.kept) - 1
        # Under autocast, accelerate then makes an fp32 copy of them too.
        copies = 3 if context.compute_itemsize != context.trainable_itemsize else 1
        self._returned = float(one.output[-1]) * copies if returns_logits and self._head not in tied else 0.0

        # A cache dies while the head runs, but frees room on the devices of its blocks.
        self._waiting = one.kept - one.dropped
        self._waiting[-1] += one.dropped.sum()
        self._accumulating = load.max_passes > 1
        self._made = one.gradients * (not self._accumulating)
        self._backward_peak = one.backward_peak if self._accumulating else one.fresh_peak

    def fills(self, devices: Sequence[Device]) -> list[Array]:
        """Return, by device, the share of its free memory that it needs for the places from i up to j, at [i, j]."""
        later = self._later_peaks()
        first = np.full_like(later, np.inf)
        first[0, self.pinned :] = [self.timeline(0, end).peak_bytes for end in range(self.pinned, len(later))]
        needs = self.footprint.needed(first), self.footprint.needed(later)
        return [needs[place > 0] / max(device.free_bytes, 1) for place, device in enumerate(devices)]

    def holdings(self, devices: Sequence[Device], bounds: Sequence[int]) -> list[Holding]:
        ranges = zip(devices, itertools.pairwise(bounds), strict=True)
        return [Holding([device], self.timeline(*at), self.order[slice(*at)]) for device, at in ranges]

    def timeline(self, first: int, end: int) -> Timeline:
        one, structure, units = self._one, self._structure, np.sort(self.order[first:end])
        weights, gradients, optimizer = (float(each[units].sum()) for each in self._held())
        arriving, returning = self._crossing()[[first, end]]
        kept = one.kept[units]
        forward = arriving + np.cumsum(kept) - kept + one.forward_peak[units]
        backward = arriving + returning + self._waiting[units].sum() + after(one.change[units])
        backward += self._backward_peak[units]
        is_head = units == self._head
        below_head = arriving + self._waiting[units[~is_head]].sum()
        held = {"weights": weights, "optimizer": optimizer}
        earlier = gradients * self._accumulating

        def pass_of(phase: str, level: Array, gradient_bytes: Array | float) -> Timeline:
            logits = np.maximum(level - max(below_head, 0), 0) * is_head
            return moments(phase, activations=level - logits, logits=logits, gradients=gradient_bytes, **held)

        step = [pass_of("forward", forward, earlier)]
        if first == 0 and self._returned:
            step += [moments("forward", activations=kept.sum(), logits=self._returned, gradients=earlier, **held)]
        undoing = pass_of("backward", backward, earlier + after(self._made[units]))
        updating = optimizer + structure.update.scratch(gradients)
        step += [
            Timeline(undoing.phases, undoing.table[:, ::-1]),
            moments("optimizer", weights=weights, gradients=gradients, optimizer=updating),
        ]
        resting = Resting(**held, staging=structure.staging_bytes, paged=structure.update.paged)
        return resting.around(step, self._evaluation_bytes * ((end - first) / len(self.order)))

    def _later_peaks(self) -> Array:
        """Compute the peak of `timeline` for every range past the pinned units at once."""
        one, order = self._one, self.order
        weights, gradients, optimizer = (range_sums(each[order]) for each in self._held())
        crossing = self._crossing()
        forward = forward_peaks(one.kept[order], one.forward_peak[order])
        backward = range_sums(self._waiting[order])
        backward += backward_peaks((one.change + self._made)[order], self._backward_peak[order])
        passing = crossing[:, None] + np.maximum(forward, backward + crossing[None, :]) + gradients * self._accumulating
        updating = gradients + self._structure.update.scratch(np.maximum(gradients, 0))
        evaluating = self._evaluation_bytes * (range_sums(np.ones(len(order))) / len(order))
        resting = np.maximum(evaluating, self._structure.staging_bytes)
        return weights + optimizer + np.maximum(np.maximum(passing, updating), resting)

    def _held(self) -> tuple[Array, Array, Array]:
        weights = self._structure.weights
        buckets = weights.trainable_bytes if self._buckets else 0.0
        return weights.weight_bytes + buckets, weights.trainable_bytes, weights.state_bytes

    def _crossing(self) -> Array:
        """Return the bytes that arrive at each bound going forward. As many come back as their gradient."""
        senders = [0 if unit == self._head else unit for unit in self.order]  # A pinned head's logits stay home.
        return np.concatenate([[0.0], self._one.output[senders][:-1], [0.0]])


def choices(layout: str, context: CostContext, devices: tuple[Device, ...]) -> Iterator[Choice]:
    devices = tuple(device for device in devices if device.node == 0)
    devices = devices[: min(MAX_STAGES, context.structure.blocks)]
    if len(devices) > 1:
        yield Choice(Parallelism.over(layout, len(devices)), devices)


def estimate(context: CostContext, choice: Choice) -> Estimate:
    chain = Chain(context, choice, returns_logits=not context.loop.model.optimized)
    bounds = _saved_bounds(context, chain, len(choice.devices)) or even_cuts(chain.fills(choice.devices))
    assert bounds is not None
    return estimate_cuts(context, choice, chain, bounds)


def estimate_cuts(context: CostContext, choice: Choice, chain: Chain, bounds: Sequence[int]) -> Estimate:
    typical = context.measures.work(float(chain.load.size.mean()), choice.recompute, cast=False)
    work, bandwidth = typical.forward_work + typical.backward_work, context.machine.bandwidth(choice.devices)
    seconds, update = 0.0, 0.0
    for device, at in zip(choice.devices, itertools.pairwise(bounds), strict=True):
        units = chain.order[slice(*at)]
        seconds += speed.unit_seconds(work, device, context.loop.tf32)[units].sum()
        seconds += 2 * typical.output[units[-1]] / bandwidth
        trainable_bytes = float(context.structure.weights.trainable_bytes[units].sum())
        update = max(update, speed.update_seconds(context, trainable_bytes, [device]))
    return Estimate(
        choice=choice,
        seconds=float(chain.load.passes.mean() * seconds) + update,
        holdings=chain.holdings(choice.devices, bounds),
        footprint=chain.footprint,
        load=chain.load,
    )


def _saved_bounds(context: CostContext, chain: Chain, count: int) -> list[int] | None:
    """Return those of the plan that is replayed, if it placed these very modules on as many devices."""
    saved, modules = (context.saved and context.saved.device_map) or {}, context.structure.modules
    if saved.keys() != {name for names in modules for name in names}:
        return None
    starts: dict[int, int] = {}
    for place, unit in enumerate(chain.order):
        for name in modules[unit]:
            starts.setdefault(saved[name], place)
    return [0, *list(starts.values())[1:], len(chain.order)] if list(starts) == list(range(count)) else None
