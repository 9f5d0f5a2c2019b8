"""A stand-in for the NVML library, over an empty file system."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from loadmaster.hardware import system, torch_build
from loadmaster.launch import claims
from tests.support.nvml import CU130

GIB = 2**30


def card(uuid, name="NVIDIA A100-PCIE-40GB", free=40, **facts):
    """`fails` holds the error code of each query that fails, by its name."""
    usual = {"total": 40 * GIB, "instances": (), "bridge": None, "links": (), "capability": (8, 0), "fails": {}}
    return SimpleNamespace(uuid=uuid, name=name, free=free * GIB, **usual | facts)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def fail(code):
    raise pynvml.NVMLError(code)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The machine's /dev and /sys."""
    monkeypatch.setattr(system, "_ROOT", tmp_path)
    monkeypatch.setattr(torch_build, "installed_torch", lambda: CU130)
    for name in list(os.environ):
        if name.startswith(("CUDA_", "NCCL_", "SLURM_", *system._CONTAINER_VARIABLES)):
            monkeypatch.delenv(name)
    return tmp_path


@pytest.fixture
def machine(root, monkeypatch):
    claim = claims._claim  # Tests that run side by side have these UUIDs too.
    monkeypatch.setattr(claims, "_claim", lambda name: claim(f"{os.getpid()}/{name}"))
    cards = [card("GPU-aa1"), card("GPU-aa2", free=3), card("GPU-bb3"), card("GPU-cc4")]
    unsupported = pynvml.NVML_ERROR_NOT_SUPPORTED

    def linked(one, other):
        return other.uuid in one.links or (one.bridge is not None and one.bridge == other.bridge)

    def fact(handle, name):
        return getattr(handle, name, None) or fail(unsupported)

    def failing(name, answer):
        return lambda handle, *rest: fail(handle.fails[name]) if name in handle.fails else answer(handle, *rest)

    for name, answer in {
        "CudaComputeCapability": lambda handle: handle.capability,
        "MemoryInfo": lambda handle: handle,
        "Name": lambda handle: handle.name,
        "UUID": lambda handle: handle.uuid,
        "ComputeRunningProcesses": lambda handle: [],
        "MaxPcieLinkGeneration": lambda handle: 4,
        "CurrPcieLinkWidth": lambda handle: 8,
        "NumGpuCores": lambda handle: fact(handle, "cores"),
        "MemoryBusWidth": lambda handle: fact(handle, "bus_bits"),
        "MaxClockInfo": lambda handle, kind: fact(handle, "mhz" if kind == pynvml.NVML_CLOCK_SM else "memory_mhz"),
        "NvLinkState": lambda handle, lane: int(bool(handle.bridge or handle.links) and lane < 12),
        "P2PStatus": lambda one, other, kind: int(not linked(one, other)),
        "MigMode": lambda handle: fact(handle, "instances") and [pynvml.NVML_DEVICE_MIG_ENABLE] * 2,
        "MaxMigDeviceCount": lambda handle: len(handle.instances),
        "MigDeviceHandleByIndex": lambda handle, slot: handle.instances[slot] or fail(pynvml.NVML_ERROR_NOT_FOUND),
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", failing(name, answer))
    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.65.06",
        "nvmlSystemGetCudaDriverVersion": lambda: 13000,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: failing("HandleByIndex", lambda handle: handle)(cards[index]),
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    return cards
