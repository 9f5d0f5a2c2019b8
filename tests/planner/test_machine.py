"""A plan covers the host's RAM and the disk too, and its advice holds."""

import json
import re

import pytest
import transformers

import loadmaster
from loadmaster import Job
from loadmaster.config.files import read_dataclass
from loadmaster.config.parallelism import LAYOUTS
from loadmaster.hardware.catalogue import save_factors
from loadmaster.hardware.overhead import pinned_bytes
from loadmaster.hardware.selection import Hardware
from loadmaster.planner.request import find_machine
from loadmaster.report import wording
from loadmaster.training import nodes
from loadmaster.training.events import WORKER_CONFIG, WorkerConfig
from tests.support import nvml, tiny

GIB = 2**30


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    configs = {
        "7b": transformers.Qwen2Config(
            hidden_size=3584,
            intermediate_size=18944,
            num_hidden_layers=28,
            num_attention_heads=28,
            num_key_value_heads=4,
            vocab_size=152064,
        ),
        "70b": transformers.LlamaConfig(
            hidden_size=8192,
            intermediate_size=28672,
            num_hidden_layers=80,
            num_attention_heads=64,
            num_key_value_heads=8,
        ),
        "experts": transformers.Qwen3MoeConfig(num_hidden_layers=48),
    }
    folder = tmp_path_factory.mktemp("models")
    for name, config in configs.items():
        config.dtype = "bfloat16"
        config.save_pretrained(folder / name)
    return folder


def test_pinned_memory_is_rounded_to_powers_of_two():
    assert [pinned_bytes(each) for each in (0, 1, 3, 4096, 4097)] == [0, 1, 4, 4096, 8192]


def test_offload_counts_pinned_rounding(folders):
    def plan(host_memory):
        return loadmaster.plan(
            folders / "7b", Job(method="full"), devices="A6000", offload=True, host_memory=host_memory
        )

    refused = plan("128GiB")  # The tensors themselves are 113 GiB.
    assert refused.shortage == "host RAM" and 165 * GIB < refused.host_bytes < 172 * GIB
    needed = int(re.match(r"(\d+) GiB of free host RAM, in place of 128.0 GiB, fits", refused.advice[0])[1])
    assert [plan(f"{each}GiB").fits for each in (needed - 1, needed)] == [False, True]


def test_offload_on_one_gpu_hides_no_copy(folders):
    job, overrides = Job(batch_size=1), {"layout": "zero3", "recompute": "all", "devices": "A6000"}
    resident, offloaded = (loadmaster.plan(folders / "7b", job, offload=each, **overrides) for each in (False, True))
    copies_seconds = 2 * 7.6e9 * 2 / 16e9  # The weights, for each direction of the pass, at half of PCIe 4.
    assert offloaded.step_seconds - resident.step_seconds == pytest.approx(copies_seconds, rel=0.05)


def test_a_stock_sharded_script_loads_the_model_into_ram(folders):
    """A published run of this job took about 107 GB."""
    job = Job(method="qlora", lora_rank=8, batch_size=8)
    options = {"devices": "2xRTX3090", "micro_batch": 2, "stock": True, "attention": "flash", "host_memory": "64GiB"}
    assert not loadmaster.plan(folders / "70b", job, **options).fits
    assert loadmaster.plan(folders / "70b", job, **options, offload=True).host_bytes == pytest.approx(107e9, rel=0.15)


def test_unified_memory_is_counted_once(folders):
    plan = loadmaster.plan(folders / "7b", Job(method="full"), devices="GB10")
    assert plan.host_free_bytes == plan.devices[0].capacity_bytes and not plan.fits
    assert plan.host_breakdown["devices"] == plan.devices[0].peak_total_bytes
    assert not any(each.offload for each in (plan, *plan.alternatives))


def test_each_communicator_takes_memory(folders):
    def overhead(devices, **overrides):
        device = loadmaster.plan(folders / "7b", devices=devices, **overrides).devices[0]
        return round((device.peak_total_bytes - 1.03 * device.peak_allocated_bytes) / 2**20) - 768

    assert overhead("2xRTX4090", layout="zero3") == 256
    assert overhead("4xA100-80GB", layout="ddp") == 688
    assert overhead("4xA100-80GB", layout="pipeline", replicas=1) == 3 * 688  # All four, and each neighbour.


@pytest.mark.parametrize("devices", ["2xRTX4090", "4xA6000", "8xA100-80GB"])
@pytest.mark.parametrize("method", ["full", "qlora"])
def test_the_simplest_wins_unless_another_is_a_tenth_faster(method, devices, folders):
    plan = loadmaster.plan(folders / "7b", Job(method=method), devices=devices, host_memory="512GiB")
    fitting = [each for each in (plan, *plan.alternatives) if each.fits]
    fastest = min(each.step_seconds for each in fitting)
    close = [each for each in fitting if each.step_seconds <= 1.1 * fastest]
    assert plan is min(close, key=lambda each: (each.offload, list(LAYOUTS).index(each.layout)))
    assert ("it is simpler than" in plan.why) == (plan.step_seconds > fastest)


