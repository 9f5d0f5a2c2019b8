"""`--out`: only what we wrote is ever replaced, and a kill at any point of publishing loses nothing."""

import contextlib
import io
import itertools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from loadmaster import InputError, Job
from loadmaster.training.output import claim_output
from loadmaster.training.results import put_in_place, staging_for
from loadmaster.training.resumption import Origin
from loadmaster.training.saving import save_model
from tests.support import plain
from tests.support.command import names

RELEASED = Path(__file__).with_name("stored") / "release-1"
ORIGIN = Origin(date="2026-01-01", identity={"--method": "lora", "--max-length": 8, "the training data": [1, ""]})
FULL = ["config.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "tokenizer.json"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "tokenizer.json"]
MINE = ["README.md", "logs/rank-0.log", "snapshots/step-7/config.json", "checkpoints/a.pt", "incoming-1/x", "vocab.txt"]
OVERWRITE = Job(overwrite=True, save_every=2)


def fill(folder, files, text):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {name: (folder / name).read_bytes() for name in names(folder)}


def save(destination, files, text):
    fill(staging_for(destination), files, text)
    put_in_place(destination)
    return destination


def run(out, job, files, text, publishing=contextlib.nullcontext):
    """All that a run does in `--out`, with `text` in place of weights."""
    with contextlib.ExitStack() as last, claim_output(out, job, "model") as output, output.resumable(ORIGIN):
        line = dict.fromkeys(("step", "epoch", "loss", "grad_norm", "lr", "tokens", "seconds"), text)
        (output.live / "metrics.jsonl").write_text(json.dumps(line) + "\n")
        fill(output.live, ["checkpoints/at-step-2/progress.json"], text)
        save(output.live / "snapshots/step-2", files, text)
        result = save(output.live / "snapshots/best" if job.keep_best else output.scratch / "result", files, text)
        last.enter_context(publishing())
        output.publish(result, SimpleNamespace(to_json=lambda: text), ORIGIN)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "held",
    [
        *("run.json", "config.json", "model.safetensors", "metrics.jsonl", "tokenizer.json", "snapshots/step-4/notes"),
        *("snapshots", "checkpoints", "checkpoints/job.json", "checkpoints/at-step-3/weights.pt", ".loadmaster/notes"),
    ],
)
def test_a_file_of_the_users_that_is_in_the_way_is_refused(held, overwrite, tmp_path):
    before = contents(fill(tmp_path, [held], '{"step": 1, "loss": 2, "version": 1, "job": {}}\n'))
    job = Job(overwrite=overwrite, save_every=2)
    with pytest.raises(InputError, match="did not write"), claim_output(tmp_path, job, "model"):
        pass
    assert contents(tmp_path) == before


def test_overwriting_replaces_all_that_we_wrote_and_nothing_else(tmp_path):
    run(fill(tmp_path, MINE, "mine"), Job(save_every=2), FULL, "old")
    fill(tmp_path, ["snapshots/step-2/scores.txt"], "mine")
    with pytest.raises(InputError, match="already holds a finished run"):
        run(tmp_path, Job(), ADAPTER, "new")
    run(tmp_path, OVERWRITE, ADAPTER, "new")
    found = {name: text for name, text in contents(tmp_path).items() if ".loadmaster" not in name}
    assert b"new" in found.pop("metrics.jsonl")
    ours = [*ADAPTER, "run.json", *(f"snapshots/step-2/{name}" for name in ADAPTER)]
    assert found == dict.fromkeys([*MINE, "snapshots/step-2/scores.txt"], b"mine") | dict.fromkeys(ours, b"new")
    before = contents(fill(tmp_path, ["adapter_config.json"], "edited"))
    with pytest.raises(InputError, match=r"'adapter_config\.json', which loadmaster did not write or which changed"):
        run(tmp_path, OVERWRITE, ADAPTER, "newer")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("state", ["finished", "stopped"])
def test_a_run_of_the_first_release_is_overwritten(state, tmp_path):
    out = fill(shutil.copytree(RELEASED / state, tmp_path / "out"), ["config.json"], "mine")
    with pytest.raises(InputError, match=r"holds 'config\.json', which"):
        run(out, OVERWRITE, FULL, "new")
    (out / "config.json").unlink()
    run(fill(out, MINE, "mine"), OVERWRITE, FULL, "new")
    run(fill(tmp_path / "fresh", MINE, "mine"), OVERWRITE, FULL, "new")
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_file_that_appears_during_the_run_costs_neither(tmp_path):
    with pytest.raises(InputError, match="The result is kept"):
        run(tmp_path, Job(), ADAPTER, "new", lambda: contextlib.nullcontext(fill(tmp_path, ["tokenizer.json"], "mine")))
    assert (tmp_path / "tokenizer.json").rename(tmp_path / "mine.json").read_text() == "mine"
    with claim_output(tmp_path, Job(), "model") as output:
        assert output.published == ORIGIN
    assert all((tmp_path / name).read_text() == "new" for name in ADAPTER)


