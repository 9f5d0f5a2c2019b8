"""What may change between a run's start and its end. The one worker runs in this process, which saves starting it."""

import json
import resource
import shutil
import signal
from datetime import datetime
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import loadmaster
from loadmaster import InputError, Job
from loadmaster.config.plan import Overrides, read_plan
from loadmaster.hardware.selection import Hardware
from loadmaster.launch.failures import SnapshotError, StoppedError
from loadmaster.training import checkpoints, driver, inputs, loop, nodes, publishing
from loadmaster.training.compat import stop_recording_allocations
from loadmaster.training.rank import train_rank
from loadmaster.training.resumption import checkpoint_bytes, checkpoints_in
from loadmaster.training.run import Run
from tests.support import command, plain, tiny
from tests.support.hub import NAME

RELEASED = Path(__file__).with_name("stored") / "release-1"
MODEL = RELEASED / "model"


@pytest.fixture(autouse=True)
def _worker_in_this_process(monkeypatch):
    def work(module, devices, folder, *_):
        try:
            train_rank(folder, 0)
        finally:
            if torch.autograd._profiler_enabled():  # A worker that stops early leaves that to its exit.
                stop_recording_allocations()

    monkeypatch.setattr(nodes, "run_workers", work)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def data(tmp_path):
    return tiny.write_jsonl(tmp_path / "data.jsonl", tiny.sums(12))


def job(**changes):
    return Job(**{"batch_size": 2, "lora_rank": 2, "lora_targets": "q_proj", "lr": 0.01} | changes)


def train(model, data, job, out):
    return loadmaster.train(model, data, job, out=out, devices="cpu", micro_batch=2, recompute="none")


def stop(model, data, job, out, after=3):
    overrides = Overrides(micro_batch=2, recompute="none")
    with pytest.raises(StoppedError):
        driver.run_training(
            str(model), str(data), job, Hardware(devices="cpu"), overrides, out, lambda _: None, None, after
        )


def losses(out):
    return [line["loss"] for line in command.metrics(out)]


def test_a_run_of_the_first_release_resumes_with_the_length_it_began_with(tmp_path, capsys):
    out, data = shutil.copytree(RELEASED / "stopped", tmp_path / "out"), RELEASED / "data.txt"
    (tmp_path / "fewer.txt").write_text("one line\n")
    with pytest.raises(InputError, match="had 12 examples and now has 1"):
        train(MODEL, tmp_path / "fewer.txt", job(), out)
    stop(MODEL, data, job(), out, after=4)  # From here on it is of today's format, and keeps its length all the same.
    run = train(MODEL, data, job(), out)
    assert "resuming after step 4 of 6" in capsys.readouterr().out
    assert (run.job.max_length, run.job.line_by_line, run.job.truncate) == (2048, True, True)
    released = Run.from_json((RELEASED / "finished/run.json").read_text(), out)
    assert run.tokens == released.tokens and losses(out) == pytest.approx(losses(RELEASED / "finished"), rel=1e-4)
    weights = (load_file(each / "adapter_model.safetensors") for each in (out, RELEASED / "finished"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-3)
    assert read_plan(RELEASED / "plan.json").job["max_length"] == 2048 and released.plan.layout == "single"
    train(MODEL, data, job(overwrite=True, steps=1), out)
    assert not (out / "snapshots").exists()


def test_of_the_first_releases_data_only_the_count_is_compared(tmp_path, capsys):
    out = shutil.copytree(RELEASED / "stopped", tmp_path / "out")
    (tmp_path / "data.txt").write_text((RELEASED / "data.txt").read_text().replace("Done", "Over"))
    with pytest.raises(InputError, match="--lr was"):
        train(MODEL, tmp_path / "data.txt", job(lr=0.1), out)
    assert train(MODEL, tmp_path / "data.txt", job(), out).steps == 6
    assert "only the count of examples could be compared" in capsys.readouterr().out


def test_a_run_keeps_its_date_and_its_media_folder_may_move(data, tmp_path, monkeypatch, capsys):
    dates, prepare = [], inputs.prepare_data
    monkeypatch.setattr(inputs, "prepare_data", lambda *given: dates.append(given[-1]) or prepare(*given))
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "datetime", type("Past", (datetime,), {"now": lambda: datetime(2020, 2, 29)}))
        stop(MODEL, data, job(media_folder=tmp_path / "here"), tmp_path / "out")
    shutil.copytree(tmp_path / "out", tmp_path / "other")
    train(MODEL, data, job(media_folder=tmp_path / "there"), tmp_path / "out")
    assert "resuming after step 3" in capsys.readouterr().out
    train(MODEL, data, job(steps=1, overwrite=True), tmp_path / "other")
    assert dates[:2] == [datetime(2020, 2, 29)] * 2 and dates[2].year > 2020


