"""Where `load` puts a model, for each way of starting a script and each kind of machine."""

import collections
import json
import os

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import loadmaster
from loadmaster import InputError, Job, LoadmasterError
from loadmaster.integration.launcher import detect_launcher
from tests.support import plain

QLORA = Job(method="qlora", batch_size=2, max_length=2048)
SMALL = Job(max_length=16, precision="fp32")


def cards(model):
    return {weight.device.index for weight in model.parameters()}


def touched(gpus):
    return {index for index, gpu in enumerate(gpus.gpus) if gpu.max_bytes}


def blocks(device_map):
    return collections.Counter(device for name, device in device_map.items() if ".layers." in name)


@pytest.mark.parametrize(
    ("environment", "visible", "card"),
    [
        ({"LOCAL_RANK": "2", "LOCAL_WORLD_SIZE": "4"}, None, 2),
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, "3,1", 1),
        ({"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, None, 1),
        ({"SLURM_LOCALID": "3", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}, None, 3),
        ({"SLURM_LOCALID": "3", "SLURM_NTASKS": "4"}, "2", 2),
    ],
)
def test_a_rank_touches_only_its_own_card(environment, visible, card, model_folder, virtual_gpus):
    os.environ.update(environment | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {}))
    gpus = virtual_gpus("4xA6000")
    model = loadmaster.load(model_folder("llama-tied"), SMALL, device_map="auto")
    assert touched(gpus) == {card} and cards(model) == {torch.cuda.current_device()}


def test_a_batch_script_is_no_rank():
    assert detect_launcher({"SLURM_LOCALID": "0", "SLURM_NTASKS": "4", "ENVIRONMENT": "BATCH"}).local_rank is None


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(1, 3)), min_size=1, max_size=4), st.data())
def test_slurms_tasks_for_each_node(runs, data):
    counts = [count for count, repeats in runs for _ in range(repeats)]
    node = data.draw(st.integers(0, len(counts) - 1))
    text = ",".join(f"{count}(x{repeats})" if repeats > 1 else str(count) for count, repeats in runs)
    environment = {"SLURM_LOCALID": "0", "SLURM_NTASKS": "99", "SLURM_NODEID": str(node), "SLURM_TASKS_PER_NODE": text}
    assert detect_launcher(environment).local_ranks == counts[node]


def test_ranks_take_groups_when_one_card_is_too_small_and_cut_alike(config_folder, virtual_gpus):
    virtual_gpus("4xT4", compute=False)
    taken = torch.empty(2**30, dtype=torch.uint8, device=1)
    maps = []
    for rank in range(2):
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2", WORLD_SIZE="2")
        maps.append(loadmaster.device_map(config_folder("8b"), Job(max_length=128), dtype="float16", micro_batch=1))
    assert set(maps[0].values()) == {0, 2} and maps[1] == {name: card + 1 for name, card in maps[0].items()}
    del taken


def test_too_many_ranks_are_refused(model_folder, virtual_gpus):
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="8", CUDA_VISIBLE_DEVICES="1,2,3,4")
    gpus = virtual_gpus("8xA6000")
    with pytest.raises(InputError, match=r"8 processes, but only 4 GPUs .*=1,2,3,4\).*\nfix: start 4 processes"):
        loadmaster.load(model_folder("llama-tied"))
    assert not touched(gpus)


@pytest.mark.parametrize("engine", ["fsdp", "deepspeed"])
def test_sharding_gets_no_map_and_storage_of_the_models_dtype(engine, model_folder, virtual_gpus, tmp_path):
    (tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    os.environ.update(LOCAL_RANK="1", LOCAL_WORLD_SIZE="2", ACCELERATE_DEEPSPEED_CONFIG_FILE="zero.json")
    os.environ[f"ACCELERATE_USE_{engine.upper()}"] = "true"
    gpus, folder, job = virtual_gpus("2xA6000"), model_folder("llama-tied"), Job(method="qlora", max_length=16)
    assert loadmaster.device_map(folder, job) is None
    model = loadmaster.load(folder, job)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16} and model.is_loaded_in_4bit
    assert touched(gpus) == {1} and not hasattr(model, "hf_device_map")
    with pytest.raises(InputError, match=f"8-bit weights cannot be sharded.*{engine}"):
        loadmaster.load(folder, quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True))


def test_blocks_follow_the_room_on_each_card(config_folder, virtual_gpus, capsys):
    def placed(**options):
        return blocks(loadmaster.device_map(config_folder("8b"), QLORA, micro_batch=1, recompute="none", **options))

    virtual_gpus("3xA6000", compute=False)
    even = placed(devices="0,2")
    assert set(even) == {0, 2} and "`loadmaster launch" in capsys.readouterr().err
    assert placed(devices="0,2", reserve="0:24GiB")[0] < even[0] - 3
    assert placed(devices="1xRTX3090+1xA6000")[0] < even[0] - 3
    assert set(placed(reserve="1:47GiB")) == set(placed(max_memory={0: "40GiB", 2: "40GiB", "cpu": "1GiB"})) == {0, 2}
    taken = torch.empty(24 * 2**30, dtype=torch.uint8, device=2)
    assert placed(devices="0,2")[2] < even[2] - 3
    del taken


