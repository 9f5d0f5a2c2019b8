"""The environment that each worker starts in."""

import os
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from loadmaster.config.devices import Device
from loadmaster.hardware.host import cores, cores_are_shared
from loadmaster.hardware.overhead import ALLOCATOR_SETTINGS
from loadmaster.hardware.peers import nccl_settings
from loadmaster.launch.failures import AllocatorError, BrokenLinkError

# By default glibc hands freed activations back to the kernel, and each micro-batch faults them in again.
# Its caches of small blocks hold the scraps that aligning a tensor leaves, which keep freed tensors from merging.
_MALLOC = {"hugetlb": 1, "mmap_max": 0, "trim_threshold": 2**32, "tcache_count": 0, "mxfast": 0}
CPU_ALLOCATOR = ":".join(f"glibc.malloc.{name}={value}" for name, value in _MALLOC.items())


def usual_tuning(processes: int, one_machine: bool) -> dict[str, str]:
    """Return the variables that give each process its share of the cores, and on one machine only loopback."""
    loopback = next((name for _, name in socket.if_nameindex() if name in {"lo", "lo0"}), "lo")
    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback) if one_machine else {}
    return {"OMP_NUM_THREADS": str(max(1, cores() // processes))} | interfaces


def worker_environment(rank: int, devices: Sequence[Device], processes: int | None = None) -> dict[str, str]:
    """Return what a worker adds to this process's environment. Tuning that the user has set stays as it is.

    `devices` are those of all nodes, by rank, and `processes` is how many workers this node has.
    """
    on_gpus = devices[0].is_gpu
    local = [device for device in devices if device.node == devices[rank].node]
    tuning = usual_tuning(processes or len(local), len(local) == len(devices)) | nccl_settings(local, os.environ)
    if not on_gpus:
        tuning["GLIBC_TUNABLES"] = CPU_ALLOCATOR
        # A thread that spins at a barrier keeps the core from the one that it waits for. On idle cores it is faster.
        if os.environ.get("OMP_NUM_THREADS", tuning["OMP_NUM_THREADS"]) != "1" and cores_are_shared():
            tuning["OMP_WAIT_POLICY"] = "PASSIVE"
    elif not ALLOCATOR_SETTINGS & os.environ.keys():
        # Micro-batches differ in size, which fragments fixed segments.
        tuning["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return {name: value for name, value in tuning.items() if name not in os.environ} | {
        "RANK": str(rank),
        "LOCAL_RANK": str(local.index(devices[rank])),
        "WORLD_SIZE": str(len(devices)),
        # UUIDs mean the same GPUs in any order. CPU workers see none.
        "CUDA_VISIBLE_DEVICES": ",".join(device.uuid for device in local if device.uuid),
        # Workers import what this process would, and nothing that merely lies in the working folder.
        "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        "PYTHONSAFEPATH": "1",
        # Everything has been downloaded, so no rank asks the hub again or fetches a kernel to run.
        "HF_HUB_OFFLINE": "1",
        "USE_HUB_KERNELS": "NO",
        "HF_DEACTIVATE_ASYNC_LOAD": "1",  # The plan has room for one weight on its way, not one for each thread.
    }


class Workaround(NamedTuple):
    name: str  # Of what is got round.
    text: str
    variables: dict[str, str]


def find_workaround(error: Exception, environment: Mapping[str, str]) -> Workaround | None:
    """Find the variables with which workers may get past an error, unless the user or an earlier try has set them."""
    if isinstance(error, BrokenLinkError) and environment.get("NCCL_P2P_DISABLE") != "1":
        return Workaround(
            "links", "through host memory (NCCL_P2P_DISABLE=1), which is slower", {"NCCL_P2P_DISABLE": "1"}
        )
    if isinstance(error, AllocatorError) and not ALLOCATOR_SETTINGS & environment.keys():
        fixed = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}
        return Workaround("allocator", "with fixed segments, which waste more memory", fixed)
    return None
