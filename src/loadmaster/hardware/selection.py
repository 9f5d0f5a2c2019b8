"""Turning `--devices` and its companions into a machine."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from loadmaster.config import options as kinds
from loadmaster.config.devices import GIB, Device, Machine, is_taken, size
from loadmaster.config.errors import InputError, Log, RunError
from loadmaster.config.options import convert_fields, option, several, whole
from loadmaster.hardware import host
from loadmaster.hardware.catalogue import described_gpu
from loadmaster.hardware.host import cpu_workers
from loadmaster.hardware.visibility import is_mig

MAX_DEVICES_A_NODE = 1024
MAX_DEVICES = 16384
_SIZE = r"(\d+(?:\.\d+)?)\s*([kmgt])(i?)b?"
_GROUP = re.compile(r"(?:(\d+)\s*[x×*]\s*)?(.+)", re.IGNORECASE)

FindGpus = Callable[[], Sequence[Device]]


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What the user says about the devices."""

    devices: tuple[str, ...] | None = option(
        None,
        several(kinds.WORD),
        "Local GPUs as 0,2; CPU workers as 2xcpu or 2xcpu:3GiB; to plan, a machine as 8xA100-80GB. "
        "Default: all usable GPUs, else the CPU.",
    )
    nodes: int = option(1, whole(1, MAX_DEVICES), "So many such machines. To train, run the command once on each.")
    rendezvous: str | None = option(
        None, kinds.TEXT, "HOST:PORT of the first node, or none. Default: from torchrun, Slurm or MASTER_ADDR."
    )
    node_rank: int | None = option(None, whole(0, MAX_DEVICES), "This node's number, from 0. Default: likewise.")
    reserve: tuple[str, ...] = option((), several(kinds.TEXT), "Keep room on a GPU, as 0:4GiB, or 2GiB on all.")
    host_memory: str | None = option(None, kinds.TEXT, "A described node's free RAM. Default: 3 × its GPUs'.")
    link_speed: float | None = option(None, kinds.POSITIVE, "Measured all-reduce bus bandwidth in a node, in GB/s.")
    network_speed: float | None = option(None, kinds.POSITIVE, "The same between nodes.")

    def __post_init__(self) -> None:
        convert_fields(self)


def select_machine(hardware: Hardware, find_gpus: FindGpus, log: Log) -> Machine:
    """Build the machine. `find_gpus` lists the visible GPUs, and is called only if they matter."""
    node = _reserved(_node(",".join(hardware.devices or ()), find_gpus, log), hardware.reserve)
    if len(node) * hardware.nodes > MAX_DEVICES:
        raise InputError(
            f"{hardware.nodes} nodes of {len(node)} devices are more than the limit of {MAX_DEVICES:,}.", "plan fewer."
        )
    described = node[0].is_gpu and node[0].uuid is None
    host_bytes = usual_host_bytes(node) if described else host.available_bytes()
    return Machine(
        devices=tuple(replace(device, node=number) for number in range(hardware.nodes) for device in node),
        described=described,
        host_bytes=_size_bytes(hardware.host_memory, "--host-memory") if hardware.host_memory else host_bytes,
        host_assumed=described and not hardware.host_memory,
        link_gbps=hardware.link_speed,
        network_gbps=hardware.network_speed,
    )


def usual_host_bytes(node: Sequence[Device]) -> int:
    return sum(device.capacity_bytes * (1 if device.unified_memory else 3) for device in node)


