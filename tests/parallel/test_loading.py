"""What a rank holds while it loads."""

import gc

import pytest
import torch

from loadmaster.training.meter import PeakMeter
from tests.parallel import matrix
from tests.support import plain, tiny
from tests.support.ranks import on_ranks
from tests.support.tuned import Case, Rank

WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 1024, "num_hidden_layers": 12}


@pytest.fixture(scope="module")
def stored_in_bf16(model_folder, tmp_path_factory):
    """So that loading in fp32 makes a copy of each weight, and does not just map the file."""
    folder = tmp_path_factory.mktemp("bf16")
    plain.load(model_folder("llama-untied", **WIDE)).to(torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def _peak_bytes(trial, rank, ranks):
    gc.collect()  # Else the last trial's model is freed while this one is measured.
    meter = PeakMeter(0, torch.device("cpu"))
    Rank(trial.case, rank, ranks)
    return meter.finish() - (trial.case.model / "model.safetensors").stat().st_size  # Mapped, and shared by all.


def test_ranks_hold_about_one_copy_between_them(stored_in_bf16, tmp_path):
    whole_bytes = 4 * plain.load(stored_in_bf16).num_parameters()
    trials = {each: matrix.trial(stored_in_bf16, tmp_path, each, "full", ranks=4) for each in ("zero3", "pipeline")}
    for peaks in on_ranks(4, _peak_bytes, trials).values():
        assert all(whole_bytes / 4.1 < peak < whole_bytes / 2.5 for peak in peaks), (peaks, whole_bytes)


def test_qlora_upcasts_nothing_but_its_adapter(stored_in_bf16):
    ranks = {
        each: Rank(Case(stored_in_bf16, {"method": each, "precision": "bf16-mixed"})) for each in ("lora", "qlora")
    }
    frozen = {
        name: [each for each in rank.model.parameters() if not each.requires_grad] for name, rank in ranks.items()
    }
    assert {each.dtype for each in frozen["qlora"]} == {torch.bfloat16, torch.uint8}
    assert sum(each.nbytes for each in frozen["qlora"]) < sum(each.nbytes for each in frozen["lora"]) / 3
