"""What the driver, NCCL and the allocators add to the bytes of tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loadmaster.config.devices import MARGIN, Device

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


_MIB = 2**20
_CUBLAS_BYTES = 18 * _MIB  # Workspaces for the forward and the backward thread, from torch's allocator.
CONTEXT_BYTES = 768 * _MIB  # The CUDA context, loaded kernels and the driver's reserve.
# NCCL's buffers grow with its channels. A communicator was measured at 544 to 688 MB on NVLinked A100s, which use 24;
# PCIe and a bridged pair use a few.
_NVLINK_COMMUNICATOR_BYTES = 688 * _MIB
_PCIE_COMMUNICATOR_BYTES = 256 * _MIB
_MANY_CHANNELS_GBPS = 150
_SLACK = 0.1  # Free blocks that the default allocator holds on to, as a share of what is allocated.
_EXPANDABLE_SLACK = 0.03  # The same with expandable segments, which our workers use.


def communicator_bytes(device: Device) -> int:
    """Estimate the GPU memory that each NCCL communicator takes."""
    fast = device.nvlink_group is not None and device.rates.nvlink_gbps >= _MANY_CHANNELS_GBPS
    return _NVLINK_COMMUNICATOR_BYTES if fast else _PCIE_COMMUNICATOR_BYTES


def pinned_bytes(size_bytes: int) -> int:
    """Round a request as torch's allocator of pinned host memory does, up to a power of two."""
    return 1 << (size_bytes - 1).bit_length() if size_bytes else 0


@dataclass(frozen=True, kw_only=True)
class Footprint:
    on_gpu: bool
    fixed_segments: bool  # torch's default, in place of the expandable ones that our workers ask for.
    nccl_bytes: int
    largest_bytes: float  # The largest short-lived allocation.

    def allocated[Bytes: (float, NDArray[np.float64])](self, tensors: Bytes) -> Bytes:
        """Estimate what `torch.cuda.max_memory_allocated` shows."""
        return tensors + (_CUBLAS_BYTES if self.on_gpu else 0)

    def total[Bytes: (float, NDArray[np.float64])](self, tensors: Bytes) -> Bytes:
        """Estimate what nvidia-smi shows. A CPU worker counts tensors only."""
        if not self.on_gpu:
            return tensors
        fixed = CONTEXT_BYTES + self.nccl_bytes
        if self.fixed_segments:  # Segments never merge, so the largest one lies idle while smaller ones are cut anew.
            return self.allocated(tensors) * (1 + _SLACK) + self.largest_bytes + fixed
        return self.allocated(tensors) * (1 + _EXPANDABLE_SLACK) + fixed

    def needed[Bytes: (float, NDArray[np.float64])](self, tensors: Bytes) -> Bytes:
        return self.total(tensors) * (1 + MARGIN)


ALLOCATOR_SETTINGS = frozenset({"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"})


def expands_segments(environment: Mapping[str, str]) -> bool:
    """Say whether torch's CUDA allocator is told to use expandable segments."""
    return any("expandable_segments:True" in environment.get(name, "").replace(" ", "") for name in ALLOCATOR_SETTINGS)
