import functools
import json
import subprocess
import sys

import pytest
import torch
import transformers

import loadmaster
from loadmaster import InputError, Job, Plan, RunError
from loadmaster.config.files import from_json
from loadmaster.planner.profile import shape_only, tracer
from loadmaster.planner.profile.shape_only import thin_out
from tests.support import configs, tiny

GIB = 2**30
CASE_4 = Job(method="qlora", batch_size=2, max_length=2048, lora_dropout=0.01, optimizer="paged-adamw")


def peaks(plan):
    return [device.peak_allocated_bytes for device in plan.devices]


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("name", configs.CONFIGS)
def test_each_kind_of_model_plans(name, stock, config_folder):
    plan = loadmaster.plan(config_folder(name), Job(max_length=1024), devices="4xA100-80GB", stock=stock)
    assert plan.fits and all(plan.step_seconds <= 1.1 * each.step_seconds for each in plan.alternatives if each.fits)
    for each in (plan, *plan.alternatives):
        for device in each.devices:
            assert 0 < device.peak_allocated_bytes < device.peak_total_bytes == sum(device.breakdown.values())
            assert min(device.breakdown.values()) >= 0
        assert each.fits == all(device.spare_bytes >= 0 for device in each.devices)
    media = {"fuyu": "as 100 tokens", "llava": "as 576 tokens", "whisper": "a clip"}
    assert media.get(name, "Give DATA") in " ".join(plan.notes)
    assert from_json(Plan, json.loads(json.dumps(plan.to_dict()))).devices == plan.devices


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("name", ["gemma2-capped", "qwen3-moe", "t5", "lfm2-convolution"])
def test_skipping_like_blocks_changes_nothing(name, stock, tmp_path, monkeypatch):
    model_type, settings = tiny.ARCHITECTURES[name]
    depth = {"num_layers": 7} if name == "t5" else {"num_hidden_layers": 7}
    kinds = {"layer_types": ["conv", "conv", "full_attention"] * 2 + ["conv"]} if "layer_types" in settings else {}
    transformers.AutoConfig.for_model(model_type, **settings | depth | kinds | {"vocab_size": 500}).save_pretrained(
        tmp_path
    )
    job, options = (
        Job(method="full", batch_size=4, max_length=300),
        {"devices": "cpu", "stock": stock, "micro_batch": 2},
    )
    thinned = loadmaster.plan(tmp_path, job, **options)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(shape_only, "thin_out", lambda model, keep_all: thin_out(model, keep_all=True))
    whole = loadmaster.plan(tmp_path, job, **options)
    assert peaks(thinned) == pytest.approx(peaks(whole), rel=0.002)
    assert thinned.step_seconds == pytest.approx(whole.step_seconds, rel=0.02)


def test_case_4_gets_even_replicas_or_an_even_split(config_folder):
    plan = loadmaster.plan(config_folder("8b"), CASE_4, devices="2xA6000")
    assert (plan.layout, plan.recompute, len(set(peaks(plan)))) == ("ddp", "none", 1)
    for stock in (False, True):
        split = loadmaster.plan(config_folder("8b"), CASE_4, devices="2xA6000", layout="split", stock=stock)
        assert max(peaks(split)) / min(peaks(split)) < 1.08


def test_fuyu_gets_a_reasoned_answer_on_each_machine(config_folder):
    job = Job(method="full", batch_size=16)
    plans = [
        loadmaster.plan(config_folder("fuyu"), job, devices=devices, stock=True, engine="deepspeed")
        for devices in ("8xA100-80GB", "4xA100-80GB", "8xA100-40GB")
    ]
    assert [plan.recompute for plan in plans][::2] == ["none", "all"]
    assert all(plan.fits and plan.layout in {"zero2", "zero3"} and "misses by" in plan.why for plan in plans)
    assert plans[0].tokens_per_second > max(plan.tokens_per_second for plan in plans[1:])


def test_only_as_many_blocks_are_recomputed_as_must_be(config_folder):
    job = Job(method="qlora", batch_size=1, max_length=8192)
    plan = loadmaster.plan(config_folder("8b"), job, devices="RTX3090", layout="single")
    assert plan.fits and 0 < plan.recompute < 32
    fewer = loadmaster.plan(config_folder("8b"), job, devices="RTX3090", layout="single", recompute=plan.recompute - 1)
    assert not fewer.fits and fewer.step_seconds < plan.step_seconds


