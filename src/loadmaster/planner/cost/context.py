"""What the cost model is asked, and what it answers."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from loadmaster.config.devices import MARGIN, Device, Machine
from loadmaster.config.parallelism import MESH_AXES, Parallelism
from loadmaster.config.plan import Loop, Plan
from loadmaster.hardware.overhead import Footprint, communicator_bytes
from loadmaster.planner.cost.memory import Timeline
from loadmaster.planner.cost.profile import Array, Pass, Structure


@dataclass(frozen=True)
class Choice:
    parallel: Parallelism
    devices: tuple[Device, ...]
    tokens: int = 0  # Of a micro-batch.
    recompute: int = 0  # Blocks.


class Load(NamedTuple):
    """How a step's examples fall to the replicas: [sampled steps, replicas]."""

    passes: Array
    size: Array  # Of a replica's mean micro-batch, in typical examples.
    worst_size: float  # Of the largest micro-batch, in longest examples.
    max_passes: int  # Of a replica in any step, sampled or not. From the second on, gradients are held throughout.


class Measures(Protocol):
    """The traced model and the data, at any micro-batch size."""

    structure: Structure
    batch_size: int
    width: int  # Tokens of the longest example.

    def load(self, speeds: Sequence[float], tokens: int) -> Load: ...

    def memory(self, size: float, recompute: int, cast: bool) -> Pass:
        """Return a micro-batch's memory. With `cast`, weights come in the compute dtype, as sharding gathers them."""

    def work(self, size: float, recompute: int, cast: bool) -> Pass: ...

    def evaluation_bytes(self, size: float) -> float: ...


@dataclass(frozen=True)
class CostContext:
    measures: Measures
    machine: Machine
    compute_itemsize: int
    trainable_itemsize: int
    loop: Loop
    converts: bool = False  # The checkpoint's dtype is not the one that it is loaded in.
    saved: Plan | None = None  # That is replayed, and whose cuts are kept.

    @property
    def structure(self) -> Structure:
        return self.measures.structure

    def footprint(self, choice: Choice, one_pass: Pass) -> Footprint:
        return Footprint(
            on_gpu=choice.devices[0].is_gpu,
            fixed_segments=self.machine.fixed_segments or not self.loop.model.expandable_segments,
            nccl_bytes=self.communicators(choice) * communicator_bytes(choice.devices[0]),
            largest_bytes=float(one_pass.largest.max()),
        )

    def communicators(self, choice: Choice) -> int:
        """Count the NCCL communicators of the rank that has most."""
        parallel = choice.parallel
        if not parallel.distributed:
            return 0
        axes = sum(getattr(parallel, axis) > 1 for axis in MESH_AXES)
        count = 1 + (axes if axes > 1 else 0)  # That of all ranks, and one for each axis of the mesh.
        if not parallel.staged:
            return count
        count += parallel.shard > 1 and parallel.replicate > 1  # Of all that hold a stage's embedding or head.
        tied = any(tie.weights.trainable_bytes for tie in self.structure.ties) and parallel.pipeline > 2
        # A lone send goes through a communicator of just that pair. The ends, which share a tied weight, have one.
        return count + max(min(parallel.pipeline - 1, 2), 1 + tied)

    @property
    def reduce_itemsize(self) -> int:
        """Bytes of a gradient's element on its way between ranks."""
        usual = self.compute_itemsize if self.loop.engine == "deepspeed" else self.trainable_itemsize
        return {"fp32": 4, "bf16": 2, None: usual}[self.loop.reduce_dtype]


@dataclass(frozen=True)
class Holding:
    """The memory of devices that hold the same part of the model."""

    devices: Sequence[Device]
    timeline: Timeline
    units: Sequence[int] | None = None  # None for the whole model.


class HostUse(NamedTuple):
    """Bytes of a node's RAM, as the sum of each process's peak."""

    processes: float = 0.0
    tensors: float = 0.0
    pinned: float = 0.0
    devices: float = 0.0  # CPU workers and GPUs with unified memory have no other.


@dataclass(frozen=True, kw_only=True)
class Estimate:
    choice: Choice
    seconds: float
    holdings: list[Holding]
    footprint: Footprint
    load: Load
    shares: Sequence[float] = field(default=(1.0,))  # Of each replica, of a step's work.
    slowest_stage_seconds: float = 0.0  # What a pipeline's cuts make least.
    offloaded: HostUse = field(default_factory=HostUse)  # What one rank keeps in host RAM between steps.
    host_apart: HostUse = field(default_factory=HostUse)  # All that a node needs but its devices' own memory.
    host_free_bytes: float | None = None

    @property
    def host(self) -> HostUse:
        shared: Counter[int] = Counter()
        for holding in self.holdings:
            for device in holding.devices:
                if device.uses_host_memory:
                    shared[device.node] += round(self.footprint.total(holding.timeline.peak_bytes))
        return self.host_apart._replace(devices=max(shared.values(), default=0))

    @functools.cached_property
    def excess_bytes(self) -> float:
        """By how much the fullest device, or the host, is over its free memory. It fits at 0 or less."""
        over = [
            self.footprint.needed(holding.timeline.peak_bytes) - min(each.free_bytes for each in holding.devices)
            for holding in self.holdings
        ]
        if self.host_free_bytes is not None:
            over.append(sum(self.host) * (1 + MARGIN) - self.host_free_bytes)
        return float(max(over))

    @property
    def fits(self) -> bool:
        return self.excess_bytes <= 0
