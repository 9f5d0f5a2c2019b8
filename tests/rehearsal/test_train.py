"""`train`'s own workers on virtual GPUs, through the real command."""

import functools
import itertools
import json
import subprocess
from pathlib import Path

import pytest
import torch

import loadmaster
from loadmaster import Job
from loadmaster.config.files import from_json
from loadmaster.config.plan import Plan
from tests.support import command, configs, tiny

GIB = 2**30
LAYOUTS = ["single", "ddp", "zero2", "zero3", "zero3 --offload", "pipeline", "split"]
METHODS = ["full", "lora", "qlora"]
PRECISIONS = {"fp32": "2xA100-80GB", "bf16-mixed": "2xRTX4090", "fp16-mixed": "2xT4"}
# A Latin square: each layout meets each method and each precision, and each method each precision.
PAIRWISE = [
    (layout, method, list(PRECISIONS)[(row + column) % 3])
    for row, layout in enumerate(LAYOUTS)
    for column, method in enumerate(METHODS)
]
JOB = {"batch_size": 6, "steps": 3, "lr": 1e-3, "eval_split": 2}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture(scope="module")
def model(model_folder):
    return model_folder("llama-tied", hidden_size=64, head_dim=16, intermediate_size=128)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "data.jsonl", tiny.sums(20))


@pytest.fixture(scope="module")
def losses_on_the_cpu(model, data, tmp_path_factory):
    @functools.cache
    def train(method):
        run = loadmaster.train(
            model, data, Job(method=method, **JOB), out=tmp_path_factory.mktemp("out"), devices="cpu"
        )
        return [line["loss"] for line in command.metrics(run.out)]

    return train


def bf16_config(tmp_path_factory, name, **changes):
    folder = tmp_path_factory.mktemp(name)
    config = configs.CONFIGS[name]()
    config.update(changes | {"dtype": torch.bfloat16})
    config.save_pretrained(folder)
    return folder


def rehearse(options, *arguments, status=0):
    done = command.loadmaster("rehearse", "--report", "report.json", *options, "-m", "loadmaster", "train", *arguments)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    assert command.names(Path()) == ["report.json"]
    return json.loads(Path("report.json").read_text())


@pytest.mark.parametrize(("layout", "method", "precision"), PAIRWISE)
def test_each_layout_method_and_precision(layout, method, precision, model, data, losses_on_the_cpu):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in JOB.items()]
    flags += ["--precision=fp32"] * (precision == "fp32")  # The others are what `auto` picks on their GPUs.
    flags += ["--method", method, "--micro-batch-tokens", 100, "--layout", *layout.split()]
    report = rehearse(["--devices", PRECISIONS[precision], "--compute"], model, data, *flags)

    assert (report["plan"]["precision"], report["findings"]) == (precision, [])
    assert sum(device["peak_allocated_bytes"] > 0 for device in report["devices"]) == 1 + (layout != "single")
    assert report["losses"] == pytest.approx(losses_on_the_cpu(method), rel=1e-4 if precision == "fp32" else 2e-2)
    # Offloaded gradients have to reach the host, and fp16 has to know whether they are finite.
    waits = {place.partition(":")[0] for place in report["waits"] if not ("offload" in layout and ".fsdp." in place)}
    asker = "loadmaster.training.stepper" if "offload" in layout else "loadmaster.kernels.optimizer"
    assert waits == ({asker} if precision == "fp16-mixed" else set())


@pytest.mark.parametrize(
    ("devices", "flags"),
    [
        ("RTX4090", "--method qlora"),
        ("2xA6000", "--method full --layout zero3 --offload"),
        ("2xA100-80GB", "--method full --layout zero3"),
        ("2xRTX4090", "--method qlora --layout pipeline"),
    ],
)
def test_shape_only_peaks_are_the_plans(devices, flags, tmp_path_factory):
    """With only a config. The one step of long examples lies far past the steps that a rehearsal runs."""
    folder = bf16_config(tmp_path_factory, "8b", num_hidden_layers=6)
    rows = [{"text": "word" * (2000 if number >= 36 else 300)} for number in range(40)]
    arguments = [folder, tiny.write_jsonl(folder / "data.jsonl", rows), "--batch-size=4", "--no-shuffle"]
    report = rehearse(["--devices", devices], *arguments, *flags.split())

    for device in report["devices"]:
        assert device["planned_bytes"] == pytest.approx(device["peak_allocated_bytes"], rel=0.03)
    totals = [[device["peak_total_bytes"] for device in each["devices"]] for each in (report, report["plan"])]
    assert totals[1] == pytest.approx(totals[0], rel=0.03)
    host = report["host"]
    assert host["planned_bytes"] == pytest.approx(host["peak_total_bytes"], rel=0.03)
    tensors = sum(report["plan"]["host_breakdown"][part] for part in ("tensors", "pinned"))
    assert tensors == pytest.approx(host["peak_allocated_bytes"], rel=0.03, abs=2**25)
    assert host["pinned_bytes"] == pytest.approx(report["plan"]["host_breakdown"]["pinned"], abs=2**20)
    if "offload" not in flags:  # The trained state of the full fine-tune is 26 GiB, and its largest tensor 2.
        assert host["peak_allocated_bytes"] < 4 * GIB
    assert report["steps"] == 2 and any("8 of the 10 steps" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("name", "changes", "flags"),
    [
        ("8b", {"num_hidden_layers": 3, "vocab_size": 2048}, "--layout zero3"),  # Gathering a block is the peak.
        ("8b", {"num_hidden_layers": 3, "vocab_size": 2048}, "--layout zero3 --method full"),
        ("flan-t5", {"d_model": 2048, "num_layers": 2, "num_decoder_layers": 2}, "--layout split"),
    ],
)
def test_shape_only_peaks_of_short_examples(name, changes, flags, tmp_path_factory):
    folder = bf16_config(tmp_path_factory, name, **changes)
    data = tiny.write_jsonl(folder / "data.jsonl", [{"question": "word" * 40, "answer": "word" * 40}] * 4)
    report = rehearse(["--devices", "2xA6000"], folder, data, "--batch-size=2", *flags.split())
    for device in report["devices"]:
        assert device["planned_bytes"] == pytest.approx(device["peak_allocated_bytes"], rel=0.03, abs=2**25)