def _node(spec: str, find_gpus: FindGpus, log: Log) -> tuple[Device, ...]:
    if not spec:
        return _usable(find_gpus(), log) or cpu_workers(1, None)
    if re.fullmatch(r"\d{1,3}(,\d+)*", spec):  # Four digits name a GPU, as 3090 does.
        return _by_index([int(index) for index in spec.split(",")], find_gpus())
    groups = [_GROUP.fullmatch(group.strip()) for group in re.split("[+,]", spec)]
    counted = [(int(group[1] or 1), group[2]) for group in groups if group]
    total = sum(count for count, _ in counted)
    if not 1 <= total <= MAX_DEVICES_A_NODE:
        raise InputError(
            f"--devices {spec} asks for {total} devices.",
            f"ask for 1 to {MAX_DEVICES_A_NODE}, and add --nodes for more." if total else "ask for at least one.",
        )
    if len(counted) == 1 and (cpu := re.fullmatch(r"cpus?(?::(.+))?", counted[0][1], re.IGNORECASE)):
        return cpu_workers(total, _size_bytes(cpu[1], "--devices") if cpu[1] else None)
    gpus = [gpu for count, name in counted for gpu in [described_gpu(name)] * count]
    # Unlike GPUs are never joined by NVLink.
    groups_of = {gpu: None if gpu.nvlink_group is None else gpus.index(gpu) for gpu in set(gpus)}
    return tuple(replace(gpu, index=index, nvlink_group=groups_of[gpu]) for index, gpu in enumerate(gpus))


def _size_bytes(text: str, flag: str) -> int:
    found = re.fullmatch(_SIZE, text.strip().lower())
    if found is None:
        raise InputError(f"{flag} gives the size {text!r}.", "write a size with its unit, as in 4GiB or 500MiB.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1))


def _reserved(node: tuple[Device, ...], reservations: tuple[str, ...]) -> tuple[Device, ...]:
    kept = dict.fromkeys((device.index for device in node), 0)
    for reservation in reservations:
        index, _, amount = reservation.rpartition(":")
        if index and not (index.isdigit() and int(index) in kept):
            raise InputError(
                f"--reserve {reservation} names device {index}, but the devices are {','.join(map(str, kept))}.",
                "name one of those, as in --reserve 0:4GiB.",
            )
        for each in [int(index)] if index else kept:
            kept[each] += _size_bytes(amount, "--reserve")
    for device in node:
        if kept[device.index] > device.capacity_bytes:
            raise InputError(
                f"--reserve keeps {size(kept[device.index])} on {device}, which has {size(device.capacity_bytes)}.",
                "reserve less.",
            )
    return tuple(replace(device, free_bytes=max(0, device.free_bytes - kept[device.index])) for device in node)


def _usable(gpus: Sequence[Device], log: Log) -> tuple[Device, ...]:
    """Keep the GPUs that other processes have not mostly taken."""
    taken = {
        gpu: f"{gpu} has {gpu.free_bytes / GIB:.1f} of {gpu.capacity_bytes / GIB:.1f} GiB free"
        for gpu in gpus
        if is_taken(gpu)
    }
    if gpus and len(taken) == len(gpus):
        raise RunError(
            f"every visible GPU is mostly taken: {'; '.join(taken.values())}.",
            f"wait for one, share one with --devices {gpus[0].index}, or use --devices cpu.",
        )
    for reason in taken.values():
        log(f"{reason}, so it is left out. Name it in --devices to use it.")
    return tuple(gpu for gpu in gpus if gpu not in taken)


def _by_index(indices: list[int], gpus: Sequence[Device]) -> tuple[Device, ...]:
    by_index = {gpu.index: gpu for gpu in gpus}
    for index in indices:
        if indices.count(index) > 1:
            raise InputError(f"--devices names GPU {index} twice.", "name each GPU once.")
        if not gpus:
            raise InputError(
                f"--devices names GPU {index}, but no GPU is usable here.",
                "check nvidia-smi and CUDA_VISIBLE_DEVICES, or use CPU workers with --devices 2xcpu.",
            )
        if index not in by_index:
            raise InputError(
                f"--devices names GPU {index}, but the visible GPUs are {','.join(map(str, by_index))}.",
                "choose among those; the numbers are nvidia-smi's, whatever CUDA_VISIBLE_DEVICES is.",
            )
        if len(indices) > 1 and is_mig(by_index[index]):
            raise InputError(
                f"--devices names {by_index[index]}, a MIG instance, which cannot train with another GPU.",
                f"use it alone, with --devices {index}, or name only whole GPUs.",
            )
    return tuple(by_index[index] for index in indices)
