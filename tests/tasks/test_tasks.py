"""A task is one file: the manual's example is planned, trains as a plain loop does, and reports its metric."""

import pytest
import torch

import loadmaster
from loadmaster import InputError, Job, tasks
from loadmaster.data.batching.collation import dummy_batch
from loadmaster.tasks.task import ForwardPass
from tests.support import command, plain, tiny
from tests.test_docs import ROOT, blocks


@pytest.fixture
def smoothed(tmp_path, monkeypatch, in_workers):
    (folder := tmp_path / "tasks").mkdir()
    (folder / "smoothed.py").write_text(blocks(ROOT / "docs/architecture.md", "python")[0])
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(folder)])
    in_workers(f"from loadmaster import tasks\ntasks.__path__.append({str(folder)!r})\n")


def _predictions(model, examples):
    logits = torch.cat([model(input_ids=torch.tensor([ids])).logits[0, :-1] for ids, _ in examples])
    return logits, torch.tensor([label for _, labels in examples for label in labels[1:]])


def _smoothed_loss(model, examples):
    return torch.nn.functional.cross_entropy(*_predictions(model, examples), label_smoothing=0.1)


@pytest.mark.parametrize(
    "options",
    [{"devices": "cpu"}, {"devices": "4xcpu", "layout": "zero3", "pipeline_parallel": 2}],
    ids=["single", "sharded stages"],
)
def test_the_manuals_task_equals_a_plain_loop(options, smoothed, model_folder, tmp_path):
    folder, rows = model_folder("llama-tied"), tiny.sums(12)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    job = Job(task="smoothed", method="full", batch_size=6, lr=1e-3, shuffle=False, eval_data=data, save_every=1)
    run = loadmaster.train(folder, data, job, out=tmp_path / "out", micro_batch_tokens=64, **options)
    examples, model = [plain.tokenize(tiny.tokenizer(), row) for row in rows], plain.load(folder)
    expected = plain.train(model, [examples[:6], examples[6:]], 1e-3, 0.01, loss_of=_smoothed_loss)
    lines = command.metrics(run.out)
    assert [line["loss"] for line in lines] == pytest.approx(expected.losses, rel=1e-4)
    logits, labels = _predictions(model, examples)
    assert lines[-1]["eval_loss"] == pytest.approx(_smoothed_loss(plain.load(run.out), examples).item(), rel=1e-4)
    assert lines[-1]["eval_accuracy"] == pytest.approx((logits.argmax(-1) == labels)[labels >= 0].float().mean().item())
    for used, planned in zip(run.devices, run.plan.devices, strict=True):
        assert used.peak_bytes <= 1.02 * planned.peak_allocated_bytes


def test_an_unknown_task_is_refused(model_folder):
    with pytest.raises(InputError, match=r"--task cannot be 'stf'.*\nfix: give one of sft"):
        loadmaster.plan(model_folder("llama-tied"), Job(task="stf"), devices="cpu")


@pytest.mark.parametrize("packed", [True, False])
def test_each_label_knows_its_sequence(packed, model_folder):
    model = plain.load(model_folder("llama-tied"))
    forward = ForwardPass(model, dummy_batch(model.config, packed, (4, 2, 3)), False, "cpu", None)
    assert forward.sequences.tolist() == [0, 0, 0, 1, 2, 2]
    assert forward.auxiliary_loss().item() == pytest.approx(0, abs=1e-5)