def test_unlike_and_reserved_cards_get_unlike_shares(config_folder):
    job = Job(method="qlora", batch_size=32, max_length=1024)
    slow, fast = loadmaster.plan(config_folder("8b"), job, devices="RTX3090+A100-40GB", layout="ddp").devices
    assert fast.share > 2 * slow.share
    taken, free = loadmaster.plan(
        config_folder("8b"), job, devices="2xRTX3090", reserve="0:14GiB", layout="split"
    ).devices
    assert taken.peak_total_bytes < min(10 * GIB, free.peak_total_bytes / 1.5)


@pytest.mark.parametrize(
    "options",
    [
        {"devices": "4xA100-80GB+RTX3060"},
        {"devices": "T4+4xA100-80GB"},
        {"devices": "5xA100-80GB", "reserve": "0:78GiB"},
    ],
)
def test_a_poor_card_is_left_out(options, config_folder):
    alone, beside = (
        loadmaster.plan(config_folder("8b"), Job(method="full"), **each)
        for each in ({"devices": "4xA100-80GB"}, options)
    )
    assert (len(beside.devices), beside.step_seconds) == (4, pytest.approx(alone.step_seconds))


def test_a_stock_plan_keeps_the_batch_and_no_pin_beats_it(config_folder):
    job, options = Job(method="full", batch_size=12, max_length=512), {"devices": "8xA100-40GB", "stock": True}
    plan = loadmaster.plan(config_folder("8b"), job, **options)
    assert plan.micro_batch * plan.passes * plan.processes == 12
    for micro_batch in (1, 2, 3):
        pinned = loadmaster.plan(config_folder("8b"), job, micro_batch=micro_batch, **options)
        assert pinned.step_seconds >= plan.step_seconds * 0.98


def test_offload_must_fit_the_host_too(config_folder):
    plans = [
        loadmaster.plan(config_folder("8b"), Job(method="full"), devices="RTX4090", host_memory=each)
        for each in (None, "256GiB")
    ]
    assert [(plan.fits, plan.offload) for plan in plans] == [(False, True), (True, True)]


def test_text_lengths_with_an_image(config_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.sums(8))
    assert "as 576 tokens" in loadmaster.plan(config_folder("llava"), data=data, devices="A6000").notes[-1]
    with pytest.raises(InputError, match="no room for text beside an image of 576 tokens"):
        loadmaster.plan(config_folder("llava"), Job(max_length=512), devices="A6000")


def test_slow_links_favour_a_pipeline(config_folder):
    job = Job(method="full", batch_size=64, max_length=1024)
    slow, fast = (loadmaster.plan(config_folder("8b"), job, devices="8xA6000", link_speed=speed) for speed in (4, 300))
    assert slow.layout == "pipeline" and fast.layout in {"zero2", "zero3"}


def test_an_untied_t5_head_is_counted(config_folder):
    tied, untied = (
        loadmaster.plan(config_folder(name), Job(method="full"), devices="T4") for name in ("t5", "flan-t5")
    )
    assert tied.precision == "fp32"  # T5 overflows in fp16.
    assert untied.devices[0].breakdown["weights"] - tied.devices[0].breakdown["weights"] == 32128 * 512 * 4


def test_generation_can_set_the_peak(config_folder, tmp_path):
    config = configs.CONFIGS["nllb"]()
    config.save_pretrained(tmp_path)
    transformers.GenerationConfig(num_beams=8).save_pretrained(tmp_path)
    job = Job(max_length=512, eval_split=0.1)
    plan = loadmaster.plan(tmp_path, job, devices="A6000", recompute="all", micro_batch=4, layout="single")
    assert plan.devices[0].peak_phase == "evaluation"


def test_advice_fits_when_followed(config_folder):
    def plan(devices="RTX3060", method="lora"):
        return loadmaster.plan(config_folder("8b"), Job(method=method, max_length=4096), devices=devices, offload=False)

    refused = plan()
    assert not refused.fits and refused.why.startswith("Nothing fits")
    assert "--method qlora fits with single" in refused.advice and plan(method="qlora").fits
    cards = int(refused.advice[-1].split()[3])
    assert [plan(f"{count}xRTX3060").fits for count in (cards - 1, cards)] == [False, True]


