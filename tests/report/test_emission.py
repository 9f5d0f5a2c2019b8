"""The emitted files, run by accelerate and DeepSpeed."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
import yaml

import loadmaster
from loadmaster import InputError, Job
from loadmaster.config.pretrained.source import open_source
from loadmaster.integration.emit import check_folder, write_configs
from loadmaster.models.skeleton import build_on_meta
from tests.support import plain

pytestmark = pytest.mark.xdist_group("emission")  # DeepSpeed compiles its CPU collectives on first use.

SCRIPT = Path(__file__).parent.parent / "support/stock_script.py"


def emitted(model, folder, devices="2xcpu", **options):
    job = Job(method="full", batch_size=8, max_length=20)
    write_configs(loadmaster.plan(model, job, devices=devices, stock=True, micro_batch=2, **options), folder)
    return folder


@pytest.mark.parametrize(
    ("options", "engine", "stage"),
    [
        ({"layout": "ddp"}, "DistributedDataParallel", None),
        ({"layout": "zero2", "engine": "deepspeed"}, "DeepSpeedEngine", 2),
        ({"layout": "zero3", "engine": "deepspeed"}, "DeepSpeedEngine", 3),
    ],
)
def test_the_launch_trains_on_two_cpu_ranks(options, engine, stage, model_folder, tmp_path):
    if stage and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    model = model_folder("llama-untied")
    folder = emitted(model, tmp_path / "a folder; $(x)", **options)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {
        "PATH": path,
        "MASTER_PORT": str(port),
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    }
    finished = subprocess.run(
        [folder / "launch.sh", SCRIPT, model, folder], env=environment, capture_output=True, text=True, timeout=600
    )
    assert finished.returncode == 0, finished.stderr[-3000:]
    ids = list(range(5, 25))
    expected = plain.loss_of(plain.load(model), [(ids, ids)]).item()
    for rank in range(2):
        report = json.loads((folder / f"rank-{rank}.json").read_text())
        assert (report["processes"], report["engine"], report["stage"]) == (2, engine, stage)
        first, second, third, *_, last = report["losses"]
        assert first == second == pytest.approx(expected, rel=1e-4) and last < third < first  # Two passes a step.


@pytest.mark.parametrize("layout", ["zero2", "zero3"])
def test_accelerate_reads_the_fsdp_settings(layout, model_folder, tmp_path, monkeypatch):
    """accelerate runs FSDP only on accelerators, so this goes as far as the plugin that a worker would build."""
    from accelerate.commands import launch

    folder = emitted(model_folder("llama-untied"), tmp_path, "2xA6000", layout=layout, offload=True)
    arguments = launch.launch_command_parser().parse_args(
        ["--config_file", str(folder / "accelerate.yaml"), "script.py"]
    )
    arguments, *_ = launch._validate_launch_command(arguments)
    monkeypatch.setattr(os, "environ", accelerate.utils.prepare_multi_gpu_env(arguments))
    plugin = accelerate.FullyShardedDataParallelPlugin()
    assert (plugin.fsdp_version, plugin.reshard_after_forward) == (2, layout == "zero3")
    assert isinstance(plugin.cpu_offload, torch.distributed.fsdp.CPUOffloadPolicy)
    assert plugin.transformer_cls_names_to_wrap == ["LlamaDecoderLayer"]
    assert "FULL_STATE_DICT" in str(plugin.state_dict_type)  # What Trainer.save_model looks for.
    assert yaml.safe_load((folder / "accelerate.yaml").read_text())["mixed_precision"] == "bf16"


def test_the_launch_finds_its_gpus_on_any_node(model_folder, tmp_path):
    (stand_in := tmp_path / "accelerate").write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES"\n')
    stand_in.chmod(0o755)

    def launched(plan, **environment):
        write_configs(plan, tmp_path / "emitted")
        environment["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        finished = subprocess.run([tmp_path / "emitted/launch.sh"], env=environment, capture_output=True, text=True)
        return finished.stderr if finished.returncode else finished.stdout.strip()

    job = Job(method="full", batch_size=8, max_length=20)
    described = loadmaster.plan(model_folder("llama-untied"), job, devices="2xA6000", stock=True, layout="ddp")
    gpus = [replace(each, index=2 * each.index + 1, uuid=f"GPU-{each.index}") for each in described.devices]
    local = replace(described, devices=tuple(gpus))
    assert launched(local) == launched(local, CUDA_VISIBLE_DEVICES="0,1,2,3") == "1,3"
    assert launched(described) == "0,1"
    for plan in (local, described):
        assert launched(plan, CUDA_VISIBLE_DEVICES="11,13,5") == "11,13"
        assert launched(plan, CUDA_VISIBLE_DEVICES="GPU-a,GPU-b") == "GPU-a,GPU-b"
        assert "needs 2 GPUs on each node, but CUDA_VISIBLE_DEVICES=1.\nfix:" in launched(
            plan, CUDA_VISIBLE_DEVICES="1"
        )


@pytest.mark.parametrize("name", ["8b", "1b-tied", "nllb", "t5", "llava", "whisper"])
def test_a_device_map_covers_the_model_and_keeps_ties_together(name, config_folder, tmp_path):
    plan = loadmaster.plan(config_folder(name), devices="4xA100-80GB", stock=True, layout="split")
    write_configs(plan, tmp_path)
    device_map = json.loads((tmp_path / "device_map.json").read_text())
    model = build_on_meta(open_source(str(config_folder(name))), torch.float32, media=True)
    accelerate.utils.check_device_map(model, device_map)
    assert set(device_map.values()) == {0, 1, 2, 3}
    homes = {}
    for path, weight in model.named_parameters(remove_duplicate=False):
        (home,) = (place for key, place in device_map.items() if f"{path}.".startswith(f"{key}."))
        assert homes.setdefault(weight, home) == home


def test_transformers_loads_with_the_device_map(model_folder, tmp_path):
    model = model_folder("bart")
    device_map = json.loads((emitted(model, tmp_path, layout="split") / "device_map.json").read_text())
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(model, device_map=device_map)
    examples = [([5, 6, 7], [8, 9])]
    assert plain.loss_of(loaded, examples) == plain.loss_of(plain.load(model), examples)


def test_only_our_own_files_are_replaced(model_folder, tmp_path):
    model = model_folder("llama-untied")
    emitted(model, tmp_path, layout="split")
    assert not (emitted(model, tmp_path, layout="ddp") / "device_map.json").exists()
    for name in ("deepspeed.json", "device_map.json"):
        (tmp_path / name).write_text("mine")
    emitted(model, tmp_path, layout="ddp")
    with pytest.raises(InputError, match=r"holds 'device_map\.json', which loadmaster did not write"):
        emitted(model, tmp_path, layout="split")
    (tmp_path / "settings.json").write_text("mine")
    with pytest.raises(InputError, match=r"holds 'settings\.json', which"):
        check_folder(tmp_path, on_deepspeed=False)
    for name in ("deepspeed.json", "device_map.json", "settings.json"):
        assert (tmp_path / name).read_text() == "mine"
