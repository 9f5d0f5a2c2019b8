"""Replicas of the whole model on DDP, with one gradient reduction a step."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from loadmaster.parallel.mesh import ParallelModel, Transform


class DataParallel(Transform):
    def apply(self, parallel: ParallelModel) -> None:
        self._parameters = [each for each in parallel.model.parameters() if each.requires_grad]
        self._bucket_views: dict[Tensor, Tensor] = {}
        for parameter in self._parameters:
            dist.broadcast(parameter.detach(), src=0)
            parameter.register_post_accumulate_grad_hook(self._move_into_bucket)
        self._ddp = parallel.training_root = DistributedDataParallel(
            parallel.root,
            init_sync=False,  # Every rank has read the frozen weights itself.
            broadcast_buffers=False,  # That is a collective in each forward pass, and ranks run unlike numbers.
            find_unused_parameters=True,  # Experts and dropped layers differ from rank to rank.
            gradient_as_bucket_view=True,
        )

    @contextlib.contextmanager
    def micro_step(self, last: bool) -> Iterator[None]:
        with contextlib.nullcontext() if last else self._ddp.no_sync():
            yield
        if last:
            self._bucket_views |= {each: each.grad for each in self._parameters if each.grad is not None}

    def _move_into_bucket(self, parameter: Tensor) -> None:
        """Keep a gradient in its bucket. Until the last micro-batch, DDP would hold it twice.

        Zeroing the buckets would avoid that too, but then the optimizer would step weights that no rank used.
        """
        view = self._bucket_views.get(parameter)
        if view is not None and parameter.grad is not None and parameter.grad is not view:
            parameter.grad = view.copy_(parameter.grad)
