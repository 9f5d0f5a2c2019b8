"""This machine's GPUs, found through NVML, which creates no CUDA context."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import psutil
import pynvml

from loadmaster.hardware.catalogue import nearest_card, pcie_gbps
from loadmaster.hardware.devices import Device, size
from loadmaster.hardware.visibility import visible

_NVLINK_LANE_GBPS = 25.0
_GA102_LANE_GBPS = 14.0  # The bridges of capability 8.6 cards are slower.


@dataclass(frozen=True)
class Tenant:
    """A process that holds memory on a card."""

    index: int
    pid: int
    used_bytes: int | None  # Some drivers do not say.

    def __str__(self) -> str:
        try:
            process = psutil.Process(self.pid)
            who = f"{process.name()} of {process.username()}, pid {self.pid}"
        except psutil.Error:  # It has ended, or is in another container.
            who = f"pid {self.pid}"
        return who if self.used_bytes is None else f"{who} ({size(self.used_bytes)})"


@dataclass(frozen=True)
class Survey:
    """A whole machine, before CUDA_VISIBLE_DEVICES applies."""

    cards: list[list[Device]]  # Each card's instances, in nvidia-smi's order.
    tenants: tuple[Tenant, ...] = ()
    driver: str | None = None
    cuda: tuple[int, int] | None = None  # The newest that the driver supports.


def visible_gpus(environment: Mapping[str, str]) -> list[Device]:
    return visible(survey().cards, environment)


def survey() -> Survey:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # No driver, so no GPUs.
        return Survey([])
    try:
        # NVML also counts cards that this process may not open, or that have left the bus. CUDA numbers only the rest.
        opened = (
            _if_supported(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount())
        )
        handles = [handle for handle in opened if handle is not None]
        tenants = tuple(
            Tenant(index, process.pid, process.usedGpuMemory)
            for index, handle in enumerate(handles)
            for process in _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
        )
        cuda = _if_supported(pynvml.nvmlSystemGetCudaDriverVersion)
        return Survey(
            [_instances(index, handles) for index in range(len(handles))],
            tenants,
            _if_supported(pynvml.nvmlSystemGetDriverVersion),
            (cuda // 1000, cuda % 1000 // 10) if cuda else None,
        )
    finally:
        pynvml.nvmlShutdown()


def _instances(index: int, handles: list[Any]) -> list[Device]:
    """The card itself, or its instances when it is divided by MIG."""
    handle = handles[index]
    card = _card(index, handles)
    mode = _if_supported(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [card]
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    found = (_if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [_slice_of(card, instance) for instance in found if instance is not None]


def _card(index: int, handles: list[Any]) -> Device:
    handle = handles[index]
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    name, capability = pynvml.nvmlDeviceGetName(handle), float(f"{major}.{minor}")
    # A card that shares the host's memory reports none of its own.
    memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
    total, free = (memory.total, memory.free) if memory else psutil.virtual_memory()[:2]
    rates = nearest_card(name, capability, total).rates

    def peers(kind: int) -> list[int]:
        statuses = (_if_supported(pynvml.nvmlDeviceGetP2PStatus, handle, other, kind) for other in handles)
        return [peer for peer, status in enumerate(statuses) if peer != index and status == pynvml.NVML_P2P_STATUS_OK]

    states = (
        _if_supported(pynvml.nvmlDeviceGetNvLinkState, handle, lane) for lane in range(pynvml.NVML_NVLINK_MAX_LINKS)
    )
    lanes = sum(state == pynvml.NVML_FEATURE_ENABLED for state in states)
    linked = peers(pynvml.NVML_P2P_CAPS_INDEX_NVLINK) if lanes else []
    generation = _if_supported(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    width = _if_supported(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    rates = replace(
        rates,
        pcie_gbps=pcie_gbps(generation, width) if generation and width else rates.pcie_gbps,
        nvlink_gbps=rates.nvlink_gbps or lanes * (_GA102_LANE_GBPS if capability == 8.6 else _NVLINK_LANE_GBPS),
        peer_copies=len(peers(pynvml.NVML_P2P_CAPS_INDEX_WRITE)) == len(handles) - 1,
    )
    return Device(
        kind="cuda",
        index=index,
        name=name,
        capacity_bytes=total,
        free_bytes=free,
        rates=rates,
        capability=capability,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        nvlink_group=min(index, *linked) if linked else None,
    )


def _slice_of(card: Device, instance: Any) -> Device:
    memory = pynvml.nvmlDeviceGetMemoryInfo(instance)
    share, rates = memory.total / card.capacity_bytes, card.rates
    speeds: dict[str, Any] = {
        name: getattr(rates, name) * share for name in ("half_tflops", "fp32_tflops", "memory_gbps")
    }
    return replace(
        card,
        name=pynvml.nvmlDeviceGetName(instance),
        uuid=pynvml.nvmlDeviceGetUUID(instance),
        capacity_bytes=memory.total,
        free_bytes=memory.free,
        rates=replace(rates, **speeds, peer_copies=False),
        nvlink_group=None,
    )


def _if_supported(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
