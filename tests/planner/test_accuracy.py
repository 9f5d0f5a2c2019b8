"""Predicted peaks of our own loop, against torch's profiler in real workers."""

import pytest

import loadmaster
from loadmaster import Job
from tests.support import tiny

WIDE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 5, "vocab_size": 6000, "head_dim": 32}
WIDE_T5 = {"d_model": 128, "d_kv": 32, "d_ff": 384, "num_layers": 4, "num_decoder_layers": 4, "dropout_rate": 0.1}


@pytest.mark.parametrize(
    ("name", "changes", "job", "options"),
    [
        ("llama-tied", WIDE, {"method": "full"}, {"devices": "2xcpu"}),
        ("llama-untied", WIDE, {"method": "full", "optimizer": "adamw-foreach"}, {"devices": "cpu", "recompute": 3}),
        ("llama-untied", WIDE, {"method": "qlora", "lora_dropout": 0.1}, {"devices": "2xcpu"}),
        ("mixtral", WIDE, {"method": "full", "precision": "bf16"}, {"devices": "cpu"}),
        ("t5", WIDE_T5, {"method": "lora", "eval_split": 4}, {"devices": "2xcpu", "layout": "ddp"}),
        pytest.param(
            "llama-tied", WIDE | {"vocab_size": 150000}, {"method": "full"}, {"devices": "0"}, marks=pytest.mark.gpu
        ),
    ],
)
def test_within_three_percent(name, changes, job, options, model_folder, tmp_path):
    rows = [{"question": "q" * (20 + 37 * n % 150), "answer": "a" * (5 + 53 * n % 120)} for n in range(30)]
    data, job = tiny.write_jsonl(tmp_path / "d.jsonl", rows), Job(batch_size=8, **job)
    run = loadmaster.train(model_folder(name, **changes), data, job, out=tmp_path / "out", **options)
    predicted = [device.peak_allocated_bytes for device in run.plan.devices]
    assert predicted == pytest.approx([device.peak_bytes for device in run.devices], rel=0.03)
    planned = loadmaster.plan(model_folder(name, **changes), job, data=data, **options | {"layout": run.plan.layout})
    assert [device.peak_allocated_bytes for device in planned.devices] == predicted
