"""NCCL becomes gloo between real processes, which meet through a file and listen on loopback only."""

import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from loadmaster.rehearsal.patching import Patches
from loadmaster.simulation.compat import functions_disabled, modes_disabled


def use_gloo(patches: Patches, folder: Path) -> None:
    def initialise(real: Any, *_: Any, timeout: Any = None, **__: Any) -> None:
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        store = dist.FileStore(str(folder / "rendezvous"), ranks)
        real("cpu:gloo,cuda:gloo", store=store, rank=rank, world_size=ranks, timeout=timeout)

    def new_group(real: Any, ranks: Any = None, *_: Any, group_desc: Any = None, **__: Any) -> Any:
        return real(ranks, group_desc=group_desc)

    def barrier(real: Any, group: Any = None, async_op: bool = False, **_: Any) -> Any:
        return dist.all_reduce(torch.zeros(1), group=group, async_op=async_op)

    def really(real: Any, *args: Any, **options: Any) -> Any:
        with modes_disabled(), functions_disabled():  # Pickles must arrive whole, however large.
            return real(*args, **options | ({"device": None} if "device" in options else {}))

    for name in ("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"):
        patches.wrap_everywhere(dist, name, really)
    patches.wrap_everywhere(dist, "init_process_group", initialise)
    patches.wrap_everywhere(dist, "new_group", new_group)
    patches.wrap_everywhere(dist, "barrier", barrier)
    patches.set(dist, "is_nccl_available", lambda: True)
