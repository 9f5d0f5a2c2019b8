"""A run that stops, however it does, goes on to the result that it would have had."""

import json
import os
import pickle
import shutil
import signal

import pytest
import torch

import loadmaster
from loadmaster import InputError, RunError
from loadmaster.config.plan import Overrides
from loadmaster.hardware.selection import Hardware
from loadmaster.training.checkpoints import Checkpoints
from loadmaster.training.driver import run_training
from loadmaster.training.resumption import Progress
from tests.support import command, plain, tiny
from tests.support.tuned import Case, Rank
from tests.training import interruptions
from tests.training.interruptions import PLANS, assert_same, job, once

pytestmark = pytest.mark.xdist_group("resuming")  # They share one uninterrupted run.

ZERO3, PIPELINE, *_, SINGLE = PLANS


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "data.jsonl", tiny.sums(18))


@pytest.fixture(scope="module")
def model(model_folder):
    return model_folder("llama-tied")


@pytest.fixture(scope="module")
def reference(model, data, tmp_path_factory):
    return loadmaster.train(model, data, job(), out=tmp_path_factory.mktemp("reference"), **SINGLE).out


def test_killed_while_saving_it_resumes_under_another_layout(model, model_folder, data, reference, tmp_path):
    out = tmp_path / "out"
    interruptions.kill(model, data, out, ZERO3, seed=0)

    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.sums(18, start=1))
    before = command.names(out)
    for arguments, told in [
        ((model, data, job(lr=2e-3)), "--lr was 0.001 and is now 0.002"),
        ((model, other, job()), "the training data has other contents"),
        ((model_folder("llama-tied", initializer_range=0.1), data, job()), "the model is another one"),
    ]:
        with pytest.raises(InputError, match=f"unfinished run of another job: {told}"):
            loadmaster.train(*arguments, out=out, **SINGLE)
    assert command.names(out) == before

    run = loadmaster.train(shutil.copytree(model, tmp_path / "moved"), data, job(), out=out, **PIPELINE)
    assert run.tokens == json.loads((reference / "run.json").read_text())["tokens"]
    assert_same(out, reference, exactly=False)


def test_with_dropout_the_same_plan_resumes_exactly(model_folder, data, tmp_path, capsys):
    noisy = model_folder("llama-tied", attention_dropout=0.3)
    loadmaster.train(noisy, data, job(), out=tmp_path / "whole", **SINGLE)
    interruptions.kill(noisy, data, tmp_path / "out", SINGLE, seed=1)
    loadmaster.train(noisy, data, job(), out=tmp_path / "out", **SINGLE)
    assert "resuming after step" in capsys.readouterr().out
    assert_same(tmp_path / "out", tmp_path / "whole", exactly=True)