def test_more_cards_are_advised_only_with_the_ram_that_is_there(folders):
    def plan(cards, host_memory="64GiB"):
        return loadmaster.plan(
            folders / "experts", Job(method="qlora"), devices=f"{cards}xRTX4090", host_memory=host_memory
        )

    advice = "\n".join(plan(2).advice)
    assert plan(int(re.search(r"a machine of (\d+) ×", advice)[1])).fits
    assert plan(2, re.search(r"(\d+) GiB of free host RAM", advice)[1] + "GiB").fits


@pytest.mark.parametrize(("devices", "host_memory"), [("T4", "3GiB"), ("T4", "1GiB"), ("2xcpu:1GiB", None)])
def test_there_is_advice_where_no_one_change_is_enough(devices, host_memory, folders):
    job = Job(method="full", max_length=256, batch_size=1)
    plan = loadmaster.plan(folders / "70b", job, devices=devices, host_memory=host_memory, layout="single")
    assert plan.advice and all(" and " in each and " fits with " in each for each in plan.advice)


def test_cpu_workers_are_advised_a_budget_that_fits(model_folder):
    folder = model_folder("llama-tied")
    advice = loadmaster.plan(folder, devices="2xcpu:16KiB").advice
    (budget,) = re.findall(r"([\d.]+ \w+) for each CPU worker", " ".join(advice))
    assert loadmaster.plan(folder, devices=f"2xcpu:{budget}").fits


def test_tool_calls_count_without_the_models_tokenizer(folders, tmp_path):
    def planned(words):
        call = {"type": "function", "function": {"name": "find", "arguments": {"query": "word" * words}}}
        turns = [{"role": "user", "content": "look"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        data = tiny.write_jsonl(tmp_path / f"{words}.jsonl", [{"messages": turns}] * 2)
        return loadmaster.plan(folders / "7b", data=data, devices="A100-80GB").devices[0].peak_allocated_bytes

    assert planned(1500) > planned(1) + GIB


@pytest.mark.parametrize(("layout", "epochs"), [("zero3", 1), ("zero3", 1000), ("single", 1000)])
def test_a_late_step_that_accumulates_is_planned_like_an_early_one(layout, epochs, folders, tmp_path):
    """It holds the gradients throughout its second micro-batch. A long run's steps are not all looked at."""
    job = Job(method="full", batch_size=4, epochs=epochs, shuffle=False)
    overrides = {"layout": layout, "micro_batch_tokens": 2048, "recompute": "none"}

    def peak(heavy_step):
        rows = [{"text": "word" * (2000 if number // 4 == heavy_step else 100)} for number in range(80)]
        data = tiny.write_jsonl(tmp_path / f"{heavy_step}.jsonl", rows)
        return (
            loadmaster.plan(folders / "7b", job, data=data, devices="2xB200", **overrides)
            .devices[0]
            .peak_allocated_bytes
        )

    assert peak(19) == peak(1)


def test_the_disk_holds_two_checkpoints_and_every_snapshot(folders, tmp_path):
    result = 7_615_616_512 * 4
    plan = loadmaster.plan(folders / "7b", Job(method="full"), devices="8xA100-80GB")
    assert plan.disk_bytes == pytest.approx(2 * 3 * result, rel=1e-3) and plan.disk_free_bytes is None
    assert "(assumed; give --host-memory)" in wording.host(plan) and plan.host_free_bytes == 3 * 8 * 80 * GIB
    plan = loadmaster.plan(folders / "7b", Job(method="full", steps=100, save_every=30), devices="8xA100-80GB")
    assert plan.disk_breakdown["snapshots"] == pytest.approx(3 * result / 2, rel=1e-3)  # In the base's bf16.


def test_a_saved_plan_repeats_after_a_selftest_has_measured_other_rates(model_folder, tmp_path, monkeypatch):
    def start(module, devices, scratch, *_):
        raise EOFError(read_dataclass(WorkerConfig, scratch / WORKER_CONFIG).plan)

    def followed(**options):
        with pytest.raises(EOFError) as started:
            loadmaster.train(model, data, out=tmp_path / "out", **options)
        (plan,) = started.value.args
        return plan.stages, [(device.index, device.share) for device in plan.devices], plan.step_seconds

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(nodes, "run_workers", start)
    nvml.install(monkeypatch, ["RTX 3090", "RTX 4090"])
    model, data = (
        model_folder("llama-untied", num_hidden_layers=8),
        tiny.write_jsonl(tmp_path / "d.jsonl", tiny.sums(32)),
    )
    saved = {layout: loadmaster.plan(model, data=data, layout=layout) for layout in ("ddp", "pipeline")}
    before = {layout: followed(layout=layout) for layout in saved}
    path = save_factors({"RTX 3090": {"memory_gbps": 1e-4}, "RTX 4090": {"memory_gbps": 1.0}})
    assert (saved["ddp"].rates, loadmaster.plan(model, data=data).rates) == ("catalogue", "measured")
    assert loadmaster.plan(model, devices="RTX4090").rates == "catalogue"
    for layout, plan in saved.items():
        assert followed(plan=plan) == before[layout] != followed(layout=layout)
    for damaged in ("{", "[]", json.dumps({"RTX 4090": {"memory_gbps": -1}, "RTX 3090": {"speed": 2}})):
        path.write_text(damaged)
        assert not any(device.rates.measured for device in find_machine(Hardware(), print).devices)
