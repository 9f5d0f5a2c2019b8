"""Every private torch name that this package relies on. tests/training/test_meter.py guards them."""

from typing import Any

import torch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig


def start_recording_allocations() -> None:
    """Have torch's profiler note this thread's CPU allocations, and no operators, which would be slow."""
    config = ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    torch.autograd._enable_profiler_legacy(config)
    torch.autograd._enable_record_function(False)


def stop_recording_allocations() -> list[int]:
    """Stop recording, and return the size of each allocation in order, negative for a release."""
    torch.autograd._enable_record_function(True)
    threads = torch.autograd._disable_profiler_legacy()
    return [event.cpu_memory_usage() for events in threads for event in events]


def stored_at(file_name: str, offset: int, length: int) -> Any:
    """Build the entry by which a checkpoint's index finds one tensor."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file_name, offset, length)


# All that the index of a `torch.distributed.checkpoint` is made of, besides dtypes. tests/training/test_resuming.py
# guards these.
INDEX_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}
