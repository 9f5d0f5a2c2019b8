"""No command takes the wrong device in silence."""

import re
from dataclasses import replace
from pathlib import Path

import pynvml
import pytest
import torch

import loadmaster
from loadmaster import InputError, RunError
from loadmaster.hardware import discovery, torch_build, visibility
from loadmaster.hardware.compatibility import torch_problem
from loadmaster.hardware.selection import Hardware
from loadmaster.hardware.torch_build import TorchBuild, read_build
from loadmaster.launch.scripts import LaunchRequest, prepare
from loadmaster.planner.request import find_machine
from tests.hardware.conftest import card, fail, write
from tests.support import nvml

ON_PCI = {"sys/bus/pci/devices/0/vendor": "0x10de", "sys/bus/pci/devices/0/class": "0x030200"}
CPU_BUILD = TorchBuild(version="2.16.0+cpu")
CU126 = "pip install torch==2.14.1+cu126 --index-url https://download.pytorch.org/whl/cu126"


@pytest.fixture(autouse=True)
def _script(root, monkeypatch):
    monkeypatch.chdir(root)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    Path("train.py").touch()


def found(devices=None):
    """The devices that `plan` and `train` take, and their notes."""
    notes = []
    machine = find_machine(Hardware(devices=devices), notes.append)
    return [f"{device.kind}:{device.index}" for device in machine.devices], " ".join(notes)


def launched(environment=None, **order):
    with prepare(LaunchRequest(script="train.py", **order), environment or {}, print) as start:
        return start.variables["CUDA_VISIBLE_DEVICES"]


def findings(command=None):
    return [(each.code, each.severity) for each in loadmaster.check(command).findings if each.code != "not-checked"]


def assert_stops(message):
    """The model does not exist, so `train` must stop before it looks for it."""
    for command in (lambda: loadmaster.train("no-model", "no-data.jsonl", out="out"), launched):
        with pytest.raises(RunError, match=re.escape(message)) as raised:
            command()
        assert "--devices cpu" in raised.value.fix
    assert found("cpu") == (["cpu:0"], "") and launched(devices="cpu") == ""


