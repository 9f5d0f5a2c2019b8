"""The founding cases with `load`, rehearsed whole. tests/rehearsal runs them as they were."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import loadmaster

FOUNDING = Path(__file__).parents[2] / "examples/founding"


def unevenness(script, arguments, devices):
    rehearsal = loadmaster.rehearse(FOUNDING / f"{script}_after.py", arguments, devices=devices, steps=2)
    assert rehearsal.findings == [] and rehearsal.steps >= 2
    peaks = [device.peak_allocated_bytes for device in rehearsal.devices]
    return max(peaks) / min(peaks)


def test_case_1_uses_every_card(config_folder):
    assert unevenness("1_empty_first_gpu", [config_folder("7b")], "8xTITANV") < 1.25


def test_case_1_trains_with_its_own_device_map(model_folder, virtual_gpus, monkeypatch):
    script = (
        (FOUNDING / "1_empty_first_gpu.py").read_text().replace("random_examples(64, 512)", "random_examples(2, 8)")
    )
    monkeypatch.setattr(sys, "argv", ["script", str(model_folder("llama-untied", vocab_size=32000))])
    monkeypatch.syspath_prepend(FOUNDING)
    gpus = virtual_gpus("2xTITANV")
    exec(script.replace("AutoModelForCausalLM.from_pretrained", "loadmaster.load"), {"loadmaster": loadmaster})
    assert [gpu.max_bytes > 0 for gpu in gpus.gpus] == [False, True]


def test_case_2_is_refused_before_anything_is_loaded(model_folder, virtual_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3,4")
    monkeypatch.setenv("LOCAL_RANK", "5")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(sys, "argv", ["script", str(model_folder("qwen2"))])
    monkeypatch.syspath_prepend(FOUNDING)
    virtual_gpus("8xA100-80GB")
    with pytest.raises(loadmaster.InputError, match="8 processes, but only 4 GPUs"):
        runpy.run_path(FOUNDING / "2_too_many_processes_after.py")


def test_case_3_is_even(config_folder):
    assert unevenness("3_two_devices", [config_folder("nllb")], "2xA6000") <= 1.10


def test_case_3_in_trl(config_folder, model_folder):
    pytest.importorskip("trl")
    assert unevenness("3_sft_trainer", [config_folder("1b-tied"), model_folder("llama-tied")], "2xA6000") < 1.25


def test_case_4_is_even(config_folder):
    assert unevenness("4_uneven_memory", [config_folder("8b")], "2xA6000") <= 1.10


def test_case_5_puts_nothing_on_another_ranks_card(model_folder):
    script = FOUNDING / "5_every_rank_on_gpu_0_after.py"
    rehearsal = loadmaster.rehearse(script, [model_folder("qwen2")], devices="2xA6000", processes=2)
    assert rehearsal.findings == [] and [device.foreign_bytes for device in rehearsal.devices] == [0, 0]


def test_ranks_train_on_groups_of_cards(model_folder):
    script, arguments = Path(__file__).with_name("group.py"), [model_folder("llama-untied"), "rank"]
    rehearsal = loadmaster.rehearse(script, arguments, devices="4xA6000", processes=2, compute=True)
    assert rehearsal.findings == []
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    assert (first["cards"], second["cards"]) == ([0, 2], [1, 3])
    assert first["losses"] == second["losses"] == sorted(first["losses"], reverse=True) and len(first["losses"]) == 3
