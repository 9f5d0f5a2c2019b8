"""This machine's GPUs, found through NVML, which creates no CUDA context."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import psutil
import pynvml

from loadmaster.config.devices import Device, Rates, size
from loadmaster.config.errors import RunError
from loadmaster.hardware import host, system
from loadmaster.hardware.catalogue import estimated_rates, listed_gpu, nearest_gpu, pcie_gbps
from loadmaster.hardware.visibility import is_mig, visible

_NVLINK_LANE_GBPS = 25.0
_GA102_LANE_GBPS = 14.0  # The bridges of capability 8.6 GPUs are slower.
_INTEGRATED_CAPABILITIES = {5.3, 6.2, 7.2, 8.7, 10.1, 11.0, 12.1}  # Jetsons and the GB10.
_ON_GRACE = re.compile(r"\bG[HB]\d00")  # These reach the host over NVLink-C2C, whatever their PCIe link is.


# Why no NVIDIA GPU can be used on a machine that has some.
_FAILURES = {
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: RunError(
        "the NVIDIA kernel module and its libraries are of different versions (Driver/library version mismatch), "
        "as they are after a driver update.",
        "reboot, or reload the nvidia kernel modules.",
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: RunError(
        "this machine has an NVIDIA GPU, but its driver is not loaded.",
        "run `sudo modprobe nvidia`. If that fails, reinstall the driver for this kernel; Secure Boot needs it signed.",
    ),
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: RunError(
        "this machine has an NVIDIA GPU, but the driver's library libnvidia-ml.so.1 was not found.",
        "install NVIDIA's driver, or start the container with --gpus all (Docker) or --nv (Apptainer).",
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: RunError(
        "this user may not open the NVIDIA GPUs (Insufficient Permissions).",
        "join the group that `ls -l /dev/nvidia*` shows, and log in again.",
    ),
}
_NO_DEVICES = RunError(
    "this machine has an NVIDIA GPU, but the driver finds none.",
    "`sudo dmesg | grep NVRM` says why. Blackwell GPUs need the open kernel modules.",
)
_NO_INSTANCES = RunError(
    "MIG is enabled on this machine's GPUs, but they have no instances.",
    "create one with `sudo nvidia-smi mig -cgi 0 -C`, or turn MIG off with `sudo nvidia-smi -mig 0`.",
)


@dataclass(frozen=True)
class Tenant:
    """A process that holds memory on a GPU."""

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

    gpus: list[list[Device]]  # Each GPU's instances, in nvidia-smi's order. A lost GPU has none.
    tenants: tuple[Tenant, ...] = ()
    driver: str | None = None
    cuda: tuple[int, int] | None = None  # The newest that the driver supports.
    failure: RunError | None = None
    lost: tuple[str, ...] = ()  # A phrase for each GPU that does not answer.
    container_without_gpus: bool = False  # The machine's GPUs were not passed to this container.
    amd_gpus: tuple[str, ...] = ()  # The discrete ones, by target.
    iommu: bool = False  # It remaps the GPUs' addresses.


def visible_gpus(environment: Mapping[str, str]) -> list[Device]:
    return visible(survey().gpus, environment)


def survey() -> Survey:
    """Read this machine's GPUs, and reports failures without raising.

    Call it through its module, so that it can be replaced.
    """
    try:
        pynvml.nvmlInit()
        try:
            found = _ask_nvml()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        found = Survey([], failure=_failure(error))
    if any(found.gpus):
        return replace(found, iommu=len(found.gpus) > 1 and system.iommu_translates())
    return replace(
        found, container_without_gpus=system.is_container_without_gpus(), amd_gpus=system.discrete_amd_gpus()
    )


def _failure(error: Any) -> RunError | None:
    """Explain an NVML error, or returns None if it only means that there is no NVIDIA GPU."""
    no_driver = error.value in {pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED}
    if no_driver and not system.has_nvidia_gpu():
        return None
    return _FAILURES.get(error.value) or RunError(
        f"the NVIDIA driver does not answer (NVML: {error}).",
        "make `nvidia-smi` work: restart the container if this is one, else see `sudo dmesg | grep NVRM` and reboot.",
    )


def _ask_nvml() -> Survey:
    gpus: list[list[Device]] = []
    handles, tenants, lost = {}, [], []
    count = pynvml.nvmlDeviceGetCount()
    for slot in range(count):
        index = len(gpus)
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(slot)
            processes = _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
            gpus.append(_instances(_read_gpu(index, handle), handle))
        except pynvml.NVMLError as error:
            # NVML also counts GPUs that this process may not open. nvidia-smi and CUDA number only the rest.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                lost.append(f"GPU {index} does not answer (NVML: {error})")
                gpus.append([])
            continue
        handles[index] = handle
        tenants += [Tenant(index, process.pid, process.usedGpuMemory) for process in processes]
    if any(gpus):
        failure = None
    elif lost:
        failure = RunError(f"{'; '.join(lost)}.", "look for an Xid error in `sudo dmesg`, and reboot.")
    elif gpus:
        failure = _NO_INSTANCES
    elif count:
        failure = _FAILURES[pynvml.NVML_ERROR_NO_PERMISSION]
    else:
        failure = _NO_DEVICES if system.has_nvidia_gpu() else None
    cuda = _or_none(pynvml.nvmlSystemGetCudaDriverVersion)
    return Survey(
        _with_links(gpus, handles),
        tuple(tenants),
        _or_none(pynvml.nvmlSystemGetDriverVersion),
        (cuda // 1000, cuda % 1000 // 10) if cuda else None,
        failure,
        tuple(lost),
    )


def _instances(gpu: Device, handle: Any) -> list[Device]:
    """Return the GPU itself, or its instances when it is divided by MIG."""
    mode = _if_supported(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [gpu]
    slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    found = (_if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [_slice_of(gpu, instance) for instance in found if instance is not None]


def _read_gpu(index: int, handle: Any) -> Device:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    name, capability = pynvml.nvmlDeviceGetName(handle), float(f"{major}.{minor}")
    unified = capability in _INTEGRATED_CAPABILITIES
    try:
        memory = None if unified else pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free = (memory.total, memory.free) if memory else (host.total_bytes(), host.available_bytes())
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:  # It has no memory of its own.
            unified, total, free = True, host.total_bytes(), host.available_bytes()
        elif error.value == pynvml.NVML_ERROR_NO_PERMISSION:  # Whoever holds one MIG instance may not see the whole.
            total = free = nearest_gpu(name, capability, None).capacity_bytes
        else:
            raise
    listed = listed_gpu(name, total)
    rates = listed.rates if listed else _rates_from_clocks(name, capability, handle)
    generation = _if_supported(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    width = _if_supported(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    if generation and width and not unified and not _ON_GRACE.search(name):
        rates = replace(rates, pcie_gbps=pcie_gbps(generation, width))
    states = (
        _if_supported(pynvml.nvmlDeviceGetNvLinkState, handle, lane) for lane in range(pynvml.NVML_NVLINK_MAX_LINKS)
    )
    lanes = sum(state == pynvml.NVML_FEATURE_ENABLED for state in states)
    lanes_gbps = lanes * (_GA102_LANE_GBPS if capability == 8.6 else _NVLINK_LANE_GBPS)
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    return Device(
        kind="cuda",
        index=index,
        name=name,
        capacity_bytes=total,
        free_bytes=free,
        rates=replace(rates, nvlink_gbps=(rates.nvlink_gbps or lanes_gbps) if lanes else 0.0),
        capability=capability,
        uuid=f"GPU-{uuid.removeprefix('GPU-')}",  # A Jetson's lacks the prefix, without which CUDA reads a number.
        unified_memory=unified,
    )


def _rates_from_clocks(name: str, capability: float, handle: Any) -> Rates:
    cores = _if_supported(pynvml.nvmlDeviceGetNumGpuCores, handle) or 0
    bus_bits = _if_supported(pynvml.nvmlDeviceGetMemoryBusWidth, handle) or 0
    core_mhz = _if_supported(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM) or 0
    memory_mhz = _if_supported(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM) or 0
    # A core does a multiplication and an addition in a cycle, and memory transfers twice in one.
    return estimated_rates(name, capability, 2 * cores * core_mhz / 1e6, 2 * bus_bits / 8 * memory_mhz / 1e3)


def _with_links(gpus: list[list[Device]], handles: Mapping[int, Any]) -> list[list[Device]]:
    """Add peer copies and NVLink groups. A group is a connected set: in a DGX-1, not every pair has a link."""
    whole = {gpu[0].index: gpu[0] for gpu in gpus if gpu and not is_mig(gpu[0])}

    def peers(index: int, kind: int) -> set[int]:
        # An error here may be either GPU's, so it is taken only as the lack of a link.
        return {
            other
            for other in whole.keys() - {index}
            if _or_none(pynvml.nvmlDeviceGetP2PStatus, handles[index], handles[other], kind)
            == pynvml.NVML_P2P_STATUS_OK
        }

    groups = {index: {index} for index in whole}
    for index, gpu in whole.items():
        for other in peers(index, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) if gpu.rates.nvlink_gbps else ():
            joined = groups[index] | groups[other]
            groups |= dict.fromkeys(joined, joined)
    linked = {
        index: replace(
            gpu,
            rates=replace(gpu.rates, peer_copies=len(peers(index, pynvml.NVML_P2P_CAPS_INDEX_WRITE)) == len(whole) - 1),
            nvlink_group=min(groups[index]) if len(groups[index]) > 1 else None,
        )
        for index, gpu in whole.items()
    }
    return [[linked[index]] if index in linked else gpu for index, gpu in enumerate(gpus)]


def _slice_of(gpu: Device, instance: Any) -> Device:
    memory = pynvml.nvmlDeviceGetMemoryInfo(instance)
    share, rates = memory.total / gpu.capacity_bytes, gpu.rates
    speeds: dict[str, Any] = {
        name: getattr(rates, name) * share for name in ("half_tflops", "fp32_tflops", "memory_gbps")
    }
    return replace(
        gpu,
        name=pynvml.nvmlDeviceGetName(instance),
        uuid=pynvml.nvmlDeviceGetUUID(instance),
        capacity_bytes=memory.total,
        free_bytes=memory.free,
        rates=replace(rates, **speeds, peer_copies=False),
    )


def _if_supported(query: Callable[..., Any], *arguments: Any) -> Any:
    """Ask what not every GPU or driver can answer. Only the loss of the GPU raises."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in {pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED}:
            raise
        return None


def _or_none(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None
