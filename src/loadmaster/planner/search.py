"""The search: for each way to use the machine, the micro-batch and the checkpointing with the least step time."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from loadmaster.config.devices import Device
from loadmaster.config.job import Job
from loadmaster.config.parallelism import LAYOUTS
from loadmaster.config.plan import Loop, Overrides
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.kernels.registry import checkpointed_blocks
from loadmaster.models.quantization import kept_quantization
from loadmaster.planner import cost
from loadmaster.planner.cost.context import Choice, CostContext, Estimate

_EXACT_BLOCKS = 100  # In a model of twice as many or more, the search stops within 1% of the fewest.
CLEARLY_FASTER = 1.1  # Times the speed of a simpler layout. Less than that is within the error of a prediction.
_WORTHWHILE_GAIN = 0.02  # A larger micro-batch must save this share of the time to be worth its memory.


def find_constraints(source: ModelSource, job: Job, loop: Loop, media: bool) -> dict[str, str]:
    """Give the reason against each axis, and against "offload", that the job rules out on any machine."""
    stored = kept_quantization(source)
    with_optimizer = f"{loop.engine} cannot do that with --optimizer {job.optimizer}"
    streams = loop.model.streams_weights
    rules = [
        (["pipeline"], not loop.model.pipelines, "a stock loop cannot train with a pipeline"),
        (["pipeline"], media, "a pipeline takes text only"),
        (["shard"], loop.engine == "fsdp" and job.optimizer in {"adamw-8bit", "paged-adamw"}, with_optimizer),
        (["shard"], loop.model.tuned_fsdp and job.optimizer == "adafactor", "adafactor needs whole matrices"),
        (
            ["shard", "pipeline"],
            streams and stored and not stored.get("load_in_4bit"),
            "of quantized weights, only FP8, MXFP4 and the 4-bit ones of bitsandbytes can be loaded in parts",
        ),
        # It would put its own Adam in their place.
        (["offload"], loop.engine == "deepspeed" and job.optimizer in {"adamw-8bit", "adafactor"}, with_optimizer),
    ]
    return {name: reason for names, applies, reason in reversed(rules) if applies for name in names}


def search(
    context: CostContext, constraints: Collection[str], overrides: Overrides, sizes: Sequence[int]
) -> list[Estimate]:
    """Find the best estimate of each layout, with and without offload: those that fit first, the winner leading.

    `sizes` are the micro-batch sizes to try, in tokens, from the smallest.
    """
    best: dict[tuple[str, bool], Estimate] = {}
    merit = functools.partial(_merit, context)
    tried: set[Choice] = set()
    for devices in _device_sets(context):
        for choice in cost.choices(context, devices, overrides):
            if choice not in tried and _is_wanted(choice, overrides, constraints):
                tried.add(choice)
                found, key = _tune(context, choice, overrides, sizes), (choice.parallel.layout, choice.parallel.offload)
                best[key] = min(best.get(key, found), found, key=merit)
        fixed = overrides.layout or overrides.pipeline_parallel
        if fixed and any(each.fits for each in best.values()):  # The user's layout gets every device, if it can.
            break
    return list(_ranked(context, list(best.values())))


def _ranked(context: CostContext, estimates: list[Estimate]) -> Iterator[Estimate]:
    """Yield the estimates by rank: each is the simplest that the fastest of the rest does not clearly beat."""
    left = sorted(estimates, key=functools.partial(_merit, context))
    while left:
        fastest = _merit(context, left[0])
        close = [
            place
            for place, each in enumerate(left)
            if each.fits and _merit(context, each) <= (*fastest[:2], fastest[2] * CLEARLY_FASTER)
        ]
        yield left.pop(min(close, key=lambda place: _complexity(left[place].choice), default=0))


def _complexity(choice: Choice) -> tuple[bool, int]:
    return choice.parallel.offload, list(LAYOUTS).index(choice.parallel.layout)


def _device_sets(context: CostContext) -> Iterator[tuple[Device, ...]]:
    """Yield all devices; then without the fullest, the slowest, or those that the batch has no even share for."""
    devices = context.machine.devices
    yield devices
    if not devices[0].is_gpu:
        return
    for measure in (lambda device: device.free_bytes >> 30, lambda device: device.rates.half_tflops):
        for floor in sorted(set(map(measure, devices)))[1:]:
            if len(kept := tuple(device for device in devices if measure(device) >= floor)) > 1:
                yield kept
    batch, per_node = context.measures.batch_size, sum(device.node == 0 for device in devices)
    if batch < len(devices) or (context.loop.model.whole_micro_batches and batch % len(devices)):
        whole = (count for count in range(len(devices), 1, -1) if count <= per_node or count % per_node == 0)
        if count := next((count for count in whole if batch % count == 0), 0):
            yield devices[:count]


def _merit(context: CostContext, estimate: Estimate) -> tuple[bool, bool, float]:
    if not estimate.fits:
        return True, False, estimate.excess_bytes
    return False, _changes_the_batch(context, estimate.choice), estimate.seconds


def _changes_the_batch(context: CostContext, choice: Choice) -> bool:
    """Say whether a stock loop's batch would change, as every rank runs the same number of whole micro-batches."""
    examples = max(1, choice.tokens // context.measures.width)
    uneven = context.measures.batch_size % (examples * choice.parallel.data_ranks) != 0
    return context.loop.model.whole_micro_batches and uneven


def _is_wanted(choice: Choice, overrides: Overrides, constraints: Collection[str]) -> bool:
    parallel, device = choice.parallel, choice.devices[0]
    offload = bool(overrides.offload) if overrides.layout else overrides.offload
    if offload not in {None, parallel.offload} or overrides.replicas not in {None, parallel.replicate}:
        return False
    if not parallel.uses.isdisjoint(constraints) or (parallel.offload and "offload" in constraints):
        return False
    if parallel.offload:  # Where the device's memory is the host's, it gains no room.
        return bool(overrides.offload) or (device.is_gpu and not device.unified_memory)
    # An axis of one device only adds buffers, and a device map would make one CPU worker of them all.
    idle = any(getattr(parallel, axis) == 1 for axis in parallel.uses) or (parallel.device_mapped and not device.is_gpu)
    return bool(overrides.layout) or not idle


def _tune(context: CostContext, choice: Choice, overrides: Overrides, sizes: Sequence[int]) -> Estimate:
    best = None
    each_rank = -(-context.measures.batch_size // choice.parallel.data_ranks)
    for tokens in sizes:
        if best and context.loop.model.whole_micro_batches and each_rank % (tokens // context.measures.width):
            continue
        estimates = _recomputations(context, replace(choice, tokens=tokens), overrides)
        found = min(estimates, key=functools.partial(_merit, context))
        if best is None or (found.fits and (not best.fits or found.seconds < best.seconds * (1 - _WORTHWHILE_GAIN))):
            best = found
        # A stock loop can need less with one large micro-batch than with several: FSDP keeps no whole gradients.
        if found.load.passes.max() <= 1 or not (found.fits or context.loop.model.whole_micro_batches):
            break
    assert best is not None
    return best


def _recomputations(context: CostContext, choice: Choice, overrides: Overrides) -> Iterator[Estimate]:
    """Yield the estimates on the way to the fewest checkpointed blocks that fit."""
    blocks = context.structure.blocks

    def estimate(count: int) -> Estimate:
        return cost.estimate(context, replace(choice, recompute=count))

    if overrides.recompute is not None:
        yield estimate(checkpointed_blocks(overrides.recompute, blocks))
        return
    yield (found := estimate(0))
    if found.fits:
        return
    yield (found := estimate(blocks))
    if not found.fits or not context.loop.model.checkpoints_by_block:
        return
    too_few, enough = 0, blocks
    while enough - too_few > max(1, blocks // _EXACT_BLOCKS):
        middle = (too_few + enough) // 2
        yield (found := estimate(middle))
        too_few, enough = (too_few, middle) if found.fits else (middle, enough)