def test_the_logs_of_a_failure_go_beside_the_users_and_go_with_success(tmp_path):
    fill(tmp_path, ["logs/rank-0.log"], "mine")
    for _ in range(2):
        with pytest.raises(KeyError), claim_output(tmp_path, Job(), "model") as output, output.logging() as logs:
            raise KeyError(fill(logs, ["rank-0.log"], "ours"))
        assert logs == tmp_path / "logs-2"
    run(tmp_path, Job(), ADAPTER, "new")
    assert not logs.exists() and (tmp_path / "logs/rank-0.log").read_text() == "mine"


def test_the_model_itself_is_never_the_output(tmp_path):
    for model in (f"{tmp_path}/.", f"{tmp_path}/snapshots/step-1"):
        with pytest.raises(InputError, match="holds the model itself"), claim_output(tmp_path, OVERWRITE, model):
            pass


def test_two_runs_do_not_share_a_folder(tmp_path):
    with claim_output(tmp_path, Job(), "model") as first:
        with pytest.raises(InputError, match="another run is writing"), claim_output(tmp_path, OVERWRITE, "model"):
            pass
        assert first.scratch.exists()


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(number):
    """From that change to the disk on, none happens, not even in a `finally`. A file being written is left empty."""
    count = itertools.count()

    def guarded(real):
        def change(*arguments, **options):
            if next(count) >= number:
                raise Killed
            return real(*arguments, **options)

        return change

    def open_file(path, mode="r", *arguments, real=io.open, **options):
        if "w" not in mode:
            return real(path, mode, *arguments, **options)
        guarded(real)(path, mode).close()
        return guarded(real)(path, mode, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        patch.setattr(io, "open", open_file)
        yield


def holds(folder, files, text):
    return all((folder / name).is_file() and (folder / name).read_text() == text for name in files)


@pytest.mark.parametrize(("keep_best", "replacing"), [(False, True), (True, False)])
def test_a_kill_at_any_point_of_publishing_loses_nothing(keep_best, replacing, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    job, start = Job(overwrite=True, keep_best=keep_best), fill(tmp_path / "start", MINE[:2], "mine")
    if replacing:
        run(start, Job(), FULL, "old")
    run(whole := shutil.copytree(start, tmp_path / "whole"), job, ADAPTER, "new")
    for number in itertools.count():
        out = shutil.copytree(start, tmp_path / str(number))
        with contextlib.suppress(Killed):
            run(out, job, ADAPTER, "new", lambda number=number: killed_at(number))
            break
        results = [out, *out.glob(".loadmaster/*"), *out.glob("**/best")]
        assert not replacing or any(holds(each, FULL, "old") or holds(each, ADAPTER, "new") for each in results)
        assert not (out / "config.json").exists() or holds(out, FULL, "old")
        assert not (out / "adapter_config.json").exists() or holds(out, ADAPTER, "new")
        with contextlib.suppress(Killed), killed_at(number), claim_output(out, job, "model"):
            pass  # The run that finishes the work may be killed too.
        with claim_output(out, job, "model"):
            pass
        if number < 2:  # The run had not yet noted that it was over, so it goes on from its checkpoint.
            assert any(out.glob("**/checkpoints/at-step-2")) and holds(out, FULL, "old") == replacing
        else:
            assert contents(out) == contents(whole)
    assert number > 20


def test_a_failed_save_keeps_the_last_one(model_folder, tmp_path, monkeypatch):
    model, destination = plain.load(model_folder("llama-tied")), tmp_path / "saved" / "best"
    tokenizer = fill(tmp_path / "tokenizer", ["tokenizer.json"], "{}")
    save_model(model, tokenizer, staging_for(destination))
    put_in_place(destination)
    whole = names(destination.parent)

    def fill_the_disk(folder, **_):
        (folder / "model.safetensors").write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(model, "save_pretrained", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_model(model, tokenizer, staging_for(destination))
    assert names(destination.parent) == whole
    assert plain.load(destination).num_parameters() == model.num_parameters()
