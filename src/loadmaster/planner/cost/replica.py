"""The memory of a device that holds the whole model."""

from loadmaster.planner.cost.context import Choice, CostContext
from loadmaster.planner.cost.memory import Resting, Timeline, after, moments, pass_moments
from loadmaster.planner.cost.profile import Pass


def replica_timeline(
    context: CostContext, choice: Choice, one: Pass, accumulating: bool, size: float, first_step: bool = False
) -> Timeline:
    """`accumulating` says that an earlier micro-batch of the step has left its gradients."""
    structure = context.structure
    weights, gradients = float(structure.weights.weight_bytes.sum()), float(structure.weights.trainable_bytes.sum())
    optimizer = float(structure.weights.state_bytes.sum())
    buckets = gradients if choice.layout == "ddp" else 0.0
    # Our loop keeps gradients in DDP's buckets once a first step has shown where. A stock loop holds both.
    in_buckets = bool(buckets) and not context.loop.stock and not (first_step and accumulating)
    fresh = not accumulating and not in_buckets
    apart = 0.0 if in_buckets or fresh else gradients
    step = pass_moments(
        one,
        fresh=fresh,
        optimizer=0.0 if first_step else optimizer,
        weights=(weights, weights),
        gradients=(buckets + apart, buckets + apart + after(one.gradients) * fresh),
    )
    update = moments(
        "optimizer",
        weights=weights,
        gradients=gradients + buckets * context.loop.stock,
        optimizer=optimizer + structure.update_scratch(gradients),
    )
    resting = Resting(
        weights=weights,
        optimizer=optimizer,
        gradients=buckets,
        staging=structure.staging_bytes,
        paged=structure.paged,
    )
    return resting.around([*step, update], context.measures.evaluation_bytes(size))
