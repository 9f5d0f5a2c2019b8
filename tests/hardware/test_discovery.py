"""What discovery makes of unusual GPUs and links."""

from dataclasses import asdict

import pynvml
import pytest

from loadmaster.config.devices import Device
from loadmaster.config.files import from_json
from loadmaster.hardware import discovery, host, peers
from loadmaster.hardware.catalogue import described_gpu, listed_gpu
from loadmaster.hardware.selection import Hardware, select_machine
from tests.hardware.conftest import GIB, card, write


@pytest.mark.parametrize(
    ("name", "gib", "row"),
    [
        ("NVIDIA A10", 22, "A10"),
        ("NVIDIA A10G", 22, "A10G"),
        ("NVIDIA L40", 45, "L40"),
        ("NVIDIA RTX A4000", 16, "RTX A4000"),
        ("NVIDIA RTX 4000 Ada Generation", 20, "RTX 4000 Ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 96, "RTX PRO 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 96, "RTX PRO 6000 Max-Q"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 96, "RTX PRO 6000 Server"),
        ("NVIDIA A800-SXM4-80GB", 80, "A800 SXM 80GB"),
        ("NVIDIA A800 80GB PCIe", 80, "A800 PCIe 80GB"),
        ("NVIDIA H800", 80, "H800 SXM"),
        ("NVIDIA H100 NVL", 94, "H100 NVL"),
        ("NVIDIA H200", 140, "H200"),
        ("NVIDIA H200 NVL", 140, "H200 NVL"),
        ("NVIDIA H20", 96, "H20"),
        ("NVIDIA H20-3e", 140, "H20 141GB"),
        ("NVIDIA GH200 480GB", 96, "GH200"),
        ("NVIDIA GH200 144G HBM3e", 143, "GH200 144GB"),
        ("NVIDIA B300 SXM6 AC", 268, "B300"),
        ("NVIDIA GB10", 120, "GB10"),
        ("NVIDIA GeForce RTX 3080", 12, "RTX 3080 12GB"),
        ("NVIDIA GeForce RTX 4060 Ti", 16, "RTX 4060 Ti 16GB"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 16, "RTX 4070 Ti SUPER"),
        ("Tesla V100-PCIE-32GB", 32, "V100 PCIe 32GB"),
        ("Orin (nvgpu)", 61, "Jetson AGX Orin"),
    ],
)
def test_nvml_names_find_their_rows(name, gib, row):
    assert listed_gpu(name, gib * GIB).name == row


@pytest.mark.parametrize(
    ("name", "row"),
    {
        "H100": "H100 SXM",
        "H100-80GB": "H100 SXM",
        "H200": "H200",
        "A6000": "RTX A6000",
        "6000 Ada": "RTX 6000 Ada",
        "V100-32GB": "V100 SXM2 32GB",
        "RTX3060": "RTX 3060 12GB",
        "4080": "RTX 4080",
        "A800": "A800 SXM 80GB",
        "H20": "H20",
        "GH200": "GH200",
        "RTX3080": "RTX 3080",
    }.items(),
)
def test_short_names(name, row):
    assert described_gpu(name).name == row


def test_an_a800_is_an_a100_with_slower_nvlink():
    a800, a100 = (select_machine(Hardware(devices=spec), list, print) for spec in ("7xA800", "7xA100-80GB"))
    assert a800.devices[0].capacity_bytes == a100.devices[0].capacity_bytes
    assert a800.bandwidth(a800.devices) == pytest.approx(a100.bandwidth(a100.devices) * 2 / 3)


def test_an_unlisted_gpu_is_rated_from_its_clocks_or_as_the_slowest_sibling(machine):
    clocks = {"cores": 3072, "mhz": 1890, "bus_bits": 128, "memory_mhz": 8000}
    machine[:] = [
        card("GPU-1", "NVIDIA GeForce RTX 4060 Laptop GPU", capability=(8, 9), **clocks),
        card("GPU-2", "NVIDIA RTX 2000 Ada Generation Laptop GPU", capability=(8, 9), **clocks),
        card("GPU-3", "NVIDIA H21", capability=(9, 0)),
    ]
    geforce, workstation, unknown = (gpu.rates for gpu in discovery.visible_gpus({}))
    assert (geforce.fp32_tflops, geforce.half_tflops, geforce.memory_gbps) == pytest.approx((11.6, 23.2, 256), rel=0.01)
    assert (workstation.half_tflops, unknown.half_tflops) == pytest.approx((46.4, 148), rel=0.01)


def test_a_hybrid_cube_mesh_is_one_nvlink_group(machine):
    links = [[f"GPU-{other}" for other in range(8) if other // 4 == one // 4 or other == one ^ 4] for one in range(8)]
    machine[:] = [card(f"GPU-{index}", "Tesla V100-SXM2-32GB", links=links[index]) for index in range(8)]
    found = select_machine(Hardware(), lambda: discovery.visible_gpus({}), print)
    assert found.bandwidth(found.devices) == 150e9 * 0.75


def test_unified_memory_is_the_hosts(machine, monkeypatch):
    monkeypatch.setattr(host, "total_bytes", lambda: 60 * GIB)
    monkeypatch.setattr(host, "available_bytes", lambda: 50 * GIB)
    machine[:] = [
        card("54d0709b", "Orin (nvgpu)", capability=(8, 7)),
        card("GPU-2", "NVIDIA GB10", capability=(12, 1), fails={"MemoryInfo": pynvml.NVML_ERROR_NOT_SUPPORTED}),
        card("GPU-3", "NVIDIA GH200 480GB", capability=(9, 0)),
    ]
    gpus = discovery.visible_gpus({})
    assert [(gpu.unified_memory, gpu.free_bytes // GIB) for gpu in gpus] == [(True, 50), (True, 50), (False, 40)]
    assert gpus[0].uuid == "GPU-54d0709b"
    assert described_gpu("GB10").unified_memory and not described_gpu("GH200").unified_memory


def test_a_device_stored_without_unified_memory_opens():
    fields = asdict(described_gpu("T4"))
    del fields["unified_memory"]
    assert from_json(Device, fields) == described_gpu("T4")


def test_a_mig_instance_whose_parent_is_closed_to_us(machine):
    instance = card("MIG-1", total=10 * GIB, free=10)
    machine[:] = [card("GPU-1", instances=[instance], fails={"MemoryInfo": pynvml.NVML_ERROR_NO_PERMISSION})]
    (gpu,) = discovery.visible_gpus({})
    assert (gpu.rates.half_tflops, gpu.unified_memory) == (312 / 4, False)


@pytest.mark.parametrize(("domain", "expected"), [("DMA-FQ", {"NCCL_P2P_DISABLE": "1"}), ("identity", {})])
def test_an_iommu_that_translates(domain, expected, machine, root):
    write(root / "sys/bus/pci/devices/0", {"vendor": "0x10de", "class": "0x030000", "iommu_group/type": domain})
    machine[0].bridge = machine[1].bridge = "a"
    gpus = discovery.visible_gpus({})
    linked, apart = gpus[:2], gpus[2:]
    assert peers.nccl_settings(apart, {}) == expected
    assert peers.nccl_settings(linked, {}) == peers.nccl_settings(apart, {"NCCL_P2P_LEVEL": "PIX"}) == {}
