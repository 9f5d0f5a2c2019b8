"""CUDA's rules for CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER."""

import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

from loadmaster.config.devices import Device
from loadmaster.config.errors import InputError

HIDES_ALL = {"", "-1", "NoDevFiles", "none"}  # The settings by which people and Slurm mean "no GPU".

# Only the driver knows which of unlike GPUs it calls fastest. Asking it starts CUDA, so a child asks.
_ASK_THE_DRIVER = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for ordinal in range(count.value):
    assert cuda.cuDeviceGetUuid(raw, ordinal) == 0
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


@dataclass(frozen=True)
class Resolved:
    """The list ends at its first bad entry, and a repeated entry empties it."""

    devices: list[Device]
    bad: str | None = None
    repeated: str | None = None


def hides_all(environment: Mapping[str, str]) -> bool:
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    return setting is not None and setting.strip() in HIDES_ALL


def is_mig(device: Device) -> bool:
    return str(device.uuid).startswith("MIG-")


def visible(gpus: list[list[Device]], environment: Mapping[str, str]) -> list[Device]:
    """List the GPUs that the environment allows. `gpus` holds each GPU's instances, in nvidia-smi's order."""
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    by_number = setting is not None and re.search(r"(^|,)\s*\d", setting)
    return _listed(_in_cuda_order(gpus, environment) if by_number else gpus, setting).devices


def resolve(gpus: list[list[Device]], setting: str | None) -> Resolved:
    """Find what one process sees. CUDA shows no whole GPU beside a MIG instance."""
    found = _listed(gpus, setting)
    return replace(found, devices=list(filter(is_mig, found.devices)) or found.devices)


def _listed(gpus: list[list[Device]], setting: str | None) -> Resolved:
    """Follow a setting over `gpus`, in CUDA's order. Of a divided GPU, a number means its first instance."""
    if setting is None:
        return Resolved([instances[0] for instances in gpus if instances])
    everything = [device for instances in gpus for device in instances]
    found: list[Device] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        if number := re.match(r"\d{1,9}", entry):
            if int(number[0]) >= len(gpus):
                return Resolved(found, bad=entry)
            if not (matches := gpus[int(number[0])][:1]):  # It is lost, or divided into no instances.
                continue
        else:
            matches = [device for device in everything if entry and device.uuid and device.uuid.startswith(entry)]
        if len(matches) != 1:
            return Resolved(found, bad=entry)
        if matches[0] in found:
            return Resolved([], repeated=entry)
        found += matches
    return Resolved(found)


def _in_cuda_order(gpus: list[list[Device]], environment: Mapping[str, str]) -> list[list[Device]]:
    names = {instances[0].name for instances in gpus if instances}
    if environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len(names) < 2:
        return gpus
    by_uuid = {instances[0].uuid: instances for instances in gpus if instances}
    order = driver_order(environment)
    if not order or not set(order) <= set(by_uuid):
        raise InputError(
            f"CUDA_VISIBLE_DEVICES={environment['CUDA_VISIBLE_DEVICES']} is ambiguous on this machine: its GPUs "
            "are unlike, so CUDA numbers them fastest first, and the driver did not say in what order.",
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID to use nvidia-smi's numbers, or list the GPUs by UUID.",
        )
    return [by_uuid[uuid] for uuid in order]


def driver_order(environment: Mapping[str, str]) -> list[str]:
    """List the UUIDs of all GPUs as CUDA numbers them, or none if the driver cannot be asked."""
    unrestricted = {name: value for name, value in environment.items() if name != "CUDA_VISIBLE_DEVICES"}
    asked = subprocess.run(
        [sys.executable, "-I", "-c", _ASK_THE_DRIVER], env=unrestricted, capture_output=True, text=True
    )
    return asked.stdout.split() if asked.returncode == 0 else []
