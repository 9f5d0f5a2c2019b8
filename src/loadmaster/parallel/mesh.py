"""The device mesh, and the transform by which one of its axes changes a model and its step."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from loadmaster.config.job import Job
from loadmaster.config.parallelism import MESH_AXES, Parallelism
from loadmaster.config.plan import Plan
from loadmaster.config.precision import PRECISIONS, Precision
from loadmaster.data.batching.collation import MicroBatch


class Mesh:
    """A rank's place on torch's `DeviceMesh`. Every rank builds it, and asks for groups, in the same order."""

    def __init__(self, parallel: Parallelism, rank: int, device: torch.device) -> None:
        self.rank = rank
        self.ranks = np.arange(parallel.processes).reshape([getattr(parallel, axis) for axis in MESH_AXES])
        self.place = dict(zip(MESH_AXES, map(int, np.unravel_index(rank, self.ranks.shape)), strict=True))
        self.axes = tuple(axis for axis in MESH_AXES if axis in parallel.uses)
        # Each group costs GPU memory for a communicator, so the same ranks always get the same one.
        self._groups: dict[tuple[int, ...], Any] = {tuple(range(parallel.processes)): dist.group.WORLD}
        if self.axes:
            degrees = tuple(getattr(parallel, axis) for axis in self.axes)
            self._mesh = init_device_mesh(device.type, degrees, mesh_dim_names=self.axes)
        for axis in self.axes:
            for row in np.moveaxis(self.ranks, MESH_AXES.index(axis), -1).reshape(-1, getattr(parallel, axis)).tolist():
                self._groups.setdefault(tuple(row), self.group(axis) if rank in row else None)

    def group(self, axis: str) -> dist.ProcessGroup:
        return self._mesh.get_group(axis)

    def submesh(self, *axes: str) -> DeviceMesh:
        """Slice out those of `axes` that are in use."""
        return self._mesh[tuple(axis for axis in axes if axis in self.axes)]

    def group_of(self, ranks: tuple[int, ...]) -> Any:
        if ranks not in self._groups:
            self._groups[ranks] = dist.new_group(ranks)
        return self._groups[ranks]


@dataclass(frozen=True, kw_only=True)
class RankContext:
    """What a rank is to do, and where."""

    job: Job
    plan: Plan
    rank: int
    device: torch.device
    media: MicroBatch | None = None  # An example, if the model is loaded with its towers.

    @property
    def precision(self) -> Precision:
        return PRECISIONS[self.plan.precision]


class Root(nn.Module):
    """What DDP and FSDP2 wrap. Its forward pass is any work on the model, since the loss uses the head last."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Passes(NamedTuple):
    """The micro-batches of a step or an evaluation, for a schedule to run."""

    batches: Sequence[MicroBatch]
    compute: Callable[[int], Any]  # The loss or the metrics of the one at that place.
    root: nn.Module
    micro_step: Callable[[bool], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    loss_scale: Tensor | None = None  # None when evaluating.
    after_pass: Callable[[], None] = lambda: None


@dataclass
class ParallelModel:
    """A model as the transforms so far have left it."""

    model: Any
    root: nn.Module
    training_root: nn.Module
    schedule: Callable[[Passes], list[Any]]  # Gives the results of the passes that end on this rank.
    reached: set[int] = field(default_factory=set)  # The ids of the sharded weights with a real gradient this step.


class Transform:
    """One axis of the mesh at work. Each method is called on every rank, for each transform in order."""

    def __init__(self, context: RankContext, mesh: Mesh) -> None:
        self.context, self.mesh = context, mesh

    def keep(self, name: str, weight: nn.Parameter) -> None:
        """Keep this rank's part of a weight that has just been read, and free the rest."""

    def apply(self, parallel: ParallelModel) -> None:
        """Change the loaded model, the root that runs it, or the schedule."""

    def settle(self, trial: Callable[[], object]) -> None:
        """Finish setting up, once every transform is applied. `trial` evaluates a dummy batch."""

    def micro_step(self, last: bool) -> contextlib.AbstractContextManager[object]:
        """Surround a micro-batch's backward pass, and outside a pipeline its forward pass too."""
        return contextlib.nullcontext()

    def inference(self, generation: dict[str, Any] | None) -> contextlib.AbstractContextManager[object]:
        """Surround evaluation or generation. `generation` has the arguments of `generate`, and may be added to."""
        return contextlib.nullcontext()
