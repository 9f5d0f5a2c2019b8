"""`zero2` and `zero3`: each device keeps a slice of the weights, gradients and optimizer state.

A block's weights are gathered for its forward pass. `zero2` keeps them until its backward pass, and `zero3`
gathers them again. With offload the slices lie in host memory. This module costs FSDP2.
"""

import collections
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray

from loadmaster.config.devices import Device
from loadmaster.config.parallelism import Parallelism
from loadmaster.planner.cost import deepspeed, speed
from loadmaster.planner.cost.context import Choice, CostContext, Estimate, Holding, HostUse, Load
from loadmaster.planner.cost.host import pinned_shards
from loadmaster.planner.cost.memory import Resting, Timeline, after, moments, pass_moments
from loadmaster.planner.cost.profile import Array, Pass, Structure

# Before 2.16, local variables of FSDP2 keep the previous gather's buffer, and a group's last gradient, a step longer.
_FREES_LATE = tuple(map(int, version("torch").split(".")[:2])) < (2, 16)
_HOOK_SECONDS = 200e-6  # Some twenty operators.
SCALES_SHARE = 1 / 33  # Of 4-bit weights: a byte for each 32.
_HOST_GBPS = 50.0  # The memory traffic that a node's CPUs sustain in an optimizer step.


def choices(layout: str, context: CostContext, devices: tuple[Device, ...]) -> Iterator[Choice]:
    per_node = sum(device.node == 0 for device in devices)
    # `train` can also shard inside each node, and keep replicas across them.
    alike = set(collections.Counter(device.node for device in devices).values()) == {per_node}
    groups = {per_node, len(devices)} if alike and per_node > 1 and context.loop.model.tuned_fsdp else {len(devices)}
    for group in sorted(groups):
        for offload in (False, True):
            yield Choice(Parallelism.over(layout, len(devices), offload, replicate=len(devices) // group), devices)


def estimate(context: CostContext, choice: Choice) -> Estimate:
    if choice.parallel.offload and not choice.devices[0].is_gpu:  # Nothing moves.
        on_device = replace(choice, parallel=replace(choice.parallel, offload=False))
        return replace(estimate(context, on_device), choice=choice)
    load, shares = speed.share_out(context, choice)
    one = context.measures.memory(load.worst_size, choice.recompute, cast=True)
    weights = context.structure.weights
    gathered = weights.frozen_bytes + weights.trainable * context.compute_itemsize
    on_deepspeed = context.loop.engine == "deepspeed"
    timeline, offloaded = (deepspeed.hold if on_deepspeed else _hold)(context, choice, one, load, gathered)
    per_node = sum(device.node == 0 for device in choice.devices)
    return Estimate(
        choice=choice,
        seconds=_seconds(context, choice, load, float(gathered.sum()), per_node),
        holdings=[Holding(choice.devices, timeline)],
        footprint=context.footprint(choice, one),
        load=load,
        shares=shares,
        offloaded=offloaded,
    )


def _hold(context: CostContext, choice: Choice, one: Pass, load: Load, gathered: Array) -> tuple[Timeline, HostUse]:
    """Estimate a device's timeline, and what its rank keeps in host RAM."""
    reshards, offload = choice.parallel.reshard_after_forward, choice.parallel.offload
    structure, weights, ranks = context.structure, context.structure.weights, choice.parallel.shard
    slices = np.array([weights.weight_bytes.sum(), weights.trainable_bytes.sum(), weights.state_bytes.sum()]) / ranks
    scratch = float(structure.update.scratch(weights.trainable_bytes.sum())) / ranks
    own_weights, own_gradients, optimizer = slices * (not offload)

    # What lies outside the blocks is one group, gathered for the whole pass.
    tuned = context.loop.model.tuned_fsdp
    is_block = _own_groups(structure) if tuned else structure.is_block
    blocks = gathered * is_block
    root = gathered.sum() - blocks.sum()
    accumulating = load.max_passes > 1
    current = np.cumsum(blocks) if not reshards else blocks
    if tuned and accumulating and not reshards:  # It keeps them from one micro-batch to the next.
        current = np.full_like(blocks, blocks.sum())
    if tuned and structure.quantized:  # The scales of 4-bit weights are not sharded.
        own_weights += SCALES_SHARE * float((weights.frozen_bytes * structure.is_block).sum())
    in_flight = blocks.max() * (ranks > 1)  # A gather lands in one buffer, which is kept until the next has landed.
    first = np.arange(len(blocks)) == 0
    forward_weights = own_weights + root + current + np.where(first, root * (ranks > 1), in_flight)
    prefetches = (np.cumsum(is_block) - is_block > 0) * reshards  # The block before it.
    backward_weights = own_weights + root + current + in_flight * prefetches

    reduced = weights.trainable * context.reduce_itemsize
    if accumulating and not tuned:  # It reduces only after the last micro-batch, so keeps them whole.
        waiting: Array | float = reduced.sum()
        made = waiting
    else:
        waiting = own_gradients * accumulating
        finished = after(one.gradients * is_block) / max(one.gradients.sum(), 1)  # The root's are reduced last.
        made = own_gradients if accumulating else own_gradients * finished
    of_root = after(one.gradients * ~is_block)
    # A reduction's buffer is kept until the next one. The head comes before the first.
    reducing = (reduced * is_block).max() * (np.arange(len(blocks)) < len(blocks) - 1)
    step = pass_moments(
        one,
        fresh=True,
        optimizer=optimizer,
        weights=(forward_weights, backward_weights),
        gradients=(waiting, made + of_root + reducing),
    )
    # A block lands in a buffer beside that of the group before it, and is then copied out.
    previous = np.where(np.cumsum(is_block) == 1, root, in_flight) * (ranks > 1)
    beside_buffer = blocks + previous if _FREES_LATE else np.maximum(blocks, previous)
    earlier = (np.cumsum(blocks) - blocks) * (not reshards)
    gathering = moments(
        "forward",
        weights=own_weights + root + earlier + blocks * (ranks > 1) + beside_buffer,
        gradients=waiting,
        activations=np.cumsum(one.kept) - one.kept,
        optimizer=optimizer,
    )
    step.insert(-1, _fullest(gathering, is_block))
    # A group's gradients are copied into the buffer and let go. Only then is there a shard to reduce into.
    # FSDP2 may still hold the last of them, which matters where that is the head's.
    buffered = reduced + np.maximum(one.gradients, reduced / ranks)
    of_ends = one.gradients[~is_block]
    root_buffered = reduced[~is_block].sum() + max(
        of_ends.sum(), reduced[~is_block].sum() / ranks + of_ends[-1] * (ranks > 1 and _FREES_LATE)
    )
    kept_gathered = current * (tuned and accumulating and not reshards)
    block = moments(
        "backward",
        weights=backward_weights - blocks * (not kept_gathered.any()),
        gradients=made + of_root + buffered,
        activations=np.maximum(one.kept.sum() + after(one.change) + one.change, 0),
        optimizer=optimizer,
    )
    step.insert(-1, _fullest(block, is_block))
    step += [
        moments(
            "backward",
            weights=own_weights + (root + kept_gathered.max()) * kept_gathered.any(),
            gradients=np.max(made) + root_buffered,
            optimizer=optimizer,
        ),
        moments(
            "optimizer",
            weights=own_weights,
            gradients=own_gradients,
            optimizer=optimizer + scratch * (not offload),
        ),
    ]
    staging = max(float(weights.weight_bytes.max()), structure.staging_bytes)
    resting = Resting(weights=own_weights, optimizer=optimizer, staging=staging)
    evaluation = context.measures.evaluation_bytes(load.worst_size)
    timeline = resting.around(step, evaluation and evaluation + root + 3 * in_flight)
    if not offload:
        return timeline, HostUse()
    return timeline, HostUse(tensors=slices[2] + scratch, pinned=pinned_shards(structure, ranks))


def _fullest(timeline: Timeline, among: NDArray[np.bool_]) -> Timeline:
    return Timeline(timeline.phases[:1], timeline.table[:, [(timeline.table.sum(axis=0) * among).argmax()]])


def _own_groups(structure: Structure) -> NDArray[np.bool_]:
    """Mark the blocks that are gathered one at a time: not an image tower's, which may not run on every rank."""
    if structure.batching.encoder_decoder:
        return structure.is_block
    last_stack = np.flatnonzero(~structure.is_block[:-1])[-1]
    return structure.is_block & (np.arange(len(structure.is_block)) > last_stack)


def _seconds(context: CostContext, choice: Choice, load: Load, gathered_bytes: float, per_node: int) -> float:
    weights, machine, ranks = context.structure.weights, context.machine, choice.parallel.shard
    bandwidth, calls = machine.bandwidth(choice.devices[:ranks]), context.structure.blocks
    reduced_bytes = float(weights.trainable.sum()) * context.reduce_itemsize
    gather = speed.ring_seconds(gathered_bytes, ranks, bandwidth, calls)
    scatter = speed.ring_seconds(reduced_bytes, ranks, bandwidth, calls)
    slice_bytes = float(weights.trainable_bytes.sum()) / ranks
    update = speed.update_seconds(context, slice_bytes, choice.devices)
    if choice.parallel.offload:
        pcie = min(device.rates.pcie_gbps for device in choice.devices) * 1e9 / 2  # GPUs share the host's side.
        gather += float(weights.weight_bytes.sum()) / ranks / pcie
        scatter += slice_bytes / pcie
        update = slice_bytes * per_node * context.structure.update.moved_share / (_HOST_GBPS * 1e9)

    # Ranks meet at every block, so each micro-batch lasts as long as its slowest, and all run as many.
    forward, backward = (side.max(axis=1) for side in speed.pass_seconds(context, choice, load.size, cast=True))
    passes = load.passes.max(axis=1)
    engine, tuned, reshards = context.loop.engine, context.loop.model.tuned_fsdp, choice.parallel.reshard_after_forward
    if engine == "fsdp" or reshards:  # Each block is copied through buffers, from Python.
        forward = forward + speed.moved_seconds(4 * gathered_bytes, choice.devices[0]) + calls * _HOOK_SECONDS
        backward = backward + speed.moved_seconds(4 * reduced_bytes, choice.devices[0]) + 2 * calls * _HOOK_SECONDS
    # On one GPU, FSDP2 copies each block in when it is needed, on the stream that computes.
    beside = speed.overlapped if ranks > 1 or engine == "deepspeed" else np.add
    regather = gather if reshards else 0.0
    if engine == "deepspeed" and not reshards:
        # Its weights stay whole, it all-reduces after every micro-batch, and it gathers once a step.
        changed = gather * float(weights.trainable_bytes.sum() / weights.weight_bytes.sum())
        step = passes * (forward + speed.overlapped(backward, 2 * scatter)) + changed
    else:
        reducing = beside(backward, regather + scatter)
        holds_back = not tuned and engine == "fsdp"
        earlier = beside(backward, regather) if holds_back else reducing
        first = beside(forward, gather)
        later = forward if not reshards and tuned else first
        step = first + (passes - 1) * (later + earlier) + reducing
    replicas = len(choice.devices) // ranks
    across = 2 * speed.ring_seconds(reduced_bytes, replicas, machine.bandwidth(choice.devices))
    return float(step.mean()) + across + update