def test_sharded_stages_stay_within_the_plan(tmp_path_factory):
    folder = bf16_config(tmp_path_factory, "8b", num_hidden_layers=6)
    data = tiny.write_jsonl(folder / "data.jsonl", [{"text": "word" * 1000}] * 16)
    flags = ["--batch-size=8", "--method=full", "--layout=zero3", "--pipeline-parallel=2"]
    for device in rehearse(["--devices", "4xA100-80GB"], folder, data, *flags)["devices"]:
        assert 0.98 <= device["planned_bytes"] / device["peak_allocated_bytes"] <= 1.5


def test_a_mistyped_flag_is_named_with_no_traceback(model, data):
    done = command.loadmaster("rehearse", "--devices", "T4", "-m", "loadmaster", "train", model, data, "--stepz=2")
    assert done.returncode == 1 and "Traceback" not in done.stderr and "Headroom" not in done.stdout
    assert "has no option '--stepz'. Did you mean --steps?" in done.stdout


def test_a_stopped_rehearsal_gives_no_verdict_and_offers_no_checkpoint(model, data):
    arguments = ["rehearse", "--devices=T4", "--compute", "-m", "loadmaster", "train", model, data, "--steps=1000000"]
    with subprocess.Popen(
        [*command.COMMAND, *arguments, "--save-every=1"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        before = list(itertools.takewhile(lambda line: not line.startswith("step "), process.stdout))
        process.terminate()
        after = process.stdout.read()
    assert "nothing is really saved to out" in "".join(before)
    assert "the rehearsal was stopped" in after and "go on from" not in after and "will not work" not in after
    assert process.returncode and not command.names(Path())


def test_a_script_that_trains_gets_the_plan_of_that_machine_and_harms_nothing(model, data):
    Path("out").mkdir()
    Path("script.py").write_text(
        "import sys, loadmaster, peft\n"
        "job = loadmaster.Job(steps=2, save_every=1)\n"
        "run = loadmaster.train(*sys.argv[1:], job, devices='1')\n"
        "assert peft.PeftConfig.from_pretrained(run.out).r == 16\n"
        "open('peak.txt', 'w').write(str(run.devices[0].peak_bytes))\n"
    )
    rehearsal = loadmaster.rehearse("script.py", [model, data], devices="T4+L4", host_memory="16GiB", compute=True)
    assert rehearsal.ok and command.names(Path()) == ["peak.txt", "script.py"]
    assert [device.peak_allocated_bytes for device in rehearsal.devices] == [0, int(Path("peak.txt").read_text())]
    planned = loadmaster.plan(model, Job(steps=2, save_every=1), data=data, devices="L4", host_memory="16GiB")
    for figure in ("peak_total_bytes", "breakdown"):
        assert getattr(rehearsal.plan.devices[0], figure) == getattr(planned.devices[0], figure)
    assert (rehearsal.plan.host_bytes, rehearsal.host.free_bytes) == (planned.host_bytes, 16 * GIB)
    assert from_json(Plan, json.loads(rehearsal.to_json())["plan"]) == rehearsal.plan


def test_too_little_host_ram_is_the_finding(config_folder, data):
    options = ["--devices", "RTX4090", "--host-memory", "32GiB"]
    (finding,) = rehearse(options, config_folder("8b"), data, "--method=full", "--offload", status=1)["findings"]
    assert finding["code"] == "host-out-of-memory" and "GiB of free host RAM, in place of 32.0 GiB" in finding["fix"]


def test_nccl_takes_no_tensor_on_the_host():
    Path("reduce.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('nccl')\n"
        "dist.all_reduce(torch.ones(1, device='cuda'))\n"
        "dist.all_reduce(torch.ones(1), group=dist.new_group(backend='gloo'))\n"
        "dist.barrier()\n"
        "dist.all_reduce(torch.ones(1))\n"
    )
    (finding,) = loadmaster.rehearse("reduce", module=True, devices="T4", processes=1).findings
    assert (finding.code, finding.line) == ("device-mismatch", 6) and "NCCL takes only" in finding.message
    with pytest.raises(loadmaster.InputError, match="there is no module 'absent"):
        loadmaster.rehearse("absent.train", module=True, devices="T4")
