"""Whole runs under the layouts for models that are too big for one device, and on two nodes."""

import json
import os
import socket
import subprocess
from dataclasses import replace

import pytest

import loadmaster
from loadmaster import InputError, Job
from loadmaster.config.parallelism import Parallelism
from loadmaster.config.plan import Loop, Overrides, read_plan
from loadmaster.hardware.selection import Hardware
from loadmaster.launch.rendezvous import Rendezvous, find_rendezvous
from loadmaster.planner.planner import Planner, PlanRequest
from loadmaster.planner.request import find_machine, open_job
from loadmaster.training.planning import as_saved, replay
from tests.support import command, plain, tiny

WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 1024, "num_hidden_layers": 8}


def _plain_losses(folder, rows, size):
    tokenizer = tiny.tokenizer() if "t5" not in folder.name else tiny.tokenizer(None, "$A </s>")
    examples = [plain.tokenize(tokenizer, row) for row in rows]
    steps = [examples[start : start + size] for start in range(0, len(rows), size)]
    return pytest.approx(plain.train(plain.load(folder), steps, 1e-3, weight_decay=0.01).losses, rel=1e-4)


@pytest.mark.parametrize("overrides", [{}, {"layout": "zero3"}], ids=str)
def test_a_budget_that_replicas_exceed_is_kept_by_rare_long_batches_too(overrides, model_folder, tmp_path):
    folder, rows = model_folder("llama-tied", **WIDE), tiny.sums(12)
    rows[-1]["answer"] *= 12
    job = Job(method="full", batch_size=4, lr=1e-3, shuffle=False, save_every=2)
    data, budget = tiny.write_jsonl(tmp_path / "d.jsonl", rows), 100 * 2**20
    assert not loadmaster.plan(folder, job, data=data, devices="2xcpu:100MiB", layout="ddp").fits
    run = loadmaster.train(folder, data, job, out=tmp_path / "out", devices="2xcpu:100MiB", **overrides)
    assert run.plan.layout in {"zero2", "zero3", "pipeline"}
    for device, planned in zip(run.devices, run.plan.devices, strict=True):
        assert (
            0.85 * planned.peak_allocated_bytes < device.peak_bytes <= min(budget, 1.02 * planned.peak_allocated_bytes)
        )
    assert [line["loss"] for line in command.metrics(run.out)] == _plain_losses(folder, rows, 4)


def test_split_runs_and_generates(model_folder, tmp_path):
    folder, rows = model_folder("t5"), tiny.sums(6)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    job = Job(method="full", batch_size=3, lr=1e-3, shuffle=False, eval_data=data)
    run = loadmaster.train(folder, data, job, out=tmp_path / "out", devices="2xcpu", layout="split")
    assert [line["loss"] for line in command.metrics(run.out)] == _plain_losses(folder, rows, 3)
    assert len(run.devices) == 2 and run.evaluations[-1].bleu is not None


