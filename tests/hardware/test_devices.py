"""Discovery and selection, against a stand-in for the NVML library."""

import pynvml
import pytest

from loadmaster import InputError, RunError
from loadmaster.hardware import visibility
from loadmaster.hardware.catalogue import catalogue, described_gpu
from loadmaster.hardware.discovery import visible_gpus
from loadmaster.hardware.selection import Hardware, select_machine
from tests.hardware.conftest import GIB, card


def test_a_gpu_that_cannot_be_opened_is_left_out_of_the_numbering(machine, monkeypatch):
    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return machine[index]

    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    assert [each.uuid for each in visible_gpus({"CUDA_VISIBLE_DEVICES": "0,1"})] == ["GPU-aa1", "GPU-bb3"]


def select(spec, notices=None, **environment):
    log = (notices if notices is not None else []).append
    return select_machine(Hardware(devices=spec), lambda: visible_gpus(environment), log).devices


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


def test_unlike_gpus_are_numbered_as_the_driver_does(machine, monkeypatch):
    machine[3].name = "H100"
    assert select(None, CUDA_VISIBLE_DEVICES="3", CUDA_DEVICE_ORDER="PCI_BUS_ID")[0].name == "H100"
    with pytest.raises(InputError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):  # No driver knows these GPUs.
        select(None, CUDA_VISIBLE_DEVICES="0")
    monkeypatch.setattr(visibility, "driver_order", lambda _: ["GPU-cc4", "GPU-aa1", "GPU-aa2", "GPU-bb3"])
    assert [gpu.index for gpu in select(None, CUDA_VISIBLE_DEVICES="0,1")] == [3, 0]


def test_links(machine):
    machine[0].bridge = machine[2].bridge = "a"
    found = select_machine(Hardware(devices="0,2,3"), lambda: visible_gpus({}), print)
    bridged, apart = found.bandwidth(found.devices[:2]), found.bandwidth(found.devices)
    assert (bridged, apart) == (300e9 * 0.75, 16e9 / 2 * 0.75)


def test_by_default_every_usable_gpu(machine):
    notices = []
    assert [gpu.index for gpu in select(None, notices)] == [0, 2, 3]
    assert notices == [
        "GPU 1 (NVIDIA A100-PCIE-40GB) has 3.0 of 40.0 GiB free, so it is left out. Name it in --devices to use it."
    ]
    with pytest.raises(RunError, match="every visible GPU is mostly taken"):
        select(None, CUDA_VISIBLE_DEVICES="1")


def test_without_gpus_the_cpu(machine):
    assert [device.kind for device in select(None, CUDA_VISIBLE_DEVICES="")] == ["cpu"]


def test_indices_are_those_of_nvidia_smi(machine):
    assert [gpu.uuid for gpu in select("3, 1", CUDA_VISIBLE_DEVICES="1,3")] == ["GPU-cc4", "GPU-aa2"]


@pytest.mark.parametrize(("spec", "budgets"), [("cpu:1GB", [10**9]), ("2xCPU:3GiB", [3 * GIB] * 2)])
def test_cpu_workers(spec, budgets):
    assert [device.capacity_bytes for device in select(spec)] == budgets


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("0", "names GPU 0, but the visible GPUs are 1,3"),
        ("1,1", "names GPU 1 twice"),
        ("0xcpu", "asks for 0 devices"),
        ("2xcpu:3", "gives the size '3'"),
        ("2xA600", "not a known GPU. The nearest are 'RTX A6000'"),
        ("8xA100", "add its memory, as in A100-80GB"),
    ],
)
def test_refused(spec, message, machine):
    with pytest.raises(InputError, match=message):
        select(spec, CUDA_VISIBLE_DEVICES="1,3")


@pytest.mark.parametrize(
    ("spec", "names"),
    [
        ("2xA6000", ["RTX A6000"] * 2),
        ("8xa100-80gb", ["A100 SXM 80GB"] * 8),
        ("NVIDIA A100-SXM4-40GB", ["A100 SXM 40GB"]),
        ("1 x A100 80G PCIe", ["A100 PCIe 80GB"]),
        ("2xRTX3090+1xA100-40GB", ["RTX 3090", "RTX 3090", "A100 SXM 40GB"]),
        ("3090", ["RTX 3090"]),
        ("2×TITANV", ["TITAN V"] * 2),
        ("NVIDIA H100 80GB HBM3", ["H100 SXM"]),
        ("Tesla V100-SXM2-16GB", ["V100 SXM2 16GB"]),
        ("A10G", ["A10G"]),
        ("L40S-48GB", ["L40S"]),
        ("rtx_6000_ada", ["RTX 6000 Ada"]),
        ("2x24GiB", ["24 GiB GPU"] * 2),
    ],
)
def test_described_machines(spec, names):
    assert [device.name for device in select(spec)] == names


def test_every_gpu_is_found_by_its_own_name():
    assert all(described_gpu(card.name) == card for card in catalogue())


def test_nodes_and_reservations():
    found = select_machine(Hardware(devices="2xH100", nodes=2, reserve="1GiB,0:4GiB"), list, print)
    assert [(each.node, each.index, (each.capacity_bytes - each.free_bytes) / GIB) for each in found.devices] == [
        (0, 0, 5),
        (0, 1, 1),
        (1, 0, 5),
        (1, 1, 1),
    ]
    assert found.described and found.bandwidth(found.devices) < found.bandwidth(found.devices[:2])
    with pytest.raises(InputError, match="names device 2, but the devices are 0,1"):
        select_machine(Hardware(devices="2xH100", reserve="2:1GiB"), list, print)
