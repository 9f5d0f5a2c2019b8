"""What DeepSpeed's ZeRO stages hold, with the buffer sizes that `plan --emit` writes into its config."""

import numpy as np

from loadmaster.planner.cost.context import Choice, CostContext, HostUse, Load
from loadmaster.planner.cost.memory import Resting, Timeline, moments, pass_moments
from loadmaster.planner.cost.profile import Array, Pass

# DeepSpeed's own defaults, in elements.
BUCKET = 500_000_000
MAX_LIVE = 1_000_000_000
SUB_GROUP = 1_000_000_000


def hold(context: CostContext, choice: Choice, one: Pass, load: Load, gathered: Array) -> tuple[Timeline, HostUse]:
    """Estimate a device's timeline and its bytes in host RAM. Master weights and optimizer state are always fp32."""
    structure, ranks, itemsize = context.structure, choice.parallel.shard, context.compute_itemsize
    trainable = float(structure.weights.trainable.sum())
    own = trainable / ranks
    widening = 4 * trainable / float(structure.weights.trainable_bytes.sum())
    optimizer = 4 * own + float(structure.weights.state_bytes.sum()) * widening / ranks
    bucket = min(BUCKET, trainable)
    if not choice.parallel.reshard_after_forward:
        weights, live = float(gathered.sum()), 0.0
        stepped, kept = own, 0.0
        gradients = own * context.reduce_itemsize
        buckets = 2 * bucket * itemsize  # One fills while the other is reduced.
    else:
        weights = float(gathered.sum()) / ranks
        live = max(min(MAX_LIVE * itemsize, float(gathered.sum())), float(gathered.max()))
        stepped, gradients, buckets = min(own, SUB_GROUP), 0.0, 0.0
        kept = own * itemsize + bucket * context.reduce_itemsize
    update = np.array([4 * stepped, float(structure.update.scratch(4 * stepped))])  # fp32 gradients, and scratch.
    host_bytes = 0.0
    if choice.parallel.offload:
        host_weights = weights if choice.parallel.reshard_after_forward else 0.0
        host_bytes = optimizer + 4 * own + host_weights
        weights, optimizer, gradients, update = weights - host_weights, 0.0, 0.0, update * 0
        kept = min(kept, bucket * context.reduce_itemsize)
    step = pass_moments(
        one,
        fresh=False,
        optimizer=optimizer,
        weights=(weights + live, weights + live),
        gradients=(kept + gradients * (load.max_passes > 1), kept + gradients + buckets),
    )
    step.append(moments("optimizer", weights=weights, gradients=kept + update[0], optimizer=optimizer + update[1]))
    resting = Resting(weights=weights, optimizer=optimizer, gradients=kept, staging=float(gathered.max()))
    evaluation = context.measures.evaluation_bytes(load.worst_size)
    return resting.around(step, evaluation and evaluation + live), HostUse(tensors=host_bytes)