@pytest.mark.parametrize(
    ("name", "changes", "told"),
    [
        ("mixtral", {"output_router_logits": True}, "changes when a small copy of the model is cut into stages"),
        (
            "llama-tied",
            {"quantization_config": {"quant_method": "bitsandbytes", "load_in_8bit": True}},
            "only FP8, MXFP4 and the 4-bit",
        ),
    ],
)
def test_a_pipeline_that_would_be_wrong_is_refused(name, changes, told, model_folder, tmp_path):
    config = json.loads((model_folder(name) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(InputError, match=f"--layout pipeline cannot be used: .*{told}"):
        loadmaster.plan(tmp_path, Job(max_length=64), devices="2xcpu", layout="pipeline")


def test_unpinned_it_gets_another_layout_and_the_reason(config_folder, tmp_path):
    options = {"job": Job(batch_size=64, max_length=1024), "devices": "4xA6000", "link_speed": 2}
    assert loadmaster.plan(config_folder("mixtral"), **options).layout == "pipeline"
    config = json.loads((config_folder("mixtral") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"output_router_logits": True}))
    plan = loadmaster.plan(tmp_path, **options)
    assert plan.layout != "pipeline" and any(note.startswith("A pipeline is left out: the") for note in plan.notes)


def test_two_nodes(model_folder, tmp_path):
    folder, rows, out = model_folder("llama-tied"), tiny.sums(8), tmp_path / "out"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    train = [*command.COMMAND, "train", folder, tiny.write_jsonl(tmp_path / "d.jsonl", rows), "--out", out]
    train += ["--method=full", "--lr=1e-3", "--batch-size=4", "--no-shuffle", "--layout=zero3", "--save-every=1"]
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1"}
    starts = [
        (["--nodes=2", "--node-rank=0", f"--rendezvous=127.0.0.1:{port}"], {}),
        ([], slurm | {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(port)}),
    ]
    launchers = [
        subprocess.Popen(
            [*train, "--devices=cpu", *flags], env=os.environ | variables, stdout=subprocess.PIPE, text=True
        )
        for flags, variables in starts
    ]
    try:
        printed = [launcher.communicate(timeout=600)[0] for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.kill()
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert all(f"saved to {out}" in each for each in printed) and "2 CPU workers in 2 nodes" in printed[0]
    assert [line["loss"] for line in command.metrics(out)] == _plain_losses(folder, rows, 4)


TORCHRUN = {"MASTER_ADDR": "head", "MASTER_PORT": "1234", "GROUP_WORLD_SIZE": "3", "GROUP_RANK": "2", "LOCAL_RANK": "0"}
BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_NODEID": "0", "SLURM_JOB_NODELIST": "n[1-2]"}


@pytest.mark.parametrize(
    ("flags", "environment", "found"),
    [
        ({}, {}, None),
        ({}, BATCH_SCRIPT, None),
        ({"rendezvous": "none"}, TORCHRUN, None),
        ({}, TORCHRUN | {"TORCHELASTIC_USE_AGENT_STORE": "True"}, ("head", 1234, 3, 2, True)),
        ({"nodes": 2}, {"MASTER_ADDR": "head", "NODE_RANK": "1"}, ("head", 29500, 2, 1, False)),
        ({"nodes": 2, "node_rank": 0, "rendezvous": "[::1]:80"}, {}, ("::1", 80, 2, 0, False)),
        ({"nodes": 2}, {}, "nothing says where the first one is"),
        ({"nodes": 2, "rendezvous": "head"}, {}, "nothing says which of them this is"),
        ({"nodes": 2, "node_rank": 2, "rendezvous": "head"}, {}, "2 is not one of 2"),
        ({}, TORCHRUN | {"LOCAL_RANK": "1"}, "started more than once"),
    ],
)
def test_where_nodes_meet(flags, environment, found):
    flags = dict.fromkeys(("nodes", "node_rank", "rendezvous")) | flags
    if isinstance(found, str):
        with pytest.raises(InputError, match=found):
            find_rendezvous(**flags, environment=environment)
    else:
        fields = found and dict(zip(("host", "port", "nodes", "node", "hosted"), found, strict=True))
        assert find_rendezvous(**flags, environment=environment) == (fields and Rendezvous(**fields))


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_saved_pipeline_keeps_its_shape(replicas, model_folder):
    folder, job = model_folder("t5"), Job(max_length=32)
    saved = loadmaster.plan(folder, job, devices="4xcpu", layout="pipeline", replicas=replicas)
    hardware, overrides = replay(saved, Hardware(), Overrides())
    again = loadmaster.plan(folder, job, **vars(hardware), **vars(overrides))
    assert (again.replicas, again.stages) == (replicas, saved.stages)


def test_sharding_keeps_the_residual_stream_in_fp32(model_folder, in_workers, tmp_path):
    in_workers(
        "from transformers.models.llama.modeling_llama import LlamaDecoderLayer as Block\n"
        "forward = Block.forward\n"
        "def watched(block, hidden, *given, **named):\n"
        f"    print(hidden.dtype, block.mlp.up_proj.weight.dtype, file=open({str(tmp_path / 'seen')!r}, 'w'))\n"
        "    return forward(block, hidden, *given, **named)\n"
        "Block.forward = watched\n"
    )
    data, job = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.sums(4)), Job(method="full", precision="bf16-mixed")
    loadmaster.train(model_folder("llama-tied"), data, job, out=tmp_path / "out", devices="cpu", layout="zero3")
    assert (tmp_path / "seen").read_text() == "torch.float32 torch.bfloat16\n"


def test_a_saved_plan_is_replayed_whole(config_folder):
    folder, job = config_folder("8b"), Job(method="full", batch_size=4)
    for devices, options in (("8xH100", {"layout": "zero3", "pipeline_parallel": 2}), ("4xH100", {"layout": "split"})):
        first = loadmaster.plan(folder, job, devices=devices, **options)
        moved = {f"model.layers.{number}": int(number >= 10) for number in range(32)}
        saved = replace(first, optimizations=("chunked-loss", "fused-norm", "compile"))
        saved = replace(saved, stages=first.stages | moved) if first.stages else saved
        if first.device_map:
            last = [name for name, place in first.device_map.items() if place == 2][-1]
            saved = replace(saved, device_map=first.device_map | {last: 3})
        assert (saved.stages, saved.device_map) != (first.stages, first.device_map)
        hardware, overrides = replay(saved, Hardware(devices=devices), Overrides())
        source, filled = open_job(str(folder), replace(job, max_length=2048, steps=1))
        request = PlanRequest(
            source=source, job=filled, machine=find_machine(hardware, print), overrides=overrides, loop=Loop()
        )
        again = Planner(as_saved(request, saved)).plan()
        for name in (
            "parallel",
            "stages",
            "device_map",
            "optimizations",
            "precision",
            "micro_batch_tokens",
            "recompute",
        ):
            assert getattr(again, name) == getattr(saved, name), name


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"layout": "split", "pipeline_parallel": 2}, "does not combine with --layout split"),
        ({"layout": "zero3", "pipeline_parallel": 3}, "there are 2 blocks and 4 devices"),
        ({"pipeline_parallel": 2, "stock": True}, "a stock loop cannot train with a pipeline"),
    ],
)
def test_stages_that_cannot_be_had(options, told, model_folder):
    with pytest.raises(InputError, match=told):
        loadmaster.plan(model_folder("llama-tied"), Job(max_length=32), devices="4xcpu", **options)


