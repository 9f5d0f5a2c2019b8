"""The process group of a run's workers."""

from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist

from loadmaster.plans import Plan

# A rank waits while another saves or generates. A dead one is noticed by the parent, not by this.
_PATIENCE = timedelta(hours=6)

T = TypeVar("T")


def join(plan: Plan, rank: int, folder: Path) -> torch.device:
    """Meet the other ranks through a file, so that no port is opened for it, and return this one's device."""
    on_gpu = plan.devices[rank].kind == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    if plan.layout != "single":
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.FileStore(str(folder / "rendezvous"), len(plan.devices)),
            rank=rank,
            world_size=len(plan.devices),
            timeout=_PATIENCE,
            device_id=device if on_gpu else None,
        )
    return device


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
