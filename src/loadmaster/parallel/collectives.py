"""What ranks exchange outside torch's engines. Host values travel over gloo, so no GPU is waited for."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from loadmaster.parallel.compat import handed_back

_BUCKET_BYTES = 2**22


def gather[T](value: T) -> list[T]:
    """Return every rank's value, on every rank."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def any_rank(flags: Sequence[bool]) -> list[bool]:
    """Say, for each flag, whether some rank has it set."""
    counts = torch.tensor(flags, dtype=torch.int32)
    if dist.is_initialized() and len(flags):
        total(counts)
    return counts.bool().tolist()


def total(value: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    with handed_back(value):
        dist.all_reduce(value, group=group)
    return value


def sum_gradients(weights: Sequence[Tensor], group: dist.ProcessGroup | None) -> None:
    """Sum the weights' gradients over the group. Small ones travel together, and a missing one counts as zero."""
    buckets: list[list[Tensor]] = []
    filled = 0
    for weight in weights:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        if not buckets or filled + weight.nbytes > _BUCKET_BYTES or weight.dtype != buckets[-1][0].dtype:
            buckets.append([])
            filled = 0
        buckets[-1].append(weight.grad)
        filled += weight.nbytes
    for bucket in buckets:
        if len(bucket) == 1 and bucket[0].is_contiguous():
            total(bucket[0], group)
            continue
        sums = total(torch.cat([each.flatten() for each in bucket]), group)
        for gradient, summed in zip(bucket, sums.split([each.numel() for each in bucket]), strict=True):
            gradient.copy_(summed.view_as(gradient))
