"""The pipeline axis: each rank keeps consecutive blocks, and a schedule passes micro-batches along them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from loadmaster.parallel.collectives import gather, total
from loadmaster.parallel.device_map.extension import base_of
from loadmaster.parallel.mesh import Mesh, ParallelModel, RankContext, Transform
from loadmaster.parallel.pipeline.generation import PipelineGeneration
from loadmaster.parallel.pipeline.schedule import DynamicShapeStage
from loadmaster.parallel.pipeline.stage import Stage, release


class Pipeline(Transform):
    def __init__(self, context: RankContext, mesh: Mesh) -> None:
        super().__init__(context, mesh)
        self._stages, self._number = context.plan.stages or {}, mesh.place["pipeline"]
        self._foreign = tuple(f"{name}." for name, stage in self._stages.items() if stage != self._number)

    def keep(self, name: str, weight: nn.Parameter) -> None:
        if name.startswith(self._foreign):
            release(weight)

    def apply(self, parallel: ParallelModel) -> None:
        device, chain = self.context.device, self.mesh.group("pipeline")
        total(torch.zeros(1, device=device), chain)  # NCCL wants every member in a group's first call.
        self._stage = Stage(base_of(parallel.model), self._stages, self._number)
        self._generation = PipelineGeneration(self._stage, device, chain)
        parallel.schedule = DynamicShapeStage(self._stage, device, chain).run

    def settle(self, trial: Callable[[], object]) -> None:
        with self._stage.noting_reads() as read:
            trial()
        reads = gather(read)
        self._stage.release_unread([reads[rank] for rank in dist.get_process_group_ranks(self.mesh.group("pipeline"))])

    def inference(self, generation: dict[str, Any] | None) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if generation is None else self._generation.together()