def test_real_lengths_are_used_even_without_a_tokenizer(config_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", tiny.sums(40))
    full, real = (
        loadmaster.plan(config_folder("8b"), data=each, devices="2xA6000", stock=True) for each in (None, data)
    )
    assert peaks(real) < peaks(full) and real.step_seconds < full.step_seconds / 10
    assert "lengths are guessed" in real.notes[0]


def test_other_devices_reuse_the_profile(config_folder, monkeypatch):
    job = Job(method="full", batch_size=64, lr=1e-5)
    loadmaster.plan(config_folder("8b"), job, devices="8xH100", nodes=8)
    monkeypatch.setattr(tracer.Tracer, "__init__", lambda *_: pytest.fail("traced again"))
    assert loadmaster.plan(config_folder("8b"), Job(method="full", batch_size=64), devices="8xA100-80GB").fits


def test_a_damaged_profile_is_traced_again(config_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = loadmaster.plan(config_folder("1b-tied"), devices="T4")
    stored = list(tmp_path.glob("*/profiles/*"))
    for path in stored:
        path.write_text("{")
    assert stored and loadmaster.plan(config_folder("1b-tied"), devices="T4") == first


def test_planning_leaves_the_process_as_it_was(config_folder, tmp_path):
    script = f"""
import sys, peft, torch, loadmaster
state = torch.get_rng_state()
started = torch.cuda.is_initialized(), "bitsandbytes" in sys.modules  # Importing peft 0.20 or 0.21 imports it.
with torch.no_grad():
    job = loadmaster.Job(method="qlora", optimizer="adamw-8bit", lora_rank=3)
    loadmaster.plan({str(config_folder("8b"))!r}, job, devices="T4")
assert torch.equal(state, torch.get_rng_state()) and torch.ones(10**6).sum() == 10**6
assert (torch.cuda.is_initialized(), "bitsandbytes" in sys.modules) == started
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == ""


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder := tmp_path / "model").mkdir()
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes, "num_hidden_layers": 2}))
    with pytest.raises(InputError, match="--trust-remote-code"):
        loadmaster.plan(folder, devices="T4")
    assert not (tmp_path / "ran").exists()
    assert loadmaster.plan(folder, Job(trust_remote_code=True), devices="T4").fits
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": "T4", "layout": "pipeline"}, "--layout pipeline cannot be used: it needs several devices"),
        ({"devices": "T4", "engine": "deepspeed"}, "--engine describes a stock loop"),
        ({"devices": "2xT4", "layout": "ddp", "offload": True}, "--offload moves shards"),
        ({"devices": "T4", "stock": True, "tf32": True}, "--tf32 needs compute capability 8.0"),
        ({"devices": "T4", "stock": True, "micro_batch": 99}, "more than the batch of 16"),
        ({"devices": "T4", "reserve": "20GiB"}, "--reserve keeps 20.0 GiB on GPU 0"),
        ({"device": "T4"}, "there is no option 'device'. Did you mean 'devices'?"),
    ],
)
def test_refused(options, message, config_folder):
    with pytest.raises(InputError, match=message):
        loadmaster.plan(config_folder("1b-tied"), **options)


def test_train_stays_within_a_budget_or_says_what_would(model_folder, tmp_path):
    folder = model_folder("llama-tied", num_hidden_layers=8)
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"text": "a" * 400}] * 4)
    roomy = loadmaster.plan(folder, data=data, devices="cpu")
    budget = roomy.devices[0].peak_total_bytes * 0.55
    run = loadmaster.train(folder, data, out=tmp_path / "out", devices=f"cpu:{budget / 1024:.0f}KiB")
    assert run.plan.recompute != "none" and run.devices[0].peak_bytes <= budget
    least = loadmaster.plan(folder, data=data, devices="cpu", recompute="all").devices[0].peak_total_bytes
    with pytest.raises(RunError, match=r"(?s)Nothing fits.*fix: --max-length \d+, which loses none .* fits"):
        loadmaster.train(folder, data, out=tmp_path / "other", devices=f"cpu:{least * 0.95 / 1024:.0f}KiB")


def test_the_length_that_fits_says_what_it_loses_of_long_responses(model_folder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"question": "q", "answer": "a" * 399}] * 4)
    plan = functools.partial(loadmaster.plan, model_folder("llama-tied", num_hidden_layers=8), data=data)
    least = plan(devices="cpu", recompute="all").devices[0].peak_total_bytes
    advice = plan(devices=f"cpu:{least * 0.95 / 1024:.0f}KiB").advice
    assert "--max-length 128, which loses 73.0% of the labelled tokens, fits with single" in advice  # 108 of 400 stay.


def test_a_model_that_cannot_be_traced_still_trains(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(transformers.Qwen2ForCausalLM, "forward", lambda *_, **__: torch.ones(10**6).nonzero())
    run = loadmaster.train(
        model_folder("qwen2"), tiny.write_jsonl(tmp_path / "d.jsonl", tiny.sums(2)), out=tmp_path / "out"
    )
    assert run.steps == 1 and "cannot be run without weights: aten.nonzero" in capsys.readouterr().out
