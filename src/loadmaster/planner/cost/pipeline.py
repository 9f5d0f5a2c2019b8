"""The cost of a pipeline: consecutive units on each stage, which may be replicated and sharded.

The schedule is one forward, one backward, so a stage holds as many micro-batches as there are stages from it on.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from loadmaster.config.devices import Device
from loadmaster.config.parallelism import Parallelism
from loadmaster.config.plan import MAX_STAGES, Overrides
from loadmaster.planner.cost import speed
from loadmaster.planner.cost.context import Choice, CostContext, Estimate, Holding
from loadmaster.planner.cost.cuts import backward_peaks, best_cuts, forward_peaks, range_maxima, range_sums
from loadmaster.planner.cost.fsdp import SCALES_SHARE
from loadmaster.planner.cost.memory import Resting, Timeline, moments
from loadmaster.planner.cost.profile import Array, Pass, Structure


class Stages:
    """The memory of every possible stage, by [first, end]. A stage holds its own copy of a tied weight it uses."""

    def __init__(self, structure: Structure, one: Pass, parallel: Parallelism) -> None:
        self._structure = structure
        weights, units = structure.weights, np.arange(len(one.kept))
        held = [weights.weight_bytes, weights.trainable_bytes, weights.state_bytes]
        own_share = np.where(structure.is_block, 1 / parallel.shard, 1.0)  # Only blocks are sharded.
        self._weights, self.gradients, self._optimizer = (range_sums(each * own_share) for each in held)
        change, backward_peak = one.change.copy(), one.backward_peak.copy()
        for tie in structure.ties:
            uses, owns = (
                range_sums(np.isin(units, each).astype(np.float64)) > 0 for each in (tie.units, tie.units[:1])
            )
            copy = uses & ~owns
            self._weights += copy * tie.weights.weight_bytes
            self.gradients += copy * tie.weights.trainable_bytes
            self._optimizer += copy * tie.weights.state_bytes
            if len(tie.units) == 2:  # In the trace, the head's gradient waited to be added to the embedding's.
                backward_peak[tie.units[0]] -= tie.weights.trainable_bytes
                change[tie.units[1]] -= tie.weights.trainable_bytes
        self._kept = range_sums(one.kept)
        self._below_head = self._kept[:, -2]
        self._top = np.maximum(
            forward_peaks(one.kept, one.forward_peak), self._kept + backward_peaks(change, backward_peak)
        )
        self._scratch = structure.update.scratch(np.maximum(self.gradients, 0))
        # What arrives is kept beside its copy, and what leaves until its gradient is back. So is an encoder's output.
        crossing = np.concatenate([[0.0], one.output[:-1], [0.0]]) * (1 + structure.batching.encoder_decoder)
        self._crossing = 2 * crossing[:, None] + crossing[None, :]
        # Until a first pass shows which it uses, a stage has every weight outside the blocks, and a whole adapter.
        own = (weights.frozen_bytes if structure.is_adapted else weights.weight_bytes) * structure.is_block
        self._loading = range_sums(own * own_share) + (weights.weight_bytes - own).sum() + structure.staging_bytes
        if parallel.sharded:
            self._add_fsdp_buffers(parallel.reshard_after_forward)

    def _add_fsdp_buffers(self, reshards: bool) -> None:
        """Add a bound on what FSDP2 holds beside the shards: gathered blocks, and a block's gradients on their way."""
        structure, weights = self._structure, self._structure.weights
        blocks, gradients = weights.weight_bytes * structure.is_block, weights.trainable_bytes * structure.is_block
        gathered = range_maxima(blocks) if reshards else range_sums(blocks)
        self._weights += gathered + 2 * range_maxima(blocks) + SCALES_SHARE * structure.quantized * range_sums(blocks)
        self.gradients += 3 * range_maxima(gradients)
        self._loading += 2 * range_maxima(blocks)
        self.exchanged = range_sums(gradients + 2 * blocks * reshards)  # For each micro-batch.

    def peaks(self, in_flight: int) -> Array:
        """Estimate every range's peak, with the activations of `in_flight` micro-batches at once."""
        passing = (in_flight - 1) * self._kept + self._top + in_flight * self._crossing
        held = self._weights + self.gradients + self._optimizer
        return np.maximum(held + np.maximum(passing, self._scratch), self._loading)

    def timeline(self, first: int, end: int, in_flight: int, evaluation_bytes: float) -> Timeline:
        at = first, end
        held = {"weights": self._weights[at], "gradients": self.gradients[at], "optimizer": self._optimizer[at]}
        filling = (self._kept[at] + self._crossing[at]) * np.arange(in_flight)
        top = filling[-1] + self._crossing[at] + self._top[at]
        logits = max(self._top[at] - self._below_head[first], 0) if end == len(self._kept) - 1 else 0.0
        step = [
            moments("load", weights=self._loading[at]),
            moments("forward", activations=filling, **held),
            moments("backward", activations=top - logits, logits=logits, **held),
            moments("optimizer", **held | {"optimizer": held["optimizer"] + self._scratch[at]}),
        ]
        resting = Resting(
            weights=held["weights"], optimizer=held["optimizer"], staging=0, paged=self._structure.update.paged
        )
        return resting.around(step, evaluation_bytes)


