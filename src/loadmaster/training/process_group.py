"""The process group of a run's workers, and a test of its links before anything depends on them."""

import itertools
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from loadmaster.config.errors import RunError, first_line
from loadmaster.config.plan import Plan
from loadmaster.hardware.host import keep_to_own_cores
from loadmaster.hardware.overhead import expands_segments
from loadmaster.launch.failures import AllocatorError, BrokenLinkError
from loadmaster.launch.lifetime import deadline
from loadmaster.parallel.collectives import gather

# A rank waits while another saves or generates. A dead or hung one is noticed by the parent, not by this.
_PATIENCE = timedelta(hours=6)
_START_SECONDS = 600  # NCCL sets itself up in its first call, which can take minutes on a large or cold machine.
_TEST_SECONDS = 60
_TEST_ELEMENTS = 2**18


def join(plan: Plan, rank: int, store: str) -> torch.device:
    """Join the process group, and return this rank's device. On one machine the rendezvous is a file, not a port."""
    on_gpu = plan.devices[rank].is_gpu
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
        _check_allocator(device)
    if plan.parallel.distributed:
        dist.init_process_group(
            plan.devices[rank].backend.process_group,
            store=_open_store(store, len(plan.devices)),
            rank=rank,
            world_size=len(plan.devices),
            timeout=_PATIENCE,
        )
        if not on_gpu:
            neighbours = sum(each.node == plan.devices[rank].node for each in plan.devices)
            keep_to_own_cores(int(os.environ["LOCAL_RANK"]), neighbours, torch.get_num_threads())
    return device


def _check_allocator(device: torch.device) -> None:
    try:
        torch.empty(1, device=device)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or not expands_segments(os.environ):
            raise
        raise AllocatorError(
            f"CUDA allocates nothing with expandable segments here: {first_line(error)}.",
            "take expandable_segments:True out of PYTORCH_CUDA_ALLOC_CONF or PYTORCH_ALLOC_CONF.",
        ) from error


def _open_store(store: str, ranks: int) -> dist.Store:
    if store.startswith("/"):
        return dist.FileStore(store, ranks)
    address, _, prefix = store.partition("/")
    host, _, port = address.rpartition(":")
    return dist.PrefixStore(prefix, dist.TCPStore(host, int(port), timeout=_PATIENCE))


def check_links(plan: Plan, rank: int, device: torch.device) -> None:
    """Test the links, since broken peer-to-peer copies raise no error: they hang, or arrive as zeros."""
    if plan.parallel.device_mapped and device.type == "cuda":
        with deadline(_TEST_SECONDS, _broken("a copy between two GPUs did not arrive")):
            _check_copies(plan)
    elif plan.processes > 1:
        gather(None)  # Every rank has started.
        _check_collectives(plan, rank, device)


def _pattern(number: int) -> torch.Tensor:
    return (torch.arange(_TEST_ELEMENTS) % 251 + 1.0) * (number + 1)


def _check_copies(plan: Plan) -> None:
    for source, target in itertools.permutations(range(len(plan.devices)), 2):
        if not _pattern(source).cuda(source).cuda(target).cpu().equal(_pattern(source)):
            raise BrokenLinkError(
                f"a copy from {plan.devices[source]} to {plan.devices[target]} arrived with other values.",
                "use --layout pipeline, which can send through host memory, or turn off the IOMMU and PCIe ACS.",
            )


def _check_collectives(plan: Plan, rank: int, device: torch.device) -> None:
    def arrived(start: Callable[[], list[Any]], result: torch.Tensor) -> torch.Tensor:
        """Wait for a collective. NCCL connects while a call starts, and only the copy after that tests the links."""
        with deadline(_START_SECONDS, unstarted):
            works = start()
            gather(None)
        with deadline(_TEST_SECONDS, late):
            for work in works:
                work.wait()
            return result.cpu()

    ranks, own = plan.processes, plan.devices[rank]
    late = _broken(f"a test message between the devices did not arrive at {own} in time")
    unstarted = RunError(
        f"NCCL did not finish starting on {own} within {_START_SECONDS // 60} minutes.",
        "run it with NCCL_DEBUG=INFO to see where it stops. Between nodes, the usual causes are a firewall and the "
        "wrong NCCL_SOCKET_IFNAME.",
    )
    sent, summed = _pattern(rank).to(device), _pattern(rank).to(device)
    received = torch.zeros(_TEST_ELEMENTS, device=device)
    ring = [dist.P2POp(dist.isend, sent, (rank + 1) % ranks), dist.P2POp(dist.irecv, received, (rank - 1) % ranks)]
    total = arrived(lambda: [dist.all_reduce(summed, async_op=True)], summed)
    if not arrived(lambda: dist.batch_isend_irecv(ring), received).equal(_pattern((rank - 1) % ranks)):
        raise _broken(f"a copy from {plan.devices[rank - 1]} to {own} arrived with other values")
    if not total.allclose(_pattern(ranks * (ranks + 1) // 2 - 1)):
        raise _broken(f"a sum over the devices came out wrong on {own}")


def _broken(finding: str) -> BrokenLinkError:
    return BrokenLinkError(
        f"{finding}, so training would hang or be wrong.",
        "run `loadmaster check`. The usual causes are an IOMMU or PCIe ACS, and between nodes a firewall or the "
        "wrong NCCL_SOCKET_IFNAME.",
    )