def test_a_worker_that_cannot_follow_the_plan_asks_for_another(model_folder, in_workers, tmp_path, capsys):
    in_workers(
        "import os\n"
        "from loadmaster.kernels import rotary\n"
        "def refuse(*_):\n"
        "    raise RuntimeError('no kernel image')\n"
        "if os.environ['RANK'] == '1':\n"
        "    rotary.check = refuse\n"
    )
    folder, rows = model_folder("llama-tied"), tiny.sums(8)
    data, job = tiny.write_jsonl(tmp_path / "d.jsonl", rows), Job(method="full", batch_size=4, lr=1e-3, shuffle=False)
    first = loadmaster.plan(folder, job, data=data, devices="2xcpu").optimizations
    run = loadmaster.train(folder, data, job, out=tmp_path / "out", devices="2xcpu")
    assert "CPU worker 1 cannot use fused-rotary, since no kernel image" in capsys.readouterr().out
    assert set(first) - set(run.plan.optimizations) == {"fused-rotary"} and "packing" in run.plan.optimizations
    assert [line["loss"] for line in command.metrics(run.out)] == _plain_losses(folder, rows, 4)


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_the_planner_knows_which_models_pack(name, model_folder):
    planned = loadmaster.plan(model_folder(name), Job(max_length=16), devices="cpu", layout="single", recompute="none")
    assert ("packing" in planned.optimizations) == (name not in tiny.NOT_PACKED)
    assert "chunked-loss" in planned.optimizations


def test_an_edited_layout_in_a_saved_plan_is_followed(config_folder, tmp_path):
    fields = loadmaster.plan(config_folder("8b"), devices="4xH100", layout="zero3", pipeline_parallel=2).to_dict()
    for changes, expected in (
        ({}, Parallelism("zero3", pipeline=2, shard=2)),
        ({"layout": "ddp"}, Parallelism("ddp", replicate=4)),
    ):
        (path := tmp_path / "plan.json").write_text(json.dumps(fields | changes))
        assert read_plan(path).parallel == expected


def test_stages_over_old_and_new_gpus_are_planned(config_folder):
    plan = loadmaster.plan(config_folder("8b"), devices="A100-80GB,V100-32GB", pipeline_parallel=2)
    assert plan.parallel.pipeline == 2