def choices(layout: str, context: CostContext, devices: tuple[Device, ...], overrides: Overrides) -> Iterator[Choice]:
    unlike = len({device.name for device in devices}) > 1
    for stages in range(2, min(len(devices), MAX_STAGES, context.structure.blocks) + 1):
        replicas = (overrides.replicas or 1) if Parallelism(layout).sharded else len(devices) // stages
        if len(devices) % (stages * replicas) or overrides.pipeline_parallel not in {None, stages}:
            continue
        parallel = Parallelism.over(layout, len(devices), pipeline=stages, replicate=replicas)
        yield Choice(parallel, devices)
        if unlike and not context.saved:  # Early stages hold more micro-batches, and the last holds the head.
            yield Choice(parallel, devices[::-1])


def estimate(context: CostContext, choice: Choice) -> Estimate:
    parallel, count, replicas = choice.parallel, choice.parallel.pipeline, choice.parallel.data_ranks
    by_stage = np.arange(len(choice.devices)).reshape(-1, count, parallel.shard).swapaxes(0, 1).reshape(count, -1)
    members = [[choice.devices[rank] for rank in ranks] for ranks in by_stage]
    load = context.measures.load([1 / replicas] * replicas, choice.tokens)
    one = context.measures.memory(load.worst_size, choice.recompute, cast=False)
    typical = context.measures.work(float(load.size.max(axis=1).mean()), choice.recompute, cast=False)
    stages = Stages(context.structure, one, parallel)
    footprint = context.footprint(choice, one)
    in_flight = [min(load.max_passes, count - stage) for stage in range(count)]
    # A stage ends with a block, or with the model.
    uncuttable = np.where(np.concatenate([[False], context.structure.is_block[:-1], [True]]), 0.0, np.inf)
    rooms = [min(device.free_bytes for device in each) for each in members]

    bandwidth = context.machine.bandwidth(choice.devices[: count * parallel.shard])
    sent = np.concatenate([[0.0], typical.output[:-1], [0.0]]) / bandwidth
    slowest: list[Device] = [min(each, key=lambda device: device.rates.half_tflops) for each in members]
    work = typical.forward_work + typical.backward_work
    by_name = {
        device.name: range_sums(speed.unit_seconds(work, device, context.loop.tf32)) + sent[:, None] + sent[None, :]
        for device in {device.name: device for device in slowest}.values()
    }
    seconds = [by_name[device.name] for device in slowest]
    if parallel.shard > 1:
        exchange = speed.ring_seconds(1, parallel.shard, bandwidth, calls=0) * stages.exchanged
        seconds = [speed.overlapped(each, exchange) for each in seconds]
    needs = {flying: footprint.needed(stages.peaks(flying)) + uncuttable for flying in set(in_flight)}

    # The fastest cuts that fit, or else those that miss by least.
    fitting = (np.where(needs[in_flight[stage]] <= rooms[stage], seconds[stage], np.inf) for stage in range(count))
    bounds = _saved_bounds(context, count) or best_cuts(fitting)
    bounds = bounds or best_cuts(needs[in_flight[stage]] - rooms[stage] for stage in range(count))
    assert bounds is not None
    ranges = list(itertools.pairwise(bounds))
    times = [float(seconds[stage][at]) for stage, at in enumerate(ranges)]
    gradient_bytes = max(float(stages.gradients[at]) for at in ranges)
    tied_bytes = sum(float(tie.weights.trainable_bytes) for tie in context.structure.ties)
    reduction = 2 * speed.ring_seconds(gradient_bytes, parallel.replicate, context.machine.bandwidth(members[0]))
    finish = reduction + tied_bytes / bandwidth + speed.update_seconds(context, gradient_bytes, slowest)
    evaluation = context.measures.evaluation_bytes(load.worst_size) / count
    holdings = [
        Holding(members[stage], stages.timeline(*at, in_flight[stage], evaluation), range(*at))
        for stage, at in enumerate(ranges)
    ]
    return Estimate(
        choice=choice,
        seconds=sum(times) + (float(load.passes.max(axis=1).mean()) - 1) * max(times) + finish,
        holdings=holdings,
        footprint=footprint,
        slowest_stage_seconds=max(times),
        load=load,
        shares=[1 / replicas] * replicas,
    )


def _saved_bounds(context: CostContext, count: int) -> list[int] | None:
    """Return those of the plan that is replayed, if it cut these very blocks."""
    structure, stages = context.structure, (context.saved and context.saved.stages) or {}
    blocks = {structure.names[unit]: int(unit) for unit in np.flatnonzero(structure.is_block)}
    if blocks.keys() != stages.keys():
        return None
    ends = {stages[name]: unit + 1 for name, unit in blocks.items()}
    inner = [ends.get(stage) for stage in range(count - 1)]
    return None if None in inner else [0, *filter(None, inner), len(structure.names)]