def test_8_bit_peaks_are_as_expected(config_folder, virtual_gpus, capsys):
    import peft

    gpus = virtual_gpus("2xTITANV", compute=False)
    quantization = transformers.BitsAndBytesConfig(load_in_8bit=True)
    job = Job(batch_size=1, max_length=512, lora_targets="q_proj")
    model = loadmaster.load(config_folder("1b-tied"), job, dtype=torch.float16, quantization_config=quantization)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj"])).train()
    ids = torch.ones(1, 512, dtype=torch.long, device=0)
    with torch.autocast("cuda", dtype=torch.float16):
        loss = model(ids, labels=ids).loss
    loss.backward()
    said = capsys.readouterr().err
    assert "on 8-bit weights" in said
    for index, gpu in enumerate(gpus.gpus):
        expected = float(said.partition(f" GiB on GPU {index}")[0].rpartition(" ")[2])
        assert gpu.max_bytes / 2**30 == pytest.approx(expected, abs=0.1)


def test_what_will_not_fit_is_refused_with_what_would(config_folder, virtual_gpus):
    gpus = virtual_gpus("T4")  # Its weights do not exist, so going on would fail in another way.
    with pytest.raises(LoadmasterError, match=r"will not fit.*has 15\.0 GiB free.*\n.*method='qlora'.*2 × NVIDIA T4"):
        loadmaster.load(config_folder("8b"), Job(max_length=64), micro_batch=1, recompute="all", dtype="float16")
    assert not touched(gpus)


def test_recomputation_is_turned_on_only_if_it_must_be_and_was_left_open(config_folder, virtual_gpus, capsys):
    virtual_gpus("RTX3090", compute=False)
    model = loadmaster.load(config_folder("1b-tied"), Job(max_length=2048), micro_batch=3, dtype="bfloat16")
    assert model.model.layers[0].gradient_checkpointing and "which is now on" in capsys.readouterr().err


def test_a_model_that_cannot_be_traced_is_placed_by_its_weights(model_folder, virtual_gpus, monkeypatch, capsys):
    forward = transformers.Qwen2Model.forward

    def needs_data(model, *args, **options):
        model.embed_tokens.weight.nonzero()
        return forward(model, *args, **options)

    monkeypatch.setattr(transformers.Qwen2Model, "forward", needs_data)
    virtual_gpus("2xA6000")
    model, ids = loadmaster.load(model_folder("qwen2"), SMALL), torch.tensor([[5, 6, 7]])
    assert cards(model) == {0, 1} and model(ids, labels=ids).loss.isfinite()
    assert "by its weights alone" in capsys.readouterr().err


def test_an_indivisible_head_is_named(config_folder, capsys):
    loadmaster.device_map(
        config_folder("1b-tied"), Job(), devices="4xA6000", micro_batch=2, recompute="all", dtype="bfloat16"
    )
    assert "only the head, its logits and the embedding that is tied to it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stored", "devices", "job", "loaded"),
    [
        ("bfloat16", "A6000", None, torch.bfloat16),
        ("bfloat16", "TITANV", None, torch.float16),
        ("float16", "A6000", Job(method="full", max_length=16), torch.float32),
        ("float32", "A6000", Job(precision="bf16-mixed", max_length=16), torch.bfloat16),
    ],
)
def test_the_dtype_is_the_checkpoints_unless_that_cannot_train(
    stored, devices, job, loaded, model_folder, virtual_gpus
):
    plain.load(model_folder("llama-tied")).to(getattr(torch, stored)).save_pretrained("model")
    virtual_gpus(devices)
    assert loadmaster.load("model", job, micro_batch=1).dtype == loaded


def test_a_hand_written_map_is_checked_and_mended(model_folder, virtual_gpus):
    folder, ids = model_folder("m2m100"), torch.tensor([[5, 6, 7, 8]])
    whole = plain.load(folder)
    expected = whole(ids, labels=ids).loss.item()
    modules = {name.rpartition(".")[0] for name, _ in [*whole.state_dict().items(), *whole.named_buffers()]}
    by_hand = {name: int(name.startswith(("model.encoder.layers.0.fc2", "model.decoder.layers"))) for name in modules}
    virtual_gpus("2xA6000")
    model, ids = plain.load(folder, device_map=by_hand), ids.cuda()
    with pytest.raises(RuntimeError, match="same device"):
        model(ids, labels=ids)
    cut, _ = loadmaster.check_placement(model)
    assert (cut.code, cut.severity, cut.module) == ("device-mismatch", "error", "model.encoder.layers.0")
    for mended in (loadmaster.mend(model), loadmaster.load(folder, device_map=by_hand)):
        assert loadmaster.check_placement(mended) == [] and cards(mended.model.decoder.layers) == {1}
        assert mended(ids, labels=ids).loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 8}, r"Job\(max_length=\.\.\.\)"),
        ({"devices": "2xA6000"}, "describes a machine"),
        ({"micro_batch": 0}, "cannot be 0"),
        ({"dtype": "half-ish"}, "dtype cannot be 'half-ish'"),
    ],
)
def test_bad_options(options, message, model_folder):
    with pytest.raises(InputError, match=message):
        loadmaster.load(model_folder("llama-tied"), **options)
