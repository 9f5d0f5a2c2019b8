"""FSDP2's two exchanges on CPU workers, in place."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from loadmaster.parallel.compat import handed_back


class HostGather:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        """Each rank's part lies in its place already. gloo's own gather would go through a second buffer."""
        with handed_back(output_tensor):
            for work in [
                dist.broadcast(part, group=group, group_src=rank, async_op=True)
                for rank, part in enumerate(output_tensor.chunk(group.size()))
            ]:
                work.wait()  # type: ignore[union-attr]  # It is None only outside the group.
            del work


class HostReduction(HostGather):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any) -> None:  # type: ignore[override]
        """gloo scatters by reducing a copy of the whole, and this buffer is FSDP2's to spend."""
        with handed_back(input_tensor):
            dist.all_reduce(input_tensor, op, group)
        output_tensor.copy_(input_tensor.chunk(group.size())[group.rank()])
