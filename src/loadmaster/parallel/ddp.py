"""`ddp`: a replica on each device, and one gradient reduction per step."""

import contextlib
from collections.abc import Callable, Iterator

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.batching.feed import Share
from loadmaster.parallel.collectives import total
from loadmaster.parallel.engine import Engine, RankContext


class Replicated(Engine):
    def __init__(self, context: RankContext) -> None:
        super().__init__(context)
        self.gradient_divisor = dist.get_world_size()
        self._bucket_views: dict[Tensor, Tensor] = {}
        for parameter in self.parameters.values():
            dist.broadcast(parameter.detach(), src=0)
            parameter.register_post_accumulate_grad_hook(self._move_into_bucket)
        self._ddp = DistributedDataParallel(
            self.objective,
            init_sync=False,  # Every rank has read the frozen weights itself.
            broadcast_buffers=False,  # That is a collective in each forward pass, and ranks run unlike numbers.
            find_unused_parameters=True,  # Experts and dropped layers differ from rank to rank.
            gradient_as_bucket_view=True,
        )

    def accumulate(self, share: Share, weight: Tensor, after_pass: Callable[[], None]) -> Tensor:
        return total(super().accumulate(share, weight, after_pass))

    @contextlib.contextmanager
    def micro_step(self, last: bool) -> Iterator[None]:
        with contextlib.nullcontext() if last else self._ddp.no_sync():
            yield
        if last:
            self._bucket_views |= {each: each.grad for each in self.parameters.values() if each.grad is not None}

    def loss(self, batch: MicroBatch, weight: Tensor) -> Tensor:
        return self._ddp(batch, weight)

    def held_bytes(self) -> int:
        return super().held_bytes() + sum(each.nbytes for each in self.parameters.values())  # DDP's buckets.

    def _move_into_bucket(self, parameter: Tensor) -> None:
        """Until the last micro-batch, DDP would hold each gradient twice: by itself and in its bucket.

        Zeroing the buckets would avoid that too, but then the optimizer would step weights that no rank used.
        """
        view = self._bucket_views.get(parameter)
        if view is not None and parameter.grad is not None and parameter.grad is not view:
            parameter.grad = view.copy_(parameter.grad)
