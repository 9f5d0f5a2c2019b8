import errno
import json
import shlex
import shutil
import sys
import tempfile

import pytest

from loadmaster import cli
from loadmaster.planner import request
from tests.support import command, tiny


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["loadmaster", "plan", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def test_the_table(run, config_folder, monkeypatch):
    monkeypatch.setenv("COLUMNS", "90")
    status, shown, _ = run(config_folder("8b"), "--devices", "2xA6000", "--reserve", "0:8GiB", "--method", "qlora")
    bars = [line for line in shown.splitlines() if line.startswith("GPU")]
    assert status == 0 and len(bars) == 2 and "×" in bars[0] and "×" not in bars[1]
    assert max(map(len, shown.partition("To run it:")[0].splitlines())) <= 90  # The command is not wrapped.
    for words in ("weights", "activations", "overhead", "ddp wins because", "pipeline", "All figures are estimates"):
        assert words in shown


@pytest.mark.parametrize(("method", "status"), [("qlora", 0), ("full", 1)])
def test_json_is_one_value_whether_or_not_it_fits(method, status, run, config_folder):
    found, shown, _ = run(config_folder("8b"), "--devices", "2xT4", "--method", method, "--no-offload", "--json")
    plan = json.loads(shown)
    assert (found, plan["fits"], bool(plan["advice"])) == (status, not status, bool(status))
    for each in (plan, *plan["alternatives"]):
        assert each.keys() >= {"version", "layout", "fits", "step_seconds", "tokens_per_second", "devices"}
        assert each["devices"][0].keys() >= {"name", "capacity_bytes", "peak_allocated_bytes", "peak_total_bytes"}


def test_the_page_stands_alone_and_keeps_names_as_text(run, config_folder, tmp_path):
    folder = shutil.copytree(config_folder("nllb"), tmp_path / "<img src=x>")
    assert run(folder, "--devices", "4xT4", "--layout", "pipeline", "--html", tmp_path / "new/plan.html")[0] == 0
    page = (tmp_path / "new/plan.html").read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;" in page and not any(part in page for part in ("<img", "<script", "http:", "https:"))
    assert "encoder.layers 0-" in page and page.count('class="moment"') > 4


@pytest.mark.parametrize(
    ("config", "told"),
    [
        ('{"model_type": "lama"}', "which transformers"),
        ('{"model_type": "llama",', "is not valid JSON"),
        ("[]", "should hold a JSON object"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "cannot be used"),
        ('{"model_type": "llama", "hidden_act": "none"}', "describes no model that can be built"),
        ('{"model_type": "resnet"}', "is a resnet model"),
    ],
)
def test_a_broken_config(config, told, run, tmp_path):
    (tmp_path / "config.json").write_text(config)
    status, _, errors = run(tmp_path, "--devices", "T4")
    assert status == 2 and told in errors and len(errors.splitlines()) == 2


def test_a_page_replaces_only_a_page_of_ours(run, model_folder, tmp_path, monkeypatch):
    arguments = model_folder("llama-tied"), "--devices", "cpu", "--max-length", 16, "--html", tmp_path / "page"
    assert run(*arguments)[0] == run(*arguments)[0] == 0
    monkeypatch.setattr(request, "plan", lambda *_, **__: pytest.fail("it planned"))
    for text in ((tmp_path / "page").read_text().replace("<body>", "<body>My note"), '{"text": "data"}'):
        (tmp_path / "page").write_text(text)
        status, _, errors = run(*arguments)
        assert status == 2 and "did not write" in errors and (tmp_path / "page").read_text() == text


def test_control_characters_in_names_are_spelt_out(run, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama-tied"), tmp_path / "a\x1b[2Jb\x9b")
    for model in (folder, f"{folder}/missing"):
        _, *printed = run(model, "--devices", "cpu", "--max-length", 16, "--html", folder / "page")
        assert r"a\x1b[2Jb\x9b" in "".join(printed).replace("\n", "") and not set("".join(printed)) & {"\x1b", "\x9b"}


def test_a_full_temporary_folder_is_named(run, model_folder, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "mkdtemp", refuse)
    status, _, errors = run(model_folder("llama-tied"), "--devices", "cpu")
    assert status == 1 and errors.startswith("error: the disk is full") and "set TMPDIR" in errors


def test_train_follows_a_saved_plan(run, model_folder, tmp_path):
    folder, data = model_folder("llama-tied"), tiny.write_jsonl(tmp_path / "d.jsonl", tiny.sums(6))
    _, saved, _ = run(folder, data, "--devices", "2xcpu", "--recompute", 1, "--micro-batch-tokens", 70, "--json")
    (tmp_path / "plan.json").write_text(saved)
    finished = command.loadmaster("train", folder, data, "--plan", tmp_path / "plan.json", "--out", tmp_path / "out")
    assert finished.returncode == 0, finished.stderr
    followed = json.loads((tmp_path / "out/run.json").read_text())["plan"]
    assert (followed["layout"], len(followed["devices"]), followed["recompute"]) == ("ddp", 2, 1)
    assert (followed["micro_batch_tokens"], followed["step_seconds"]) == (70, json.loads(saved)["step_seconds"])


@pytest.mark.parametrize(
    ("given", "ours"),
    [
        ("--learning-rate=1e-4", "--lr?"),
        ("--gradient_checkpointing", "--recompute? Its value all turns that on."),
        ("--per_device_train_batch_size", "--micro-batch?"),
        ("--gradient-accumulation-steps", "--batch-size? It counts the examples of a whole step"),
        ("--max_length", "--max-length?"),
        ("--lora-rnk", "--lora-rank?"),
    ],
)
def test_an_unknown_flag_suggests_ours(given, ours, run):
    status, _, errors = run("model", given)
    assert status == 2 and f"Did you mean {ours}" in errors


def test_it_says_how_long_it_takes_and_what_to_run(run, model_folder, tmp_path):
    folder, data = model_folder("llama-tied"), tiny.write_jsonl(tmp_path / "my data.jsonl", tiny.sums(40))
    flags = [
        "--epochs",
        "2.0",
        "--no-shuffle",
        "--lora-targets",
        "q_proj,v_proj",
        "--devices",
        "2xcpu",
        "--recompute",
        "1",
    ]
    status, shown, _ = run(folder, data, *flags)
    assert status == 0 and "Fits: " in shown and " for 6 steps" in shown and "gradient checkpointing: 1 block" in shown
    assert shlex.split(shown.splitlines()[-1]) == ["loadmaster", "train", str(folder), str(data), *flags]


@pytest.mark.parametrize(
    ("given", "said"),
    [("--eval-steps", "after each epoch"), ("--resume-from-checkpoint", "resumes"), ("--run-name", "")],
)
def test_a_flag_that_has_no_counterpart_is_not_taken_for_one_that_looks_alike(given, said, run):
    status, _, errors = run("model", given)
    assert status == 2 and said in errors and "Did you mean" not in errors
