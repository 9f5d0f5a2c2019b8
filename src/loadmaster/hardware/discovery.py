"""The GPUs that CUDA would show this process, found through NVML."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import pynvml

from loadmaster.errors import InputError
from loadmaster.hardware.devices import Device


def visible_gpus(environment: Mapping[str, str]) -> list[Device]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # No driver, so no GPUs.
        return []
    try:
        cards = [_card(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return _visible(cards, environment)
    finally:
        pynvml.nvmlShutdown()


def _card(index: int) -> list[Device]:
    """The card itself, or its instances when it is divided by MIG."""
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    mode = _if_supported(pynvml.nvmlDeviceGetMigMode, card)
    handles = [card]
    if mode and mode[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
        handles = [_if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, slot) for slot in slots]
    return [_device(handle, index, major + minor / 10) for handle in handles if handle is not None]


def _device(handle: Any, index: int, capability: float) -> Device:
    memory = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)  # Unified-memory cards report none.
    return Device(
        kind="cuda",
        index=index,
        name=pynvml.nvmlDeviceGetName(handle),
        capacity_bytes=memory.total if memory else None,
        free_bytes=memory.free if memory else None,
        capability=capability,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
    )


def _if_supported(query: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _visible(cards: list[list[Device]], environment: Mapping[str, str]) -> list[Device]:
    """Apply CUDA_VISIBLE_DEVICES: the list ends at its first bad entry, and a repeat empties it."""
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return [card[0] for card in cards if card]
    everything = [device for card in cards for device in card]
    visible: list[Device] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        if number := re.match(r"\d+", entry):
            matches = cards[int(number[0])][:1] if int(number[0]) < len(cards) else []
        else:
            matches = [device for device in everything if entry and str(device.uuid).startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible += matches
    by_number = setting.strip()[:1].isdigit() and 0 < len(visible) < len(cards)
    unlike = len({card[0].name for card in cards if card}) > 1
    if by_number and unlike and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        raise InputError(
            f"CUDA_VISIBLE_DEVICES={setting} is ambiguous on this machine: its cards are unlike, "
            "so CUDA numbers them fastest first and nvidia-smi numbers them by slot.",
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID to use nvidia-smi's numbers, or list the cards by UUID.",
        )
    return visible