def test_a_signal_saves(model, data, tmp_path):
    out, endless = tmp_path / "out", job(steps=10**6, save_every=None)
    stepped = lambda: (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size  # noqa: E731
    with once(stepped, lambda: os.kill(os.getpid(), signal.SIGTERM)), pytest.raises(RunError, match="by SIGTERM"):
        loadmaster.train(model, data, endless, out=out, **PIPELINE)
    (saved,) = out.glob("checkpoints/at-step-*")
    assert saved.name == f"at-step-{len(command.metrics(out))}"


def test_out_of_memory_goes_on_with_a_smaller_plan(model, data, reference, in_workers, tmp_path, capsys):
    in_workers(
        "import torch\n"
        "from loadmaster.training.stepper import Stepper\n"
        "step = Stepper.step\n"
        "def scarce(self, share, number):\n"
        "    if number == 5 and self._engine.context.plan.recompute == 'none' and len(share.micro_batches) == 1:\n"
        "        raise torch.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB')\n"
        "    return step(self, share, number)\n"
        "Stepper.step = scarce\n"
    )
    loadmaster.train(model, data, job(), out=tmp_path / "out", **SINGLE)
    printed = capsys.readouterr().out
    assert "Going on with a smaller plan" in printed and "resuming after step 3 of 30" in printed
    assert_same(tmp_path / "out", reference, exactly=False)


def test_links_that_lose_values_are_got_round(model, data, in_workers, tmp_path, capsys):
    in_workers(
        "import os, torch.distributed as dist\n"
        "if not os.environ.get('NCCL_P2P_DISABLE'):\n"
        "    all_reduce = dist.all_reduce\n"
        "    dist.all_reduce = lambda tensor, **options: all_reduce(tensor.zero_(), **options)\n"
    )
    run = loadmaster.train(model, data, job(steps=1), out=tmp_path / "out", devices="2xcpu")
    assert run.steps == 1 and "a sum over the devices came out wrong" in capsys.readouterr().out


def test_weights_that_diverge_never_replace_a_good_checkpoint(model, data, in_workers, tmp_path):
    in_workers(
        "from loadmaster.training.stepper import Update\n"
        "apply = Update.apply\n"
        "def blow_up(self, step, *rest):\n"
        "    result = apply(self, step, *rest)\n"
        "    for each in self._parameters * (step == 6):\n"
        "        each.data.fill_(3e38)\n"
        "    return result\n"
        "Update.apply = blow_up\n"
    )
    with pytest.raises(RunError, match="diverged at step 7"):
        loadmaster.train(model, data, job(), out=tmp_path / "out", **SINGLE)
    assert [path.name for path in tmp_path.glob("out/checkpoints/at-step-*")] == ["at-step-3"]


def _checkpoints(rank, folder):
    return Checkpoints(folder, rank.engine, rank.stepper.update.optimizer)


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": each} for each in ("adamw-foreach", "adamw-8bit", "paged-adamw")]
    + [{"optimizer": "adafactor", "precision": "bf16"}, {"method": "qlora"}],
    ids=str,
)
def test_each_optimizer_goes_on_exactly(settings, model, tmp_path):
    whole, resumed = (Rank(Case(model, settings)) for _ in range(2))
    whole.stepper.step(whole.shares[0], 1)
    _checkpoints(whole, tmp_path).save(Progress(step=1))
    _checkpoints(resumed, tmp_path).load(tmp_path / "at-step-1")
    for rank in (whole, resumed):
        rank.stepper.step(rank.shares[1], 2)
    assert plain.distance(*(plain.trainable(rank.model) for rank in (whole, resumed))) == 0


def test_a_checkpoint_runs_no_code_and_a_newer_one_is_named(model, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    checkpoints = _checkpoints(Rank(Case(model)), tmp_path)
    checkpoints.save(Progress(step=1))
    (tmp_path / "at-step-1/.metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match=r"its index asks to run posix\.mkdir"):
        checkpoints.load(tmp_path / "at-step-1")
    assert not (tmp_path / "sprung").exists()
    (tmp_path / "at-step-1/progress.json").write_text('{"version": 3}')
    with pytest.raises(InputError, match="checkpoint format 3, not 2"):
        Progress.read(tmp_path / "at-step-1")


def test_infinite_weights_are_noticed(model, tmp_path):
    checkpoints = _checkpoints(rank := Rank(Case(model)), tmp_path)
    assert checkpoints.weights_are_finite()
    rank.model.model.norm.weight.data[3] = torch.nan
    assert not checkpoints.weights_are_finite()


def test_ranks_take_turns_at_pieces_larger_than_their_own(model, data, reference, in_workers, tmp_path):
    in_workers(
        "from loadmaster.training import checkpoints\n"
        "checkpoints._LARGE_BYTES, lock = 2**14, checkpoints.machine_lock\n"
        f"checkpoints.machine_lock = lambda *args: open({str(tmp_path / 'turns')!r}, 'a').write('x') and lock(*args)\n"
    )
    arguments = str(model), str(data), job(), Hardware(devices="cpu"), Overrides(), tmp_path / "out", lambda _: None
    with pytest.raises(RunError, match="stopped"):
        run_training(*arguments, stop_after=27)
    loadmaster.train(model, data, job(), out=tmp_path / "out", **ZERO3)
    assert (tmp_path / "turns").read_text() == "xx"
    assert_same(tmp_path / "out", reference, exactly=False)
