"""What Linux itself says about the machine's GPUs, which it can tell when their driver does not work."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from loadmaster.hardware.host import read_or_empty

_ROOT = Path("/")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_DEVICE_FILES = ("dev/nvidia[0-9]*", "dev/nvgpu", "dev/nvhost-gpu")  # The last two are a Jetson's.
_CONTAINER_FILES = (".dockerenv", "run/.containerenv", "run/systemd/container", ".singularity.d")
_CONTAINER_VARIABLES = ("container", "KUBERNETES_SERVICE_HOST", "ENROOT_PID")
# The graphics inside AMD's processors. Nothing else in sysfs tells the newer ones from a discrete GPU.
_INTEGRATED_AMD = re.compile(r"gfx(700|703|705|801|810|902|909|90c|1013|103[3567]|1103|11[57].)")


def has_nvidia_gpu() -> bool:
    return _has_nvidia_on_pci() or _has_nvidia_device_files()


def _has_nvidia_device_files() -> bool:
    return any(any(_ROOT.glob(pattern)) for pattern in _DEVICE_FILES)


def _has_nvidia_on_pci() -> bool:
    """Say whether an NVIDIA GPU is on the PCI bus, other than one that is set aside for a virtual machine."""
    return any((gpu / "driver").resolve().name not in {"vfio-pci", "pci-stub"} for gpu in _nvidia_on_pci())


def iommu_translates() -> bool:
    """Say whether an IOMMU remaps the GPUs' addresses, which CUDA does not support for copies over PCIe."""
    return any(read_or_empty(gpu / "iommu_group/type").startswith("DMA") for gpu in _nvidia_on_pci())


def is_container_without_gpus() -> bool:
    """Say whether a container lacks the machine's GPUs. It shows the host's PCI bus, whichever it was given."""
    has_file = any(os.path.exists(_ROOT / name) for name in _CONTAINER_FILES)  # noqa: PTH110 (Path's can raise)
    in_container = has_file or any(name in os.environ for name in _CONTAINER_VARIABLES)
    return in_container and _has_nvidia_on_pci() and not _has_nvidia_device_files()


def discrete_amd_gpus() -> tuple[str, ...]:
    """List the targets, such as gfx942, of the AMD GPUs that ROCm could use here."""
    if not (_ROOT / "dev/kfd").exists():
        return ()
    targets = []
    for node in sorted(_ROOT.glob("sys/class/kfd/kfd/topology/nodes/*")):
        properties = {
            name: int(value) for name, value in re.findall(r"(\w+) (\d+)", read_or_empty(node / "properties"))
        }
        version = properties.get("gfx_target_version", 0)
        target = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
        if version and properties.get("simd_count") and not _INTEGRATED_AMD.fullmatch(target):
            targets.append(target)
    return tuple(targets)


def _nvidia_on_pci() -> Iterator[Path]:
    for device in _ROOT.glob("sys/bus/pci/devices/*"):
        if read_or_empty(device / "vendor").startswith(_NVIDIA) and read_or_empty(device / "class").startswith(
            _DISPLAY_CLASS
        ):
            yield device
