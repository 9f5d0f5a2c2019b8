"""GPUs whose direct copies to each other cannot be trusted, and what NCCL must be told about them."""

import re
from collections.abc import Mapping, Sequence

from loadmaster.config.devices import Device

FIXED_DRIVER = (550, 40, 7)  # Before it, RTX 40 GPUs claim peer copies that they cannot make.
PEER_SETTINGS = ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL")


def is_rtx_40(name: str) -> bool:
    """Say whether a GPU is of the RTX 40 series, which the workstation GPUs called RTX 4000 are not."""
    return re.search(r"RTX ?40[5-9]0", name) is not None


def nccl_settings(gpus: Sequence[Device], environment: Mapping[str, str], iommu: bool | None = None) -> dict[str, str]:
    """Return what to add to `environment` for one node's GPUs. What the user has set stays as it is."""
    from loadmaster.hardware import discovery  # `explain` imports this module, and starts faster without NVML.

    if len(gpus) < 2 or not gpus[0].is_gpu:
        return {}
    groups = {gpu.nvlink_group for gpu in gpus}
    needed: dict[str, str] = {}
    if any(is_rtx_40(gpu.name) for gpu in gpus):
        needed = {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}  # accelerate refuses old drivers without both.
    elif (len(groups) > 1 or None in groups) and (discovery.survey().iommu if iommu is None else iommu):
        needed = {"NCCL_P2P_DISABLE": "1"} if groups == {None} else {"NCCL_P2P_LEVEL": "NVL"}
    chosen = {*environment, *(PEER_SETTINGS if any(name in environment for name in PEER_SETTINGS) else ())}
    return {name: value for name, value in needed.items() if name not in chosen}
