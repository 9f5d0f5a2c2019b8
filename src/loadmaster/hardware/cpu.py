"""CPU workers as devices."""

import os
import re
import sys
from pathlib import Path

import psutil

from loadmaster.config.devices import Device, Rates
from loadmaster.hardware import host

# One recent server core. Measuring at each start would let the plan, and so the dropout masks, vary between runs.
_CORE_TFLOPS = 0.15
_CORE_MEMORY_GBPS = 20.0
_LOOPBACK_GBPS = 2.0
_WATCH_SECONDS = 0.1
_SHARED_PERCENT = 40  # Of one core.


def cores() -> int:
    """Count the physical cores that this process may keep busy, under its affinity and its cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    limits = (allowed or 1, psutil.cpu_count(logical=False), host.cpu_quota())
    return max(1, int(min(limit for limit in limits if limit)))


def cores_are_shared() -> bool:
    """Say whether a quota or another program, watched for a moment, leaves this one less than the cores it sees."""
    loads = psutil.cpu_percent(_WATCH_SECONDS, percpu=True)
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(loads))
    return host.cpu_quota() is not None or sum(loads[cpu] for cpu in allowed if cpu < len(loads)) > _SHARED_PERCENT


def keep_to_own_cores(place: int, workers: int, threads: int) -> None:
    """Pin a worker to its cores. Linux would wake it on the core of the one that sent to it, which they then share."""
    if sys.platform != "linux" or workers < 2 or threads != cores() // workers:
        return

    def first_sibling(cpu: int) -> int:
        siblings = host.read_or_empty(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        return int(re.split("[,-]", siblings)[0] or cpu)

    allowed = sorted(os.sched_getaffinity(0), key=first_sibling)
    os.sched_setaffinity(0, allowed[place * len(allowed) // workers : (place + 1) * len(allowed) // workers])


def cpu_workers(count: int, budget_bytes: int | None) -> tuple[Device, ...]:
    """Describe CPU workers. Without a budget, each gets an equal part of the RAM that this process may use."""
    share = cores() / count
    rates = Rates(
        half_tflops=_CORE_TFLOPS * share,
        fp32_tflops=_CORE_TFLOPS * share,
        memory_gbps=_CORE_MEMORY_GBPS * share**0.5,  # Cores share the memory channels.
        pcie_gbps=_LOOPBACK_GBPS,
        peer_copies=True,
    )
    capacity, free = budget_bytes or host.total_bytes() // count, budget_bytes or host.available_bytes() // count
    return tuple(
        Device(kind="cpu", index=index, name="cpu", capacity_bytes=capacity, free_bytes=free, rates=rates)
        for index in range(count)
    )
