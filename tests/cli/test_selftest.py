import json
import os
from pathlib import Path

import pytest

import loadmaster
from loadmaster.hardware.selection import Hardware
from loadmaster.training.selftest.driver import run_selftest
from loadmaster.training.selftest.results import row
from tests.support import command, nvml

LAYOUTS = ["single", "ddp", "zero2", "zero3", "pipeline", "split", "zero3 + offload"]


def names(results, group, *statuses):
    return [each["name"] for each in results if each["group"] == group and each["status"] in statuses]


@pytest.mark.parametrize("devices", ["2xcpu", pytest.param("0,1", marks=pytest.mark.gpu(count=2))])
def test_a_sound_machine_passes_offline_and_plans_with_its_rates(devices, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert loadmaster.plan(model_folder("llama-tied"), devices=devices).rates == "catalogue"
    done = command.loadmaster("selftest", "--json", "--devices", devices, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 0 and "This machine passes" in done.stderr, done.stderr
    results = json.loads(done.stdout)["results"]
    assert names(results, "layout", "pass") == LAYOUTS
    assert names(results, "checkpoint", "pass") == ["stop under zero3, resume under ddp"]
    assert "links" in names(results, "machine", "pass", "warn") and len(names(results, "kernel", "pass")) >= 5
    assert names(results, "prediction", "pass", "warn")[-3:] == ["a worker's own RAM", "peak memory", "step time"]
    planned = command.loadmaster(
        "plan", model_folder("llama-tied"), "--devices", devices, env=os.environ | {"COLUMNS": "200"}
    )
    assert "rates that `loadmaster selftest` measured here" in planned.stdout


def test_its_gpu_path_names_a_wrong_kernel_and_a_wrong_layout(in_workers, tmp_path, monkeypatch, capfd):
    """On a virtual GPU whose flash attention is off by a tenth, and whose offloaded gradients are never clipped."""
    in_workers(
        "import os, sys\n"
        "if 'LOADMASTER_REHEARSAL' in os.environ:\n"
        "    sys.modules['triton'] = None\n"
        "    from loadmaster.kernels import attention\n"
        "    from loadmaster.parallel.weights import RankWeights as Weights\n"
        "    flash, norm = attention.varlen_flash_attention, Weights.gradient_norm\n"
        "    attention.varlen_flash_attention = lambda *given, **named: flash(*given, **named) * 1.1\n"
        "    Weights.gradient_norm = lambda self: norm(self) / (100 if self._parallel.sharded else 1)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    rehearsal = loadmaster.rehearse("loadmaster", ["selftest", "--json"], module=True, devices="L4", compute=True)
    found = json.loads(capfd.readouterr().out)
    assert not found["ok"] and not rehearsal.ok and not list(Path(os.environ["XDG_CACHE_HOME"]).glob("*/rates"))
    results = found["results"]
    assert names(results, "kernel", "fail") == ["packed-attention"]
    assert {"fused-norm", "a packed step with the chunked loss"} <= set(names(results, "kernel", "pass"))
    assert [names(results, "layout", each) for each in ("pass", "fail")] == [["single"], ["zero3 + offload"]]
    assert names(results, "checkpoint", "pass") == ["stop and resume"]


def test_a_torch_without_the_cards_architecture_ends_it_at_once(monkeypatch):
    nvml.install(monkeypatch, ["V100 SXM2 16GB"])
    found = run_selftest(Hardware())
    assert [(each.name, each.status) for each in found.results] == [("driver", "pass"), ("architecture", "fail")]
    assert "no sm_70 kernels" in row(found.results[1]) and "pip install torch" in row(found.results[1])
    with pytest.raises(loadmaster.InputError, match="a selftest proves this one"):
        run_selftest(Hardware(devices="2xT4"))
