"""The exact peak of `train` on given data: each rank's heaviest real micro-batches, traced."""

import copy
from dataclasses import replace
from typing import Any

from loadmaster.data.batching.feed import count_steps, order_steps
from loadmaster.data.store import Indices
from loadmaster.planner import cost
from loadmaster.planner.cost.context import CostContext, Estimate, Holding
from loadmaster.planner.cost.replica import replica_timeline
from loadmaster.planner.profile.batches import lengths_of
from loadmaster.planner.profile.profiler import TracedMeasures
from loadmaster.planner.profile.workload import tokens_run

# In a longer run some micro-batch is all but full, so the bound for a full one stands.
_MAX_EXAMPLES = 50_000
_MAX_RANKS = 8


def sharpen(context: CostContext, measures: TracedMeasures, estimate: Estimate) -> Estimate:
    workload, choice = measures.workload, estimate.choice
    examples = workload.examples
    if examples is None or workload.whole_micro_batches or len(choice.devices) > _MAX_RANKS:
        return estimate
    replicated = choice.parallel.holds_whole_model and not choice.parallel.device_mapped
    if not replicated and examples.media_sizes.any():  # A micro-batch with no image has other units.
        return estimate
    if count_steps(examples.split.examples, workload.job) * workload.batch_size > _MAX_EXAMPLES:
        return estimate
    feed = workload.feed(measures.batching, estimate.shares, choice.tokens)
    # By rank, and by whether it is in the first step and whether gradients wait: these differ in what is held.
    groups: list[dict[tuple[bool, bool], list[Indices]]] = [{} for _ in estimate.shares]
    max_passes = 1
    for step in order_steps(examples.bounds, workload.job):
        for rank, own in enumerate(feed.divide(step.indices)):
            max_passes = max(max_passes, len(own))
            for place, group in enumerate(own or [feed.stand_in(step.indices)]):
                groups[rank].setdefault((step.number == 1, place > 0), []).append(group)

    full = measures.memory(1, choice.recompute, cast=False)
    token_bytes = full.kept[:-1].sum() / (workload.longest.inputs + workload.longest.labels * workload.encoder_decoder)
    label_bytes = full.forward_peak[-1] / min(workload.longest.labelled, context.structure.chunk_rows)
    max_label_bytes = measures.memory(estimate.load.worst_size, choice.recompute, cast=False).forward_peak[-1]

    # The largest image or clip is taken to weigh as much again as the longest text.
    media_bytes = token_bytes * workload.longest.inputs / max(int(examples.media_sizes.max()), 1)

    def guess_bytes(group: Indices) -> float:
        """Guess a micro-batch's bytes from a longest example's for a token and a label, to pick what to trace."""
        labelled = min(examples.labelled[group].sum() * label_bytes, max_label_bytes)
        return float(tokens_run(feed, group) * token_bytes + examples.media_sizes[group].sum() * media_bytes + labelled)

    if not replicated:  # Their ranks meet in every micro-batch, so the heaviest of all is planned for.
        heaviest = max((group for by_state in groups for each in by_state.values() for group in each), key=guess_bytes)
        lengths = lengths_of(examples, heaviest)
        fixed: Any = copy.copy(measures)  # The same, but for the largest micro-batch and their most in a step.
        fixed.load = lambda speeds, tokens: measures.load(speeds, tokens)._replace(max_passes=max_passes)
        fixed.memory = lambda size, recompute, cast: measures.exactly(lengths, recompute, cast)
        return cost.estimate(replace(context, measures=fixed), choice)

    holdings = []
    for device, by_state in zip(choice.devices, groups, strict=True):
        timelines = []
        for (first_step, accumulating), candidates in by_state.items():
            group = max(candidates, key=guess_bytes)
            recompute = choice.recompute
            if examples.media_sizes.any() and not examples.media_sizes[group].any():
                # Its trace lacks the towers' units, so it cannot be blended by block. No recomputation is a bound.
                recompute = recompute if recompute == context.structure.blocks else 0
            one = measures.exactly(lengths_of(examples, group), recompute)
            timelines.append(replica_timeline(context, choice, one, accumulating, estimate.load.worst_size, first_step))
        holdings.append(Holding([device], max(timelines, key=lambda timeline: timeline.peak_bytes)))
    return replace(estimate, holdings=holdings)