@pytest.mark.parametrize(
    ("code", "files", "message"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, {}, "Driver/library version mismatch"),
        (pynvml.NVML_ERROR_NO_PERMISSION, {}, "may not open"),
        (pynvml.NVML_ERROR_UNKNOWN, {}, "does not answer"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, ON_PCI, "modprobe"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, ON_PCI, "libnvidia-ml.so.1"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, ON_PCI | {".singularity.d": "", "dev/nvidia0": ""}, "--nv"),
    ],
)
def test_a_broken_driver_stops_every_command(code, files, message, root, monkeypatch):
    write(root, files)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(code))
    assert_stops(message)
    with pytest.raises(RunError, match=message):
        loadmaster.plan("no-model")
    assert findings() == findings("python train.py") == [("broken-driver", "error")]
    assert findings("CUDA_VISIBLE_DEVICES= python train.py") == []
    assert found("2xH100") == (["cuda:0", "cuda:1"], "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert found() == (["cpu:0"], "") and findings() == []


def test_a_driver_that_offers_no_gpu(machine, root):
    machine[:] = [card("GPU-1", instances=[None])]
    assert_stops("they have no instances")
    machine[:] = [card("GPU-1", fails={"HandleByIndex": pynvml.NVML_ERROR_NO_PERMISSION})]
    assert_stops("may not open")
    machine.clear()
    assert found() == (["cpu:0"], "")
    write(root, ON_PCI)
    assert_stops("the driver finds none")


def test_the_cpu_is_right_where_no_gpu_was_given(root, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert found() == (["cpu:0"], "")
    write(root, ON_PCI)
    with monkeypatch.context() as job:
        job.setenv("SLURM_JOB_ID", "7")
        assert found()[0] == ["cpu:0"] and "--gres=gpu:1" in found()[1] and findings() == []
        job.setenv("SLURM_JOB_GPUS", "0")
        with pytest.raises(RunError, match="libnvidia-ml"):
            found()
    write(root, {".dockerenv": ""})
    assert found()[0] == ["cpu:0"] and "--gpus all" in found()[1] and findings() == []
    (root / ".dockerenv").unlink()
    (root / "sys/bus/pci/devices/0/driver").symlink_to("../../drivers/vfio-pci")
    assert found() == (["cpu:0"], "")


def test_a_list_that_names_no_gpu_does_not_mean_the_cpu(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(RunError, match=r"no GPU is visible \(CUDA_VISIBLE_DEVICES=7\)"):
        found()


def test_amd(machine, root, monkeypatch):
    machine.clear()
    nodes = root / "sys/class/kfd/kfd/topology/nodes"
    write(root, {"dev/kfd": ""})
    write(nodes, {"0/properties": "simd_count 0", "1/properties": "simd_count 24\ngfx_target_version 110003"})
    assert found() == (["cpu:0"], "")  # A laptop's own graphics.
    with monkeypatch.context() as rocm:
        rocm.setattr(torch_build, "installed_torch", lambda: TorchBuild(version="2.13.0+rocm7.2", rocm=True))
        assert_stops("built for ROCm")
    write(nodes, {"2/properties": "simd_count 416\ngfx_target_version 90010"})
    assert_stops("AMD's (gfx90a)")
    assert findings() == [("unsupported-gpu", "error")]


@pytest.mark.parametrize(
    ("name", "options", "code", "message"),
    [
        ("V100-16GB", {}, "unsupported-gpu", f"no sm_70 kernels for GPU 0 (V100 SXM2 16GB).\nfix: run `{CU126}`"),
        ("H100", {"cuda": (12, 2)}, "driver-mismatch", f"only up to CUDA 12.2.\nfix: run `{CU126}`"),
        ("5090", {"cuda": (12, 8)}, "driver-mismatch", "fix: update the driver to one for CUDA 13.0 (580 or newer). "),
        ("T4", {"build": CPU_BUILD}, "driver-mismatch", "run `pip install torch==2.16.0+cu132 --index-url"),
        ("T4", {"build": CPU_BUILD, "cuda": (11, 4)}, "driver-mismatch", "(580 or newer), and run `pip install"),
        ("V100-16GB", {"build": CPU_BUILD}, "driver-mismatch", f"fix: run `{CU126}`"),  # Later releases lack sm_70.
        ("Jetson AGX Orin", {}, "unsupported-gpu", "run `pip install torch==2.14.1+cu132 --index-url"),
    ],
)
def test_a_torch_that_cannot_use_the_gpu(name, options, code, message, model_folder, monkeypatch):
    nvml.install(monkeypatch, [name], **options)
    assert_stops(message)
    plan = loadmaster.plan(model_folder("llama-tied"), loadmaster.Job(max_length=8), layout="single")
    assert plan.devices[0].kind == "cuda" and "Before training" in plan.notes[0]
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(loadmaster.RunError, match=re.escape(message)):
        loadmaster.load("never/downloaded")
    assert findings() == [(code, "error")] and findings("python train.py") == [(code, "warning")]


def test_unsupported_gpus_are_left_out_unless_named(monkeypatch):
    survey = nvml.install(monkeypatch, ["V100-16GB", "5090"])
    assert found()[0] == ["cuda:1"] and found()[1].endswith("GPU 0 (V100 SXM2 16GB). It is left out.")
    assert launched() == "1" and ("unsupported-gpu", "warning") in findings()
    assert found("0,1")[0] == ["cuda:0", "cuda:1"]
    assert f"For --devices 0, run `{CU126}`" in torch_problem([gpu for (gpu,) in survey.gpus]).fix


@pytest.mark.parametrize(
    ("architectures", "runs", "fails"),
    [
        ("sm_86", [8.6, 8.9], [8.0, 8.7, 9.0]),
        ("sm_100 sm_120", [10.3, 12.1], [11.0]),
        ("sm_100a compute_100a", [10.0], [10.3, 12.0]),
        ("sm_100f compute_100f", [10.0, 10.3], [12.0]),
        ("sm_80 compute_80", [8.7, 9.0, 12.0], [7.5]),
    ],
)
def test_cudas_rules_of_compatibility(architectures, runs, fails):
    build = replace(nvml.CU130, architectures=tuple(architectures.split()))
    assert [each for each in runs + fails if build.has_kernels_for(each)] == runs


def test_ptx_needs_a_driver_as_new_as_itself():
    build = TorchBuild(version="2.11.0", cuda=(12, 9), architectures=("sm_90", "compute_90"))
    assert build.has_kernels_for(12.0, (12, 9)) and not build.has_kernels_for(12.0, (12, 8))


def test_a_build_is_read_from_its_files(root):
    version = "__version__ = '2.14.1+cu130'\ncuda: Optional[str] = '13.0'\nhip: Optional[str] = None"
    write(root, {"version.py": version})
    assert read_build(root) == replace(nvml.CU130, architectures=())
    write(root, {"lib/libtorch_python.so": "\0sm_90\0\0sm_90 sm_100a compute_100\0"})
    assert read_build(root).architectures == ("sm_90", "sm_100a", "compute_100")
    real = read_build(Path(torch.__file__).parent)
    flags = torch._C._cuda_getArchFlags() if torch.version.cuda else ""
    assert (real.version, " ".join(real.architectures)) == (torch.__version__, flags)


@pytest.mark.parametrize(
    "query", ["HandleByIndex", "ComputeRunningProcesses", "Name", "MemoryInfo", "NvLinkState", "UUID", "MigMode"]
)
def test_a_lost_gpu_is_left_out_and_the_others_keep_their_numbers(query, machine, monkeypatch):
    machine[1].fails = {query: pynvml.NVML_ERROR_GPU_IS_LOST}
    note = "GPU 1 does not answer (NVML: GPU is lost), so it is left out."
    assert found() == (["cuda:0", "cuda:2", "cuda:3"], note)
    assert findings() == [("lost-gpu", "warning")]
    assert launched({"CUDA_VISIBLE_DEVICES": "1,2"}) == "GPU-bb3"
    assert launched({"SLURM_JOB_ID": "5", "SLURM_JOB_GPUS": "1,2"}) == "GPU-bb3"
    del machine[2:], machine[0]
    assert_stops("GPU 0 does not answer")


def test_mig_instances_are_not_mixed_with_other_gpus(machine):
    machine[0].instances = [card("MIG-1"), card("MIG-2")]
    assert found()[0] == ["cuda:2", "cuda:3"] and "is a MIG instance" in found()[1]
    assert launched() == "GPU-bb3,GPU-cc4" and launched(devices="0") == "MIG-1"
    assert launched({"CUDA_VISIBLE_DEVICES": "MIG-2,MIG-1"}) == "MIG-2"
    with pytest.raises(InputError, match="cannot train with another GPU"):
        found("0,2")
    assert [gpu.uuid for gpu in visibility.resolve(discovery.survey().gpus, None).devices] == ["MIG-1"]


def test_a_gpu_that_no_wheel_serves(monkeypatch):
    survey = nvml.machine(["V100-16GB"])
    kepler = replace(survey.gpus[0][0], capability=3.7)
    monkeypatch.setattr(discovery, "survey", lambda: replace(survey, gpus=[[kepler]]))
    monkeypatch.setattr(torch_build, "installed_torch", lambda: nvml.CU130)
    assert "TORCH_CUDA_ARCH_LIST='3.7'" in torch_problem([kepler]).fix
