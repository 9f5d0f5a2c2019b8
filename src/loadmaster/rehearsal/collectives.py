"""NCCL becomes gloo between real processes, which meet through a file and listen on loopback only."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from loadmaster.rehearsal.cuda.gpus import VirtualGpus
from loadmaster.rehearsal.patching import Patches, overridden
from loadmaster.tracing.compat import functions_disabled, modes_disabled

_BOTH = "cpu:gloo,cuda:gloo"


def use_gloo(patches: Patches, gpus: VirtualGpus, rendezvous: Path) -> None:
    nccl_only = gpus.nccl_only_groups

    def initialise(real: Any, backend: str | None = None, *_: Any, timeout: Any = None, **__: Any) -> None:
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        store = dist.FileStore(str(rendezvous), ranks)
        real(_BOTH, store=store, rank=rank, world_size=ranks, timeout=timeout)
        if backend is None or "gloo" not in backend:
            nccl_only.add(_world())

    def new_group(
        real: Any, ranks: Any = None, _: Any = None, backend: Any = None, *__: Any, group_desc: Any = None, **___: Any
    ) -> Any:
        group = real(ranks, group_desc=group_desc)
        inherits = backend is None or backend == _BOTH  # As `get_backend` gives it.
        if isinstance(group, dist.ProcessGroup) and (_world() in nccl_only if inherits else "gloo" not in backend):
            nccl_only.add(group.group_name)
        return group

    def batch(real: Any, operations: Any) -> Any:
        with overridden(gpus.thread, "in_p2p_batch", True):
            return real(operations)

    def barrier(real: Any, group: Any = None, async_op: bool = False, **_: Any) -> Any:
        with modes_disabled():
            return dist.all_reduce(torch.zeros(1), group=group, async_op=async_op)

    def really(real: Any, *args: Any, **options: Any) -> Any:
        with modes_disabled(), functions_disabled():  # Pickles must arrive whole, however large.
            return real(*args, **options | ({"device": None} if "device" in options else {}))

    for name in ("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"):
        patches.wrap_everywhere(dist, name, really)
    patches.wrap_everywhere(dist, "init_process_group", initialise)
    patches.wrap_everywhere(dist, "new_group", new_group)
    patches.wrap_everywhere(dist, "barrier", barrier)
    patches.wrap_everywhere(dist, "batch_isend_irecv", batch)
    patches.set(dist, "is_nccl_available", lambda: True)


def _world() -> str:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.group_name


def bucket_by_gpu(patches: Patches) -> None:
    """Keep each of DDP's buckets to one GPU, for a rank with several. It takes all virtual ones for the CPU."""
    spread: list[Any] = []

    def by_gpu(tensors: list[torch.Tensor]) -> list[list[int]]:
        devices = [tensor.device for tensor in tensors]
        return [[place for place, each in enumerate(devices) if each == device] for device in dict.fromkeys(devices)]

    def broadcast(real: Any, group: Any, tensors: list[torch.Tensor], *rest: Any) -> None:
        for places in by_gpu(tensors):
            real(group, [tensors[place] for place in places], *rest)

    def assign(real: Any, tensors: list[torch.Tensor], limits: list[int], sparse: Any = ()) -> Any:
        buckets, sizes = [], []
        for places in by_gpu(tensors):
            found, of_each = real([tensors[place] for place in places], limits, [sparse[at] for at in places if sparse])
            buckets += [[places[at] for at in bucket] for bucket in found]
            sizes += of_each
        return buckets, sizes

    def wrap(real: Any, wrapper: Any, *args: Any, **options: Any) -> None:
        real(wrapper, *args, **options)
        if wrapper.is_multi_device_module:
            spread.append(wrapper.reducer)

    patches.wrap(dist, "_broadcast_coalesced", broadcast)
    patches.wrap(dist, "_compute_bucket_assignment_by_size", assign)
    patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__", wrap)
    patches.wrap(dist.Reducer, "_rebuild_buckets", lambda real, reducer: reducer not in spread and real(reducer))
