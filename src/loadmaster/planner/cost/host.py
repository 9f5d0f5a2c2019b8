"""What a run needs of a node: its RAM, and the disk of `--out`.

RAM holds the processes, what is offloaded, and weights on their way to or from the disk. Files that are mapped or
cached do not count, since the kernel gives that memory back.
"""

from collections import Counter
from dataclasses import replace

from loadmaster.config.devices import BACKENDS
from loadmaster.config.job import Job
from loadmaster.hardware.overhead import pinned_bytes
from loadmaster.planner.cost.context import CostContext, Estimate, HostUse
from loadmaster.planner.cost.profile import Structure

SHARD_BYTES = 2 * 10**9  # Of one file of a saved model, which passes through host RAM whole.


def with_host(context: CostContext, estimate: Estimate) -> Estimate:
    """Add what the node with most ranks needs."""
    choice, kind = estimate.choice, estimate.choice.devices[0].kind
    ranks = 1 if choice.parallel.device_mapped else max(Counter(device.node for device in choice.devices).values())
    parent_bytes = BACKENDS["cpu"].process_bytes
    use = HostUse(processes=parent_bytes + ranks * BACKENDS[kind].process_bytes)
    if kind == "cuda":  # A CPU worker's tensors are its device's.
        tensors = (_own_tensors if context.loop.model.streams_weights else _stock_tensors)(context, estimate, ranks)
        use = use._replace(tensors=tensors, pinned=ranks * estimate.offloaded.pinned)
    return replace(estimate, host_apart=use, host_free_bytes=context.machine.host_bytes)


def pinned_shards(structure: Structure, ranks: int) -> float:
    """Count what FSDP2 pins on a rank: its shard of each weight and of each gradient, each rounded up by itself."""
    return sum(
        each.number * (1 + each.trainable) * pinned_bytes(each.shard_bytes(ranks)) for each in structure.parameters
    )


def _own_tensors(context: CostContext, estimate: Estimate, ranks: int) -> float:
    """Estimate the host RAM of `train`, which loads, checkpoints and resumes one tensor at a time."""
    structure, choice = context.structure, estimate.choice
    trained = [each for each in structure.parameters if each.trainable]
    whole = max((each.size_bytes for each in trained), default=0)
    shard = max(
        (each.shard_bytes(1 if choice.parallel.staged else choice.parallel.shard) for each in trained), default=0
    )
    loading = max(each.size_bytes for each in structure.parameters) if context.converts else 0
    saving: float = whole
    if structure.result_is_cast:  # From fp32 to 16 bits.
        saving = whole / 2
    elif choice.parallel.holds_whole_model:  # An adapter is one file. A model's are of a bounded size.
        saved = float(structure.weights.trainable_bytes.sum())
        saving = structure.result_bytes if structure.is_adapted else min(saved, max(SHARD_BYTES, whole))
    first, other = (max(loading, estimate.offloaded.tensors + each) for each in (max(shard, saving), shard))
    return first + (ranks - 1) * other


def _stock_tensors(context: CostContext, estimate: Estimate, ranks: int) -> float:
    """Estimate the host RAM of a stock script, which loads the whole model there, and gathers it there to save."""
    structure, choice = context.structure, estimate.choice
    weights, quantized = float(structure.weights.weight_bytes.sum()), structure.quantized
    if choice.parallel.sharded and context.loop.engine == "fsdp":
        copies = ranks if quantized else 1  # Only unquantized weights are read once and broadcast.
    elif quantized or choice.parallel.reshard_after_forward or choice.parallel.device_mapped:
        copies = 0  # These go straight to the GPUs.
    else:
        copies = ranks if context.converts else 0
    # Under sharding, the emitted settings gather the optimizer's state with the weights.
    state_bytes = structure.weights.state_bytes.sum() if choice.parallel.sharded else 0.0
    saving = float(structure.weights.trainable_bytes.sum() + state_bytes)
    return max(copies * weights, ranks * estimate.offloaded.tensors + saving)


_SHORT_RUN_SECONDS = 15  # Even if it takes four times as long, it is over before its first checkpoint.


def disk_use(context: CostContext, estimate: Estimate, job: Job, steps: int | None) -> dict[str, int]:
    """Count the bytes at the fullest moment, by what they are for. `steps` is None if only the data could tell."""
    if not context.loop.model.streams_weights:  # A stock loop saves what it likes.
        return {}
    structure = context.structure
    result = round(structure.result_bytes)
    checkpoint = round(structure.weights.trainable_bytes.sum() + structure.weights.state_bytes.sum())
    # The parts of a sharded or cast model meet in files, and the best model so far stays until a better one is whole.
    in_parts = structure.result_is_cast or not estimate.choice.parallel.holds_whole_model
    saving = result * (1 + in_parts + job.keep_best)
    if job.save_every:
        snapshots = result * (steps // job.save_every if steps else 1)
        return {"checkpoints": 2 * checkpoint, "result": saving, "snapshots": snapshots}
    if steps and steps * estimate.seconds < _SHORT_RUN_SECONDS:
        return {"result": saving}
    if job.keep_best:
        return {"checkpoints": 2 * checkpoint, "result": saving}
    # A checkpoint stays until the next has proved good. By the time of the result, only one is left.
    return {"checkpoints": max(2 * checkpoint - saving, checkpoint), "result": saving}