@pytest.mark.parametrize("length", [None, 100])
def test_the_data_is_prepared_with_the_length_that_was_given_at_the_start(length, data, tmp_path, monkeypatch):
    lengths, open_job = [], inputs.open_job
    monkeypatch.setattr(inputs, "open_job", lambda name, job: lengths.append(job.max_length) or open_job(name, job))
    stop(MODEL, data, job(max_length=length), tmp_path / "out")
    assert train(MODEL, data, job(), tmp_path / "out").job.max_length == (length or 2048)
    assert lengths == [length, length]


def test_a_run_stays_on_its_commit_whatever_is_pushed(hub, model_folder, data, tmp_path, capsys):
    first = hub.push(MODEL, "v1")
    stop(NAME, data, job(save_every=3), tmp_path / "out")
    (changed := shutil.copytree(model_folder("gpt2"), tmp_path / "changed")).joinpath("chat_template.jinja").unlink()
    hub.push(changed)
    resumed = train(NAME, data, job(save_every=3), tmp_path / "out")
    assert "resuming after step 3" in capsys.readouterr().out
    tagged = train(NAME, data, job(revision="v1"), tmp_path / "tagged")
    assert losses(resumed.out) == losses(tagged.out)
    assert (resumed.model, resumed.plan.model, resumed.job.revision) == (NAME, NAME, first)
    for saved in (resumed.out, resumed.out / "snapshots/step-6", tagged.out):
        config = json.loads((saved / "adapter_config.json").read_text())
        assert (config["base_model_name_or_path"], config["revision"]) == (NAME, first)
    plan = loadmaster.plan(NAME, job(revision="v1"), data=data, devices="cpu", micro_batch=2, recompute="none")
    assert (plan.model, plan.block_classes) == (NAME, ("LlamaDecoderLayer",))


def test_overwrite_starts_again_when_a_runs_commit_is_gone(hub, data, tmp_path):
    gone = hub.push(MODEL)
    stop(NAME, data, job(), out := tmp_path / "out")
    latest = hub.push(MODEL)
    del hub.commits[gone]
    shutil.rmtree(tmp_path / "hub-cache")
    with pytest.raises(InputError, match="has no branch, tag or commit"):
        train(NAME, data, job(), out)
    assert train(NAME, data, job(overwrite=True), out).job.revision == latest


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "progress.json", "checksums.json"])
def test_a_damaged_checkpoint_falls_back_or_is_refused(name, data, tmp_path, capsys):
    def damage(checkpoint):
        content = (checkpoint / name).read_bytes()
        place = max(content.rfind(digit) for digit in (b"1", b"2", b"3"))
        (checkpoint / name).write_bytes(content[:place] + b"7" + content[place + 1 :])

    stop(MODEL, data, job(save_every=2), out := tmp_path / "out", after=5)
    damage(out / "checkpoints/at-step-5")
    damage(shutil.copytree(out, tmp_path / "both") / "checkpoints/at-step-4")
    before = command.names(tmp_path / "both")
    with pytest.raises(InputError, match=r"(?s)at-step-5 is damaged.*at-step-4 is damaged.*--overwrite"):
        train(MODEL, data, job(), tmp_path / "both")
    assert command.names(tmp_path / "both") == before
    stopped = losses(out)
    train(MODEL, data, job(), out)
    assert "Going back to step 4" in capsys.readouterr().out and losses(out)[:5] == stopped


def test_a_lost_job_file_is_named_and_a_note_in_a_checkpoint_outlives_it(data, tmp_path):
    stop(MODEL, data, job(), out := tmp_path / "out")
    (out / "checkpoints/at-step-3/NOTES.txt").write_text("mine")
    origin = (path := out / "checkpoints/job.json").read_text()
    path.write_text("")
    with pytest.raises(InputError, match=r"job\.json is damaged or missing"):
        train(MODEL, data, job(overwrite=True), out)
    path.write_text(origin)
    train(MODEL, data, job(), out)
    assert [each.read_text() for each in (out / "checkpoints").rglob("*") if each.is_file()] == ["mine"]


