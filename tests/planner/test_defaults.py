from dataclasses import replace

import pytest

from loadmaster import InputError, Job
from loadmaster.config.files import from_json
from loadmaster.config.plan import Overrides, Plan
from loadmaster.hardware.catalogue import described_gpu
from loadmaster.planner.defaults import default_plan


def plan(*capabilities, precision="auto", **overrides):
    gpus = tuple(
        replace(described_gpu("T4"), index=index, name="card", capability=each, free_bytes=index)
        for index, each in enumerate(capabilities)
    )
    return default_plan(Job(precision=precision, max_length=100), gpus, Overrides(**overrides))


@pytest.mark.parametrize(
    ("capabilities", "precision"), [((9.0,), "bf16-mixed"), ((8.0, 7.5), "fp16-mixed"), ((6.1,), "fp32")]
)
def test_auto_precision_suits_the_oldest_card(capabilities, precision):
    assert plan(*capabilities).precision == precision


def test_bf16_is_refused_where_it_is_emulated():
    with pytest.raises(InputError, match=r"(?s)needs compute capability 8.0, but GPU 1 \(card\) has 7.5.*fp16-mixed"):
        plan(8.0, 7.5, precision="bf16")


def test_layouts_and_pins():
    assert (plan(8.0).layout, plan(8.0, 8.0).layout) == ("single", "ddp")
    pinned = plan(8.0, 8.0, layout="single", micro_batch=3, recompute="4")
    assert ([gpu.index for gpu in pinned.devices], pinned.micro_batch_tokens, pinned.recompute) == ([1], 300, 4)
    assert from_json(Plan, pinned.to_dict()) == pinned
