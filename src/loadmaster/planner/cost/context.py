"""What a layout is asked, and what it answers."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from loadmaster.config.devices import MARGIN, Device, Machine
from loadmaster.config.plan import Loop
from loadmaster.config.precision import Precision
from loadmaster.hardware.overhead import Footprint, communicator_bytes
from loadmaster.planner.cost.memory import Timeline
from loadmaster.planner.cost.profile import Array, Pass, Structure


@dataclass(frozen=True, kw_only=True)
class Choice:
    layout: str
    devices: tuple[Device, ...]
    group: int = 1  # Devices that hold one copy of the model between them.
    offload: bool = False
    tokens: int = 0  # Of a micro-batch.
    recompute: int = 0  # Blocks.

    @property
    def data_ranks(self) -> int:
        """Among how many a step's examples are divided."""
        return len(self.devices) // self.group if self.layout in {"pipeline", "split"} else len(self.devices)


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
        """With `cast`, the weights come in the compute dtype, as sharding gathers them."""

    def work(self, size: float, recompute: int, cast: bool) -> Pass: ...

    def evaluation_bytes(self, size: float) -> float: ...


@dataclass(frozen=True)
class CostContext:
    measures: Measures
    machine: Machine
    precision: Precision
    loop: Loop
    converts: bool = False  # The checkpoint's dtype is not the one that it is loaded in.
    stages: Mapping[str, int] | None = None  # A saved pipeline's cuts, which are kept.

    @property
    def structure(self) -> Structure:
        return self.measures.structure

    def footprint(self, choice: Choice, one_pass: Pass) -> Footprint:
        return Footprint(
            on_gpu=choice.devices[0].kind == "cuda",
            fixed_segments=self.loop.stock or self.machine.fixed_segments,
            nccl_bytes=self.communicators(choice) * communicator_bytes(choice.devices[0]),
            largest_bytes=float(one_pass.largest.max()),
        )

    def communicators(self, choice: Choice) -> int:
        """Count the NCCL communicators of the rank that has most."""
        if choice.layout in {"single", "split"}:
            return 0
        replicated = 1 < choice.group < len(choice.devices)
        count = 1 + 2 * replicated  # All ranks; those of one copy of the model; those that hold the same part.
        if choice.layout != "pipeline":
            return count
        tied = any(tie.weights.trainable_bytes for tie in self.structure.ties) and choice.group > 2
        # A lone send goes through a communicator of just that pair. The ends, which share a tied weight, have one.
        return count + max(min(choice.group - 1, 2), 1 + tied)

    @property
    def reduce_itemsize(self) -> int:
        """Bytes of a gradient's element on its way between ranks."""
        usual = self.precision.compute if self.loop.engine == "deepspeed" else self.precision.trainable
        return {"fp32": 4, "bf16": 2, None: usual.itemsize}[self.loop.reduce_dtype]


@dataclass(frozen=True)
class Holding:
    """Devices that hold alike."""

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
                shared[device.node] += (
                    round(self.footprint.total(holding.timeline.peak_bytes)) * device.uses_host_memory
                )
        return self.host_apart._replace(devices=max(shared.values()))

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