def test_saves_that_have_no_room_are_skipped_and_the_result_keeps_its_own(data, tmp_path, monkeypatch, capsys):
    out, usage, train_on = tmp_path / "out", shutil.disk_usage(tmp_path), loop.TrainingLoop.run

    def on_a_small_disk(running):
        def used():
            return sum(path.stat().st_size for path in out.rglob("*") if path.is_file())

        size = used() + running._result_bytes() + 2**14
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=size - used()))
        return train_on(running)

    monkeypatch.setattr(loop.TrainingLoop, "run", on_a_small_disk)
    assert train(MODEL, data, job(save_every=1), out).steps == 6
    printed = capsys.readouterr().out
    assert printed.count("note: the checkpoint of step") == printed.count("note: the snapshot of step") == 1
    assert "are kept for the result" in printed and not (out / "snapshots").exists()


def test_a_disk_that_holds_two_checkpoints_is_enough_for_all(data, tmp_path, monkeypatch):
    """The planner asks for no more, since the result takes the room of the older one."""
    full = Job(method="full", batch_size=2)
    monkeypatch.setattr(loop, "_MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SHARE", float("inf"))
    model, folder, saved = tiny.save_model("llama-untied", tmp_path / "base"), tmp_path / "out/checkpoints", set()
    stop(model, data, full, tmp_path / "out", after=1)
    size = round(2.3 * checkpoint_bytes(folder))

    def room_for(_):
        saved.update(path.name for path in checkpoints_in(folder))
        return size - checkpoint_bytes(folder)

    monkeypatch.setattr(checkpoints, "room_for", room_for)
    train(model, data, full, tmp_path / "out")
    assert saved == {f"at-step-{step}" for step in range(1, 6)}


def test_saves_that_fail_are_skipped(data, tmp_path, monkeypatch, capsys):
    """A quota does not show in the free space."""
    after, limit = loop.TrainingLoop._after, resource.getrlimit(resource.RLIMIT_FSIZE)

    def under_a_quota(running, step):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096 if running.progress.step == 2 else limit[0], limit[1]))
        try:
            after(running, step)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)

    monkeypatch.setattr(loop.TrainingLoop, "_after", under_a_quota)
    out = train(MODEL, data, job(save_every=2), tmp_path / "out").out
    printed = capsys.readouterr().out
    assert printed.count("of step 2 is skipped, since it could not be written") == 2 and "File too large" in printed
    assert sorted(path.name for path in (out / "snapshots").iterdir()) == ["step-4", "step-6"]


def test_a_snapshot_that_breaks_off_among_ranks_costs_only_the_snapshots(data, tmp_path, monkeypatch, capsys):
    def break_off(*_):
        raise SnapshotError("a rank had no room.", "")

    monkeypatch.setattr(loop.TrainingLoop, "_snapshot", break_off)
    assert train(MODEL, data, job(save_every=2), tmp_path / "out").steps == 6
    assert "Going on without snapshots.\nnote: resuming after step 2" in capsys.readouterr().out


def test_the_same_command_finishes_publishing_and_trains_no_more(data, tmp_path, monkeypatch):
    out = train(MODEL, data, job(steps=1), tmp_path / "out").out
    again = job(overwrite=True, adapter=out, lora_targets=None)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(publishing, "set_aside", lambda *_: signal.default_int_handler(0, None))
        train(MODEL, data, again, out)
    monkeypatch.setattr(nodes, "run_workers", lambda *_: pytest.fail("it trained again"))
    assert train(MODEL, data, again, out).steps == len(losses(out)) == 6


@pytest.mark.parametrize("tokens", [None, ""])
def test_an_adapter_trains_a_stop_token_that_its_base_never_learnt(tokens, data, tmp_path, capsys):
    model = plain.load(folder := tiny.save_model("llama-untied", tmp_path / "base"))
    model.lm_head.weight.data[4] = 0
    model.save_pretrained(folder)
    stop(folder, data, job(add_tokens=tokens), tmp_path / "out")
    run = train(folder, data, job(add_tokens=tokens), tmp_path / "out")
    said = capsys.readouterr().out
    assert "resuming after step 3" in said and "responses end on '<|end|>', at which the base model does not" in said
    assert run.job.add_tokens == (("<|end|>",) if tokens is None else ())
    merged = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out").merge_and_unload()
    assert (merged.lm_head.weight != model.lm_head.weight).any(dim=1).nonzero().tolist() == [[4]] * (tokens is None)
