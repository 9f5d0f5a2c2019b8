"""The pipeline axis: torch's schedules pass micro-batches, each of its own shape, along the stages."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe

from loadmaster.data.batching.collation import MicroBatch
from loadmaster.parallel.collectives import gather, total
from loadmaster.parallel.compat import stage_base, tree_map_only
from loadmaster.parallel.device_map.extension import base_of
from loadmaster.parallel.mesh import Mesh, ParallelModel, Passes, RankContext, Transform
from loadmaster.parallel.pipeline.generation import PipelineGeneration
from loadmaster.parallel.pipeline.stage import Stage, blank_header, empty_payload, header_of, release, tensors_of


class Pipeline(Transform):
    def __init__(self, context: RankContext, mesh: Mesh) -> None:
        super().__init__(context, mesh)
        self._stages, self._number = context.plan.stages or {}, mesh.place["pipeline"]
        self._foreign = tuple(f"{name}." for name, stage in self._stages.items() if stage != self._number)

    def keep(self, name: str, weight: nn.Parameter) -> None:
        if name.startswith(self._foreign):
            release(weight)

    def apply(self, parallel: ParallelModel) -> None:
        device, group = self.context.device, self.mesh.group("pipeline")
        total(torch.zeros(1, device=device), group)  # NCCL wants every member in a group's first call.
        self._stage = Stage(base_of(parallel.model), self._stages, self._number)
        self._generation = PipelineGeneration(self._stage, device, group)
        parallel.schedule = DynamicShapeStage(self._stage, device, group).run

    def settle(self, trial: Callable[[], object]) -> None:
        with self._stage.noting_reads() as read:
            trial()
        reads = gather(read)
        self._stage.release_unread([reads[rank] for rank in dist.get_process_group_ranks(self.mesh.group("pipeline"))])

    def inference(self, generation: dict[str, Any] | None) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if generation is None else self._generation.together()


_HEADER_TAG = 1


class DynamicShapeStage(stage_base()):  # type: ignore[misc]
    def __init__(self, stage: Stage, device: torch.device, group: dist.ProcessGroup) -> None:
        super().__init__(nn.Identity(), stage.number, group.size(), device, group)
        self._stage = stage
        self._schedules: dict[tuple[int, bool], Any] = {}
        self._received: dict[int, Any] = {}
        self._outputs: dict[int, Any] = {}
        self._grads: dict[int, list[Tensor]] = {}
        self._header_sends: list[Any] = []

    def run(self, passes: Passes) -> list[Any]:
        """Return each pass's result on the last stage, and nothing on the others."""
        count, training = len(passes.batches), passes.loss_scale is not None
        self._passes, self._order, self._results = passes, list(range(count)), list[Any]()
        # Other stages idle during the first forward pass and the last backward pass, so those are the smallest.
        if training:
            rising = sorted(self._order, key=lambda place: _tokens(passes.batches[place]))
            self._order = rising[::2] + rising[1::2][::-1]
        if (count, training) not in self._schedules:
            # 1F1B needs a micro-batch for each stage. With fewer, GPipe holds no more than it would.
            kind = Schedule1F1B if training and count >= self.num_stages else ScheduleGPipe
            # The stage keeps its own loss. The schedule only wants some tensor to hand back.
            loss_fn = (lambda _, target: target) if training else None
            self._schedules[count, training] = kind(self, count, loss_fn=loss_fn, scale_grads=False)
        self._schedules[count, training].step(target=torch.arange(count), return_outputs=False)
        while self._header_sends:
            self._header_sends.pop().wait()
        del self._passes
        return self._results

    def get_fwd_recv_ops(self, place: int) -> list[dist.P2POp]:
        self._received[place] = {}
        if not self.is_first:
            header = blank_header()
            dist.recv(header, group=self.group, group_src=self.stage_index - 1, tag=_HEADER_TAG)
            self._received[place] = empty_payload(header, self.device)
        return self._ops(dist.irecv, tensors_of(self._received[place]), -1)

    def forward_one_chunk(self, place: int, *unused: Any, **also_unused: Any) -> None:
        work = functools.partial(self._passes.compute, self._order[place])
        output = self._passes.root(functools.partial(self._stage.run, work, self._received[place], self.is_last))
        self._outputs[place] = output
        if self.is_last:
            self._results.append(tree_map_only(Tensor, Tensor.detach, output))
        else:
            send = dist.isend(header_of(output), None, self.group, _HEADER_TAG, self.stage_index + 1)
            self._header_sends.append(send)

    def get_fwd_send_ops(self, place: int) -> list[dist.P2POp]:
        output = self._outputs[place]
        if not self.has_backward:
            del self._outputs[place], self._received[place]
        return [] if self.is_last else self._ops(dist.isend, tensors_of(output), 1)

    def get_bwd_recv_ops(self, place: int) -> list[dist.P2POp]:
        if self.is_last or not self.has_backward:
            return []
        self._grads[place] = [each.new_empty(each.shape) for each in _differentiable(self._outputs[place])]
        return self._ops(dist.irecv, self._grads[place], 1)

    def backward_one_chunk(self, place: int, **unused: Any) -> None:
        if self.has_backward:
            outputs = _differentiable(self._outputs.pop(place))
            with self._passes.micro_step(place == len(self._order) - 1):
                if outputs:
                    torch.autograd.backward(outputs, self._passes.loss_scale if self.is_last else self._grads[place])
            self._grads.pop(place, None)
        self._passes.after_pass()

    def get_bwd_send_ops(self, place: int) -> list[dist.P2POp]:
        if not self.has_backward:
            return []
        inputs = _differentiable(self._received.pop(place))
        grads = [torch.zeros_like(each) if each.grad is None else each.grad for each in inputs]
        return self._ops(dist.isend, grads, -1)

    def _ops(self, operation: Any, tensors: list[Tensor], towards: int) -> list[dist.P2POp]:
        peer = self.stage_index + towards
        return [
            dist.P2POp(operation, each.detach().contiguous(), group=self.group, group_peer=peer) for each in tensors
        ]


def _differentiable(payload: Any) -> list[Tensor]:
    return [each for each in tensors_of(payload) if each.requires_grad]


def _tokens(batch: MicroBatch) -> int:
    return batch.inputs["input_ids"].numel() + batch.inputs["labels"].numel()
