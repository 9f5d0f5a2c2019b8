"""`ddp`: a replica on each device, and one gradient reduction per step."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from loadmaster.data.collation import MicroBatch
from loadmaster.hardware.devices import Device
from loadmaster.layouts import speed
from loadmaster.layouts.replica import replica_timeline
from loadmaster.layouts.setting import Choice, Estimate, Holding, Setting
from loadmaster.step.objective import Objective


def choices(setting: Setting, devices: tuple[Device, ...]) -> Iterator[Choice]:
    yield Choice(layout="ddp", devices=devices)


def estimate(setting: Setting, choice: Choice) -> Estimate:
    load, shares = speed.share_out(setting, choice)
    one = setting.measures.memory(load.worst_size, choice.recompute, cast=False)
    forward, backward = speed.pass_seconds(setting, choice, load.size, cast=False)
    weights = setting.structure.weights
    reduced_bytes = weights.trainable.sum() * setting.reduce_itemsize
    reduction = 2 * speed.ring_seconds(reduced_bytes, len(shares), setting.machine.bandwidth(choice.devices))
    # The reduction runs beside the last backward pass.
    busy = (load.passes * (forward + backward)).max(axis=1)
    last = backward.max(axis=1)
    update = speed.update_seconds(setting, weights.trainable_bytes.sum(), choice.devices)
    timeline = replica_timeline(setting, choice, one, load.passes.max() > 1, load.worst_size)
    return Estimate(
        choice=choice,
        seconds=float((busy - last + speed.overlapped(last, reduction)).mean()) + update,
        holdings=[Holding(choice.devices, timeline)],
        footprint=setting.footprint(choice, one),
        load=load,
        shares=shares,
    )


class Replicated:
    def __init__(self, objective: Objective) -> None:
        self.gradient_divisor = dist.get_world_size()
        self._trainable = [each for each in objective.parameters() if each.requires_grad]
        self._bucket_views: dict[Tensor, Tensor] = {}
        for parameter in self._trainable:
            dist.broadcast(parameter.detach(), src=0)
            parameter.register_post_accumulate_grad_hook(self._move_into_bucket)
        self._ddp = DistributedDataParallel(
            objective,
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
            self._bucket_views |= {each: each.grad for each in self._trainable if each.grad is not None}

    def __call__(self, batch: MicroBatch, weight: Tensor) -> Tensor:
        return self._ddp(batch, weight)

    def total(self, value: Tensor) -> Tensor:
        dist.all_reduce(value)
        return value

    def _move_into_bucket(self, parameter: Tensor) -> None:
        """Until the last micro-batch, DDP would hold each gradient twice: by itself and in its bucket.

        Zeroing the buckets would avoid that too, but then the optimizer would step weights that no rank used.
        """
        view = self._bucket_views.get(parameter)
        if view is not None and parameter.grad is not None and parameter.grad is not view:
            parameter.grad = view.copy_(parameter.grad)
