"""The RAM and cores that this process may use under a container's or a job's cgroup, and CPU workers as devices."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

from loadmaster.config.devices import Device, Rates

_PROC = Path("/proc/self")


@dataclass(frozen=True, kw_only=True)
class _MemoryFiles:
    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # Keys of memory.stat. Shared memory is in none of them, since it cannot be dropped.


_V1 = _MemoryFiles(
    limits=("memory.limit_in_bytes",),
    usage="memory.usage_in_bytes",
    reclaimable=("total_active_file", "total_inactive_file"),
)
_V2 = _MemoryFiles(
    limits=("memory.max", "memory.high"),  # Above the second, a process is throttled to a crawl.
    usage="memory.current",
    reclaimable=("active_file", "inactive_file", "slab_reclaimable"),
)


def total_bytes() -> int:
    """Return the machine's RAM, or the tightest cgroup limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def available_bytes() -> int:
    """Return what can still be allocated. Page cache that the kernel would drop counts as available."""
    return min([psutil.virtual_memory().available, *(max(0, limit - used) for limit, used in _memory_limits())])


def cpu_quota() -> float | None:
    """Return the tightest CPU quota, in cores, or None if there is none."""
    quotas = []
    for cgroup in _cgroups("cpu"):
        text = (
            read_or_empty(cgroup / "cpu.max")
            or f"{read_or_empty(cgroup / 'cpu.cfs_quota_us')} {read_or_empty(cgroup / 'cpu.cfs_period_us')}"
        )
        if found := re.fullmatch(r"(\d+) ([1-9]\d*)", text):  # No quota reads `max` in v2, and -1 in v1.
            quotas.append(int(found[1]) / int(found[2]))
    return min(quotas, default=None)


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield each level's limit, and the bytes charged to it that cannot be reclaimed."""
    for cgroup in _cgroups("memory"):
        files = _V2 if read_or_empty(cgroup / _V2.usage) else _V1
        stat = dict(re.findall(r"(\w+) (\d+)", read_or_empty(cgroup / "memory.stat")))
        # v1 also states the limit of ancestors that a container's mount does not show.
        limits = [*(read_or_empty(cgroup / name) for name in files.limits), stat.get("hierarchical_memory_limit", "")]
        used = int(read_or_empty(cgroup / files.usage) or 0) - sum(int(stat.get(key, 0)) for key in files.reclaimable)
        yield from ((int(limit), max(0, used)) for limit in limits if limit.isdigit())


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup and those of its ancestors, in v1 and in v2."""
    paths = {}
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):(.*)$", read_or_empty(_PROC / "cgroup")):
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = re.findall(r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", read_or_empty(_PROC / "mountinfo"))
    for root, mount_point, kind, options in mounts:
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # Docker mounts the container's own cgroup as the root, while the path may still be the host's.
        root = _unescaped(root)
        below = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else PurePosixPath()
        yield from (Path(_unescaped(mount_point), level) for level in (below, *below.parents))


def _unescaped(field: str) -> str:
    """Undo mountinfo's octal escapes of spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), field)


def read_or_empty(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape").strip()
    return ""


# One recent server core. Measuring at each start would let the plan, and so the dropout masks, vary between runs.
_CORE_TFLOPS = 0.15
_CORE_MEMORY_GBPS = 20.0
_LOOPBACK_GBPS = 2.0
_WATCH_SECONDS = 0.1
_SHARED_PERCENT = 40  # Of one core.


def cores() -> int:
    """Count the physical cores that this process may keep busy, under its affinity and its cgroup's quota."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    limits = (allowed or 1, psutil.cpu_count(logical=False), cpu_quota())
    return max(1, int(min(limit for limit in limits if limit)))


def cores_are_shared() -> bool:
    """Say whether a quota or another program, watched for a moment, leaves this one less than the cores it sees."""
    loads = psutil.cpu_percent(_WATCH_SECONDS, percpu=True)
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(loads))
    return cpu_quota() is not None or sum(loads[cpu] for cpu in allowed if cpu < len(loads)) > _SHARED_PERCENT


def keep_to_own_cores(place: int, workers: int, threads: int) -> None:
    """Pin a worker to its cores. Linux would wake it on the core of the one that sent to it, which they then share."""
    if sys.platform != "linux" or workers < 2 or threads != cores() // workers:
        return

    def first_sibling(cpu: int) -> int:
        siblings = read_or_empty(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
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
    capacity, free = budget_bytes or total_bytes() // count, budget_bytes or available_bytes() // count
    return tuple(
        Device(kind="cpu", index=index, name="cpu", capacity_bytes=capacity, free_bytes=free, rates=rates)
        for index in range(count)
    )
