"""Discovery and selection, against a stand-in for the NVML library."""

from types import SimpleNamespace

import pynvml
import pytest

from loadmaster import InputError, RunError
from loadmaster.hardware.discovery import visible_gpus
from loadmaster.hardware.selection import select_devices

GIB = 2**30


def card(uuid, name="A100", free=40, instances=()):
    return SimpleNamespace(uuid=uuid, name=name, total=40 * GIB, free=free * GIB, instances=instances)


@pytest.fixture
def machine(monkeypatch):
    cards = [card("GPU-aa1"), card("GPU-aa2", free=3), card("GPU-bb3"), card("GPU-cc4")]

    def mig_mode(handle):
        if not handle.instances:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    for name, answer in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: cards[index],
        "nvmlDeviceGetCudaComputeCapability": lambda handle: (8, 0),
        "nvmlDeviceGetMemoryInfo": lambda handle: handle,
        "nvmlDeviceGetName": lambda handle: handle.name,
        "nvmlDeviceGetUUID": lambda handle: handle.uuid,
        "nvmlDeviceGetMigMode": mig_mode,
        "nvmlDeviceGetMaxMigDeviceCount": lambda handle: len(handle.instances),
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda handle, slot: handle.instances[slot],
    }.items():
        monkeypatch.setattr(pynvml, name, answer)
    return cards


def select(spec, notices=None, **environment):
    return select_devices(spec, lambda: visible_gpus(environment), (notices if notices is not None else []).append)


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        ("2,0", [2, 0]),
        ("", []),
        ("-1", []),
        ("0,2,-1,1", [0, 2]),
        ("1,9,2", [1]),
        ("0,0", []),
        ("GPU-cc,GPU-aa1", [3, 0]),
        ("GPU-aa", []),
    ],
)
def test_visibility(setting, indices, machine):
    assert [gpu.index for gpu in visible_gpus({"CUDA_VISIBLE_DEVICES": setting})] == indices


def test_a_mig_instance(machine):
    machine[0].instances = [card("MIG-1"), card("MIG-2")]
    assert [gpu.uuid for gpu in visible_gpus({"CUDA_VISIBLE_DEVICES": "MIG-2"})] == ["MIG-2"]


def test_numbers_of_unlike_cards_are_never_guessed(machine):
    machine[3].name = "H100"
    with pytest.raises(InputError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        select(None, CUDA_VISIBLE_DEVICES="0")
    assert select(None, CUDA_VISIBLE_DEVICES="3", CUDA_DEVICE_ORDER="PCI_BUS_ID")[0].name == "H100"


def test_by_default_every_usable_gpu(machine):
    notices = []
    assert [gpu.index for gpu in select(None, notices)] == [0, 2, 3]
    assert notices == ["GPU 1 (A100) has 3.0 of 40.0 GiB free, so it is left out. Name it in --devices to use it."]
    with pytest.raises(RunError, match="every visible GPU is mostly taken"):
        select(None, CUDA_VISIBLE_DEVICES="1")


def test_without_gpus_the_cpu(machine):
    assert [device.kind for device in select(None, CUDA_VISIBLE_DEVICES="")] == ["cpu"]


def test_indices_are_those_of_nvidia_smi(machine):
    assert [gpu.uuid for gpu in select("3, 1", CUDA_VISIBLE_DEVICES="1,3")] == ["GPU-cc4", "GPU-aa2"]


@pytest.mark.parametrize(("spec", "budgets"), [("cpu", [None]), ("2xCPU", [None] * 2), ("2xcpu:3GiB", [3 * GIB] * 2)])
def test_cpu_workers(spec, budgets):
    assert [device.capacity_bytes for device in select(spec)] == budgets


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("0", "names GPU 0, but the visible GPUs are 1,3"),
        ("1,1", "names GPU 1 twice"),
        ("2xA6000", "describes a machine"),
        ("0xcpu", "asks for 0 CPU workers"),
        ("gpus", "neither a list of GPUs nor"),
    ],
)
def test_refused(spec, message, machine):
    with pytest.raises(InputError, match=message):
        select(spec, CUDA_VISIBLE_DEVICES="1,3")
