import dataclasses
import os
import subprocess
import sys

import pytest

from loadmaster import Job, cli
from loadmaster.config.options import flag
from loadmaster.training import driver, nodes
from tests.support import command
from tests.support.tiny import sums, write_jsonl


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The command in this process, where starting a worker is an error. Gives its status and its errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(nodes, "run_workers", lambda *_: pytest.fail("a worker was started"))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["loadmaster", "train", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("text", "flags", "told"),
    [
        ("", [], "d.jsonl is empty"),
        ('{"text": "a"}\n{"text": \n', [], "d.jsonl, line 2: this is not valid JSON"),
        ('{"a": "b", "c": "d"}\n', ["--source-column", "x"], "d.jsonl, line 1: --source-column is 'x'"),
        ('{"text": "a"}\n', ["--eval-data", "e.jsonl"], "e.jsonl does not exist"),
        ('{"text": "a"}\n', ["--devices", "2xA6000"], "--devices describes a machine"),
        ('{"text": "a"}\n', ["--layout", "zero9"], "--layout cannot be 'zero9'"),
        ('{"text": "a"}\n', ["--out", "d.jsonl"], "--out d.jsonl cannot be written"),
    ],
)
def test_bad_input_is_one_error_before_any_worker(text, flags, told, run, model_folder, tmp_path):
    (tmp_path / "d.jsonl").write_text(text)
    status, errors = run(model_folder("llama-tied"), "d.jsonl", *flags)
    problem, fix = errors.splitlines()
    assert status == 2 and problem.startswith(f"error: {told}") and fix.startswith("fix: ")
    assert command.names(tmp_path) == ["d.jsonl"] and not (tmp_path / "out").exists()


def test_a_model_that_is_not_on_the_hub(tmp_path):
    data, offline = write_jsonl(tmp_path / "d.jsonl", sums(1)), os.environ | {"HF_HUB_OFFLINE": "1"}
    finished = command.loadmaster("train", "nobody/nothing", data, "--out", tmp_path / "out", env=offline)
    problem, _ = finished.stderr.splitlines()
    assert finished.returncode == 2 and problem.startswith("error: nobody/nothing is not a folder")


def test_a_config_file_takes_the_names_of_the_flags(run, monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(driver, "train", lambda model, data, job, **rest: calls.append((job, rest)))
    (tmp_path / "job.yaml").write_text(
        "\ufefflr: 2e-5\r\n--source-lang: no\r\nLora Targets: [q, v]\r\nsteps:\r\nseed: 1\r\nkeep_best: yes\r\n"
        "devices: [0, 2]\r\nrecompute: none\r\n"
    )
    assert run("model", "data", "--config", "job.yaml", "--seed", 2, "--no-shuffle") == (0, "")
    ((job, rest),) = calls
    assert job == Job(lr=2e-5, source_lang="no", lora_targets="q,v", seed=2, keep_best=True, shuffle=False)
    assert (rest["devices"], rest["recompute"]) == (["0", "2"], "none")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("batchsize: 4", "there is no setting 'batchsize'. Did you mean 'batch_size'?"),
        ("lr: [", "is not valid YAML"),
        ("lr 4", "should hold names with values"),
        ("lr: fast", "--lr cannot be 'fast'"),
        ("lr: 1\nLR: 2", "sets lr twice"),
        ("out: {a: b}", "--out cannot be"),
    ],
)
def test_a_bad_config_file(text, told, run, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    status, errors = run("model", "data", "--config", "job.yaml")
    assert status == 2 and told in errors


def test_help_lists_every_flag_without_importing_torch():
    arguments = [sys.executable, "-X", "importtime", "-m", "loadmaster", "train", "--help"]
    finished = subprocess.run(
        arguments,
        capture_output=True,
        text=True,
        check=True,
        env={"COLUMNS": "200"}
        | {name: value for name, value in os.environ.items() if name in {"PATH", "PYTHONPATH", "LD_LIBRARY_PATH"}},
    )
    assert all(flag(field.name) in finished.stdout for field in dataclasses.fields(Job))
    assert "torch" not in finished.stderr
