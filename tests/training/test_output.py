from pathlib import Path
from types import SimpleNamespace

import pytest

from loadmaster import InputError
from loadmaster.training.output import claim_output
from loadmaster.training.saving import save_model
from tests.support import plain
from tests.support.command import names

RUN = SimpleNamespace(to_json=lambda: "new")
OLD = ["config.json", "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "run.json"]
NEW = ["adapter_config.json", "adapter_model.safetensors", "tokenizer.json"]


def fill(folder, files, text):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def replace_run(out):
    with claim_output(out, True, "model") as output:
        fill(output.live, ["metrics.jsonl"], "new")
        output.publish(fill(output.scratch / "result", NEW, "new"), RUN)


@pytest.mark.parametrize("held", ["run.json", "model.safetensors", "snapshots/step-5/config.json"])
def test_nothing_saved_is_overwritten_unasked(held, tmp_path):
    fill(tmp_path, [held], "old")
    with pytest.raises(InputError, match="--overwrite"), claim_output(tmp_path, False, "model"):
        pass
    assert names(tmp_path) == [held]


def test_the_model_itself_is_never_the_output(tmp_path):
    with pytest.raises(InputError, match="holds the model itself"), claim_output(tmp_path, True, f"{tmp_path}/."):
        pass
    snapshot = f"{tmp_path}/snapshots/step-1"
    with pytest.raises(InputError, match="holds the model itself"), claim_output(tmp_path, True, snapshot, True):
        pass


def test_two_runs_do_not_share_a_folder(tmp_path):
    with claim_output(tmp_path, False, "model") as first:
        with pytest.raises(InputError, match="another run is writing"), claim_output(tmp_path, True, "model"):
            pass
        assert first.scratch.exists()


def test_overwriting_leaves_no_stale_weights_and_keeps_other_files(tmp_path):
    replace_run(fill(tmp_path, [*OLD, "metrics.jsonl", "README.md", "snapshots/mine.txt"], "old"))
    assert names(tmp_path) == sorted([*NEW, "metrics.jsonl", "run.json", "README.md", "snapshots/mine.txt"])
    assert (tmp_path / "metrics.jsonl").read_text() == "new"


@pytest.mark.parametrize("survives", range(6))
def test_an_interrupted_swap_never_opens_as_a_mix_and_loses_nothing(survives, tmp_path, monkeypatch):
    fill(tmp_path, OLD, "old")
    moves, real = iter(range(survives)), Path.replace

    def replace(path, target):
        if next(moves, None) is None:
            raise KeyboardInterrupt
        return real(path, target)

    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        replace_run(tmp_path)
    found = {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()}
    if "config.json" in found:
        assert found == dict.fromkeys(OLD, "old")
        return
    assert "adapter_config.json" not in found or all(found[name] == "new" for name in NEW)
    assert set(NEW) <= {Path(name).name for name in names(tmp_path)}


def test_a_failed_save_keeps_the_last_one(model_folder, tmp_path, monkeypatch):
    model, destination = plain.load(model_folder("llama-tied")), tmp_path / "saved" / "best"
    tokenizer = fill(tmp_path / "tokenizer", ["tokenizer.json"], "{}")
    save_model(model, tokenizer, destination)
    whole = names(destination.parent)

    def fill_the_disk(folder, **_):
        (folder / "model.safetensors").write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(model, "save_pretrained", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_model(model, tokenizer, destination)
    assert names(destination.parent) == whole
    assert plain.load(destination).num_parameters() == model.num_parameters()
