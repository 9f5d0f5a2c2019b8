"""Two real GPUs over NCCL, against one."""

import functools

import pytest
import torch
from safetensors.torch import load_file

import loadmaster
from loadmaster import Job
from tests.support import command, tiny
from tests.training import interruptions

pytestmark = [pytest.mark.gpu(count=2), pytest.mark.xdist_group("gpu")]

LAYOUTS = [
    *({"layout": name} for name in ("ddp", "zero2", "zero3", "pipeline", "split")),
    {"layout": "zero3", "offload": True},
]


@pytest.fixture(scope="module")
def model(model_folder):
    return model_folder("llama-tied", hidden_size=128, head_dim=32, intermediate_size=256, num_hidden_layers=4)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("data") / "data.jsonl", tiny.sums(18))


@pytest.fixture(scope="module")
def train(model, data, tmp_path_factory):
    @functools.cache
    def run(method, precision, devices, **overrides):
        job = Job(method=method, precision=precision, batch_size=5, lr=1e-3, eval_split=3, save_every=2)
        out = tmp_path_factory.mktemp("out")
        return loadmaster.train(model, data, job, out=out, devices=devices, micro_batch_tokens=100, **overrides)

    return run


def losses(run):
    return [*(line["loss"] for line in command.metrics(run.out)), run.evaluations[-1].loss]


@pytest.mark.parametrize("overrides", LAYOUTS, ids=str)
def test_each_layout_equals_one_gpu(overrides, train, model):
    one, two = train("full", "fp32", "0"), train("full", "fp32", "0,1", **overrides)
    assert losses(two) == pytest.approx(losses(one), rel=1e-4)
    start, expected, found = (
        torch.cat([weight.flatten() for _, weight in sorted(load_file(folder / "model.safetensors").items())])
        for folder in (model, one.out, two.out)
    )
    assert (found - expected).norm() <= 0.01 * (expected - start).norm()


@pytest.mark.parametrize("method", ["full", "qlora"])
@pytest.mark.parametrize("overrides", LAYOUTS, ids=str)
def test_each_layout_in_the_cards_own_precision(overrides, method, train):
    assert losses(train(method, "auto", "0,1", **overrides)) == pytest.approx(
        losses(train(method, "auto", "0")), rel=2e-2
    )


def test_killed_under_zero3_it_resumes_under_a_pipeline(model, data, tmp_path):
    job = interruptions.job(precision="fp32")
    reference = loadmaster.train(model, data, job, out=tmp_path / "one", devices="0")
    saved = lambda: any((tmp_path / "two").glob("checkpoints/at-step-*"))  # noqa: E731
    with interruptions.once(saved, lambda: interruptions.workers()[0].kill()), pytest.raises(loadmaster.RunError):
        loadmaster.train(model, data, job, out=tmp_path / "two", devices="0,1", layout="zero3")
    loadmaster.train(model, data, job, out=tmp_path / "two", devices="0,1", layout="pipeline")
    interruptions.assert_same(tmp_path / "two", reference.out, exactly=False)
