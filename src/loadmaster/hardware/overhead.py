"""What the driver and the allocator add to the bytes of tensors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

MARGIN = 0.03  # A plan fits if its predicted total, and this share more, is within each device's free memory.

_MIB = 2**20
_CUBLAS_BYTES = 18 * _MIB  # Workspaces for the forward and the backward thread, from torch's allocator.
CONTEXT_BYTES = 768 * _MIB  # The CUDA context, loaded kernels and the driver's reserve.
_NCCL_BYTES = 256 * _MIB
_SLACK = 0.1  # Free blocks that the default allocator holds on to, as a share of what is allocated.
_EXPANDABLE_SLACK = 0.03  # The same with expandable segments, which our workers use.

Bytes = TypeVar("Bytes", float, "NDArray[np.float64]")


@dataclass(frozen=True, kw_only=True)
class Footprint:
    on_gpu: bool
    stock: bool
    communicates: bool
    largest_bytes: float  # The largest short-lived allocation.

    def allocated(self, tensors: Bytes) -> Bytes:
        """As `torch.cuda.max_memory_allocated`."""
        return tensors + _CUBLAS_BYTES * self.on_gpu

    def total(self, tensors: Bytes) -> Bytes:
        """As nvidia-smi. A CPU worker counts tensors only."""
        if not self.on_gpu:
            return tensors
        fixed = CONTEXT_BYTES + _NCCL_BYTES * self.communicates
        if self.stock:  # Segments never merge, so the largest one lies idle while smaller ones are cut anew.
            return self.allocated(tensors) * (1 + _SLACK) + self.largest_bytes + fixed
        return self.allocated(tensors) * (1 + _EXPANDABLE_SLACK) + fixed

    def needed(self, tensors: Bytes) -> Bytes:
        return self.total(tensors) * (1 + MARGIN)
