"""The planner traces the kernels that a GPU runs, and on a GPU its figure is held against the real peak."""

import pytest
import torch

import loadmaster
from loadmaster import Job
from tests.support import tiny


def bytes_a_token(folder, device, precision):
    """That one of the 32 blocks keeps."""
    plans = [
        loadmaster.plan(
            folder,
            Job(method="lora", batch_size=1, max_length=length, precision=precision),
            devices=device,
            layout="single",
            recompute="none",
        )
        for length in (1000, 3000)
    ]
    shorter, longer = (plan.devices[0].peak_allocated_bytes for plan in plans)
    return (longer - shorter) / 2000 / 32


@pytest.mark.parametrize(
    ("device", "precision", "attention"),
    [("1xH100", "bf16-mixed", 2 * 4096 + 2 * 1024), ("1xV100-32GB", "fp16-mixed", 4 * 4096)],
    ids=["varlen", "ungrouped"],
)
def test_a_block_keeps_only_what_its_gradients_need(device, precision, attention, config_folder):
    """The inputs and outputs of two norms, the gate and its values, and attention's inputs and output."""
    needed = 2 * (4 * 4096 + 2 * 14336 + attention)
    assert bytes_a_token(config_folder("8b"), device, precision) == pytest.approx(needed, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("job", "recompute"),
    [
        ({"method": "lora"}, "none"),
        ({"method": "qlora"}, "all"),
        ({"method": "full"}, 2),
        ({"method": "lora", "precision": "fp32"}, "none"),
    ],
)
def test_the_predicted_peak_is_the_real_one(job, recompute, model_folder, tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "head_dim": 128}
    model = model_folder("llama-untied", **sizes, num_hidden_layers=6, vocab_size=32000, initializer_range=0.02)
    rows = [{"question": "q" * (20 + 137 * n % 500), "answer": "a" * (5 + 253 * n % 400)} for n in range(48)]
    data = tiny.write_jsonl(tmp_path / "d.jsonl", rows)
    options = {"devices": "0", "recompute": recompute, "micro_batch": 8}
    run = loadmaster.train(model, data, Job(batch_size=16, max_length=1024, **job), out=tmp_path / "out", **options)
    # From Hopper on, cuBLAS takes larger workspaces, which only a model this small would notice.
    workspaces = 2**26 * (torch.cuda.get_device_capability() >= (9, 0))
    assert run.plan.devices[0].peak_allocated_bytes == pytest.approx(
        run.devices[0].peak_bytes, rel=0.02, abs=workspaces
    )
