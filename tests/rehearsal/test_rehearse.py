"""Whole rehearsals of real scripts."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers

import loadmaster
from loadmaster import Job
from tests.support import command, tiny

SCRIPTS = Path(__file__).with_name("scripts")
FOUNDING = Path(__file__).parents[2] / "examples/founding"
needs_trl = pytest.mark.skipif(not find_spec("trl"), reason="needs trl")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def rehearse_text(text, devices="2xT4", **options):
    Path("script.py").write_text(f"import torch, transformers\n{text}")
    return loadmaster.rehearse("script.py", devices=devices, **options)


def only(rehearsal, code):
    (finding,) = rehearsal.findings
    assert finding.code == code
    assert rehearsal.ok == (finding.severity == "warning")
    return finding


@needs_trl
def test_computed_losses_are_the_cpus(model_folder, tmp_path):
    more = {"olmo2": "qwen2", "stablelm": "qwen2", "starcoder2": "qwen2", "mbart": "bart", "pegasus": "bart"}
    models = [str(model_folder(name)) for name in tiny.ARCHITECTURES]
    models += [str(tiny.save_model(like, tmp_path / kind, model_type=kind)) for kind, like in more.items()]
    assert len({transformers.AutoConfig.from_pretrained(each).model_type for each in models}) >= 20
    models += [f"{model_folder(name)}:4bit" for name in ("llama-tied", "gpt2", "bart")]
    on_cpu = subprocess.run(
        [sys.executable, SCRIPTS / "trainers.py", "cpu.json", *models], capture_output=True, text=True
    )
    assert on_cpu.returncode == 0, on_cpu.stderr[-3000:]
    rehearsal = loadmaster.rehearse(SCRIPTS / "trainers.py", ["gpu.json", *models], devices="A6000", compute=True)
    assert rehearsal.findings == []
    cpu, gpu = (json.loads(Path(name).read_text()) for name in ("cpu.json", "gpu.json"))
    assert gpu["gpu"] and all(len(losses) == 6 for losses in cpu["losses"].values())
    assert gpu["losses"] == {name: pytest.approx(losses, rel=1e-5) for name, losses in cpu["losses"].items()}


@pytest.mark.parametrize(
    ("layout", "processes", "recompute"), [("single", None, "none"), ("ddp", 2, "all"), ("zero3", 2, "all")]
)
def test_peaks_agree_with_the_plan(layout, processes, recompute, config_folder):
    folder, devices = config_folder("1b-tied"), f"{processes or 1}xA100-80GB"
    arguments = [folder, layout, 2, 1024, *["checkpointing"] * (recompute == "all")]
    rehearsal = loadmaster.rehearse(SCRIPTS / "stock_loop.py", arguments, devices=devices, processes=processes)
    job = Job(method="full", batch_size=2 * (processes or 1), max_length=1024)
    plan = loadmaster.plan(folder, job, devices=devices, stock=True, layout=layout, micro_batch=2, recompute=recompute)
    assert rehearsal.findings == [] and rehearsal.steps >= 2
    planned = [device.peak_allocated_bytes for device in plan.devices]
    assert [device.peak_allocated_bytes for device in rehearsal.devices] == pytest.approx(planned, rel=0.02)


@pytest.mark.gpu
def test_peaks_agree_with_a_real_gpu(tmp_path):
    folder = tiny.save_model("llama-tied", tmp_path / "model", hidden_size=1024, vocab_size=100000, head_dim=128)
    arguments = [folder, "single", "4", "1024"]
    real = subprocess.check_output([sys.executable, SCRIPTS / "stock_loop.py", *arguments], text=True).split()[-1]
    rehearsal = loadmaster.rehearse(SCRIPTS / "stock_loop.py", arguments, devices="0")
    assert rehearsal.devices[0].peak_allocated_bytes == pytest.approx(int(real), rel=0.03)


@pytest.mark.parametrize("layout", ["ddp", "zero3"])
def test_computed_ranks_really_train(layout, model_folder, capfd):
    arguments = [model_folder("llama-untied"), layout, 2, 8]
    assert loadmaster.rehearse(
        SCRIPTS / "stock_loop.py", arguments, devices="2xA6000", processes=2, compute=True, steps=3
    ).ok
    losses = sorted(set(map(float, re.findall(r"loss (\d+\.\d+)", capfd.readouterr().out))))
    assert len(losses) == 3 and losses[0] < losses[-1] - 1


@pytest.mark.parametrize("version", [1, 2])
def test_trainer_under_fsdp_trains_evaluates_and_saves(version, model_folder):
    rehearsal = rehearse_text(
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(model_folder('qwen2', vocab_size=30000))!r})\n"
        "rows = [{'input_ids': [5] * 16, 'labels': [5] * 16}] * 200\n"
        f"arguments = transformers.TrainingArguments('out', fsdp=True, fsdp_config={{'version': {version}}})\n"
        "trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)\n"
        "trainer.train()\ntrainer.evaluate()\ntrainer.save_model()\nassert trainer.is_fsdp_enabled\n",
        processes=2,
    )
    assert (rehearsal.findings, rehearsal.steps) == ([], 2)


def test_case_1_leaves_the_first_gpu_empty_or_moves_the_model(config_folder, capfd):
    script = FOUNDING / "1_empty_first_gpu.py"
    only(loadmaster.rehearse(script, [config_folder("7b")], devices="8xTITANV"), "uneven-memory")
    assert "layers on each GPU: [0, " in capfd.readouterr().out
    moved = only(loadmaster.rehearse(script, [config_folder("7b")], devices="2xTITANV"), "model-moved")
    assert "accelerator.prepare" in moved.source and "loaded on cuda:1, and was moved to cuda:0" in moved.message


def test_case_2_has_too_many_processes(model_folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    model = model_folder("qwen2", vocab_size=30000)
    rehearsal = loadmaster.rehearse(FOUNDING / "2_too_many_processes.py", [model], devices="4xA100-80GB", processes=3)
    assert "3 processes, but only 2 GPUs" in only(rehearsal, "too-many-processes").message
    assert [bool(device.peak_allocated_bytes) for device in rehearsal.devices] == [False, True, True, False]


def test_case_3_runs_unevenly_or_meets_on_two_devices(config_folder):
    script = FOUNDING / "3_two_devices.py"
    only(loadmaster.rehearse(script, [config_folder("nllb")], devices="2xA6000"), "uneven-memory")
    only(loadmaster.rehearse(script, [config_folder("marian")], devices="2xA6000"), "device-mismatch")
    flags = ["--devices", "2xA6000", "--report", "report.json", "--html", "report.html"]
    finished = command.loadmaster("rehearse", *flags, script, config_folder("nllb"), "--cut-inside-a-layer")
    assert finished.returncode == 1 and "residual + hidden_states" in finished.stderr
    assert "loadmaster/rehearsal" not in finished.stderr
    report = json.loads(Path("report.json").read_text())
    (finding,) = report["findings"]
    assert (report["ok"], finding["code"], finding["source"]) == (False, "device-mismatch", "trainer.train()")
    assert finding["module"] == "model.encoder.layers.0 (M2M100EncoderLayer)" and "cuts inside" in finding["message"]
    assert all(device["peak_allocated_bytes"] for device in report["devices"])
    for shown in (" ".join(finished.stdout.split()), Path("report.html").read_text(encoding="utf-8")):
        assert all(words in shown for words in ("will not work", "device-mismatch", "mean nothing", "Not modelled"))


def test_case_3_in_trl(config_folder, model_folder):
    pytest.importorskip("trl", minversion="1.21")  # The fault is in a loss that 1.0 does not have.
    arguments = [config_folder("8b"), model_folder("llama-tied")]
    only(loadmaster.rehearse(FOUNDING / "3_sft_trainer.py", arguments, devices="2xA6000"), "device-mismatch")


def test_case_4_is_uneven(config_folder):
    rehearsal = loadmaster.rehearse(FOUNDING / "4_uneven_memory.py", [config_folder("8b")], devices="2xA6000")
    assert "from_pretrained" in only(rehearsal, "uneven-memory").source
    assert list(Path().iterdir()) == []


def test_case_5_loads_every_adapter_onto_the_first_gpu(config_folder):
    script = FOUNDING / "5_every_rank_on_gpu_0.py"
    rehearsal = loadmaster.rehearse(script, [config_folder("1b-tied")], devices="2xA6000", processes=2)
    assert "load_adapter" in only(rehearsal, "crowded-first-gpu").source
    assert [device.foreign_bytes > 10**8 for device in rehearsal.devices] == [True, False]


def test_out_of_memory_names_its_phase(config_folder):
    arguments = [config_folder("1b-tied"), "single", 1, 16]
    finding = only(loadmaster.rehearse(SCRIPTS / "stock_loop.py", arguments, devices="T4"), "out-of-memory")
    assert "in optimizer" in finding.message and finding.source == "optimizer.step()"


def test_data_parallel_and_an_evaluation_that_would_fill_the_card(model_folder):
    rehearsal = rehearse_text(
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(model_folder('qwen2', vocab_size=30000))!r})\n"
        "rows = [{'input_ids': [5] * 128, 'labels': [5] * 128}] * 2000\n"
        "trainer = transformers.Trainer(model, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {})\n"
        "trainer.train()\ntrainer.evaluate()\n"
    )
    codes = [finding.code for finding in rehearsal.findings]
    assert (
        codes[:2] == ["out-of-memory", "accidental-data-parallel"]
        and "Evaluation gathers" in rehearsal.findings[0].message
    )


def test_a_second_stage_steps_and_long_generation_is_projected(config_folder):
    rehearsal = rehearse_text(
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(config_folder('1b-tied'))!r}).cuda()\n"
        "ids = torch.ones(400, 8, dtype=torch.long)\n"
        "model.generate(ids.cuda(), max_new_tokens=4000)\n"
        "for weights in (model.model.norm.parameters(), model.parameters()):\n"
        "    optimizer = torch.optim.AdamW(weights, fused=True)\n"
        "    for number, row in enumerate(torch.utils.data.DataLoader(ids), 1):\n"
        "        model(row.cuda(), labels=row.cuda()).loss.backward()\n"
        "        if number % 3 == 0:\n"
        "            optimizer.step()\n",
        devices="A6000",
    )
    assert "If generation reaches" in only(rehearsal, "out-of-memory").message
    assert rehearsal.devices[0].peak_allocated_bytes > 4 * 4 * 1.2e9  # With Adam's state for every weight.


def test_predictions_line_up_with_the_data(model_folder):
    rehearsal = rehearse_text(
        f"model = transformers.AutoModelForSeq2SeqLM.from_pretrained({str(model_folder('t5'))!r})\n"
        "arguments = transformers.Seq2SeqTrainingArguments('out', predict_with_generate=True)\n"
        "count = lambda found: {'n': len(found.label_ids)}\n"
        "trainer = transformers.Seq2SeqTrainer(model, arguments, compute_metrics=count)\n"
        "output = trainer.predict([{'input_ids': [5, 6], 'labels': [5, 6]}] * 99)\n"
        "assert len(output.predictions) == output.metrics['test_n'] == 99\n",
        devices="T4",
    )
    assert rehearsal.findings == []


def test_what_cannot_be_simulated_is_named_even_if_the_script_goes_on():
    rehearsal = rehearse_text("try:\n    torch.rand(999, 999, device=0).nonzero()\nexcept Exception:\n    pass\n")
    finding = only(rehearsal, "cannot-simulate")
    assert "aten.nonzero" in finding.message and finding.line == 3 and not rehearsal.ok


def test_a_loop_with_no_loader_is_ended():
    rehearsal = rehearse_text(
        "weight = torch.ones(1, device=0, requires_grad=True)\noptimizer = torch.optim.SGD([weight])\n"
        "while True:\n    weight.backward()\n    optimizer.step()\n"
    )
    assert rehearsal.ok and "Not run: whatever follows the training loop" in rehearsal.notes[0]


@pytest.mark.parametrize("text", ["raise SystemExit(3)", "import os; os._exit(0)", "import os; os.abort()"])
def test_a_script_that_dies_is_never_ok(text):
    only(rehearse_text(text), "script-error")
