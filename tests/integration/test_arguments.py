"""Each argument of `load` and `device_map` is honoured or refused, in every way of being started."""

import collections
import inspect
import os
import re

import pytest
import torch
import transformers

import loadmaster
from loadmaster import InputError, Job, LoadmasterError
from loadmaster.integration.arguments import FORWARDED_ARGUMENTS, REFUSED_ARGUMENTS

SMALL = Job(method="lora", max_length=16, precision="fp32")
RANK = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
FSDP = RANK | {"ACCELERATE_USE_FSDP": "true"}
ZERO3 = RANK | {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}
TWO_GPUS = {"model": 0, "lm_head": 1}


def test_every_argument_of_from_pretrained_is_accounted_for():
    loader = transformers.PreTrainedModel.from_pretrained
    names = set(re.findall(r'kwargs\.pop\("([a-z]\w*)"', inspect.getsource(loader)))
    names |= {name for name, each in inspect.signature(loader).parameters.items() if each.kind is each.KEYWORD_ONLY}
    assert names - FORWARDED_ARGUMENTS - REFUSED_ARGUMENTS.keys() == {"device_map", "max_memory", "torch_dtype"}


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        ({}, {"num_labels": 3}, "num_labels=3 asks for a classification head.*\nfix: load it with AutoModelForSeq"),
        ({}, {"offload_folder": "spill"}, "works only for inference"),
        ({}, {"tp_plan": "auto"}, "load places it itself"),
        ({}, {"load_in_4bit": True}, "BitsAndBytesConfig"),
        ({}, {"offload": True}, "offload is an option of `loadmaster plan`"),
        ({}, {"micro_bach": 2}, "no field of a llama config.*micro_batch"),
        ({}, {"dtype": "float16", "torch_dtype": "bfloat16"}, "dtype is float16, but torch_dtype is bfloat16"),
        ({}, {"upcast": "maybe"}, "cannot be 'maybe'"),
        ({}, {"devices": "2xcpu"}, "2 CPU workers"),
        ({}, {"max_memory": {"cpu": "9GiB"}}, "room on none of the GPUs"),
        ({}, {"max_memory": {"cuda:0": "9GiB"}}, "names the device 'cuda:0'"),
        ({}, {"max_memory": {0: "lots"}}, "the size 'lots'"),
        ({}, {"device_map": "even"}, "cannot be 'even'.\nfix: give one of 'auto', 'balanced'"),
        ({}, {"device_map": {"model": 0, "lm_head": "cpu"}}, "puts weights on the CPU"),
        ({}, {"device_map": {"model": 0, "lm_head": "disk"}}, "puts weights on the disk"),
        ({}, {"device_map": 0, "devices": "1"}, "names cuda:0, but .* only cuda:1"),
        ({}, {"device_map": "cpu", "devices": "1"}, "names no GPU, but devices='1'"),
        ({}, {"device_map": TWO_GPUS, "reserve": "1GiB"}, "device_map has fixed that"),
        ({}, {"device_map": TWO_GPUS, "layout": "single"}, "names 2 of the devices"),
        ({}, {"layout": "ddp"}, "needs processes"),
        (RANK, {"device_map": {"": 0}}, "names cuda:0, but rank 1 trains on cuda:1"),
        (RANK, {"device_map": "balanced_low_0"}, "under a launcher every rank.*\nfix: .*reserve="),
        (RANK, {"layout": "split"}, "two or more GPUs for each process, but this one has 1"),
        (FSDP, {"device_map": "sequential"}, "under fsdp every rank"),
        (FSDP, {"layout": "ddp"}, "started with fsdp"),
        (ZERO3, {"device_map": 1}, "ZeRO-3 shards as they load"),
        (ZERO3, {"layout": "zero2"}, "deepspeed at stage 3"),
    ],
)
def test_refused(environment, options, message, model_folder, virtual_gpus):
    folder, gpus = model_folder("llama-untied"), virtual_gpus("2xA6000")
    os.environ.update(environment)
    for call in (loadmaster.load, loadmaster.device_map):
        with pytest.raises(InputError, match=message):
            call(folder, SMALL, **options)
    assert not any(gpu.max_bytes for gpu in gpus.gpus)


@pytest.mark.parametrize(
    ("environment", "device_map", "devices", "said"),
    [
        ({}, "balanced", {0, 1, 2, 3}, "the training peaks are balanced"),
        ({}, "balanced_low_0", {1, 2, 3}, "GPU 0 is left empty"),
        ({}, "sequential", {0}, "filled GPU 0"),
        ({}, "cuda", {0}, "on GPU 0"),
        ({}, "cpu", {None}, ""),
        ({}, {"model": 2, "lm_head": 1}, {1, 2}, "placed as device_map says"),
        (RANK, "cuda", {1}, ""),
        (RANK, {"model": 1, "lm_head": 3}, {1, 3}, ""),
        (FSDP, {"": 1}, {1}, ""),
        (FSDP | {"LOCAL_RANK": "0"}, "auto", {None}, "fsdp shards the model evenly"),
    ],
)
def test_a_device_map_is_followed(environment, device_map, devices, said, model_folder, virtual_gpus, capsys):
    folder = model_folder("llama-untied")
    virtual_gpus("4xA6000")
    os.environ.update(environment)
    model = loadmaster.load(folder, SMALL, device_map=device_map, offload_folder=None)
    assert {weight.device.index for weight in model.parameters()} == devices
    assert said in capsys.readouterr().err and loadmaster.check_placement(model) == []


def test_strategies_leave_room_to_train(config_folder, capsys):
    def blocks(devices, **options):
        job = Job(method="lora", max_length=128, precision="fp16-mixed")
        found = loadmaster.device_map(config_folder("8b"), job, devices=devices, micro_batch=1, **options)
        return collections.Counter(gpu for name, gpu in found.items() if ".layers." in name)

    even = blocks("2xT4")
    assert 0 < blocks("2xT4", device_map="balanced_low_0")[0] < even[0] - 3
    filled = blocks("4xT4", device_map="sequential")
    assert set(filled) == {0, 1} and filled[0] > even[0] + 3
    assert set(blocks("4xT4", max_memory={1: "15GiB", 3: "15GiB", "cpu": "64GiB"})) == {1, 3}
    said = capsys.readouterr().err
    assert "does not fit without GPU 0" in said and "filled GPU 0, then 1" in said and "stays unused" in said
    assert "may run out" not in said


def test_a_rank_pinned_to_one_gpu_takes_no_group(config_folder, virtual_gpus):
    virtual_gpus("4xT4", compute=False)
    os.environ.update(RANK)
    job = Job(method="lora", max_length=64, precision="fp16-mixed")
    with pytest.raises(LoadmasterError, match="will not fit"):
        loadmaster.device_map(config_folder("8b"), job, layout="single", micro_batch=1, recompute="all")


def test_the_config_and_the_dtype_are_as_asked(model_folder):
    model = loadmaster.load(model_folder("llama-untied"), dtype=None, torch_dtype="bfloat16", attention_dropout=0.25)
    assert (model.dtype, model.config.attention_dropout) == (torch.bfloat16, 0.25)


def test_upcasting_counts_without_quantization(model_folder, capsys):
    loadmaster.device_map(model_folder("llama-untied"), SMALL, devices="A6000", dtype="bfloat16", upcast=True)
    assert "on float32 weights" in capsys.readouterr().err


def test_a_quantized_checkpoint_keeps_its_format(model_folder, tmp_path):
    config = transformers.AutoConfig.from_pretrained(model_folder("llama-untied"))
    config.quantization_config = transformers.BitsAndBytesConfig(load_in_4bit=True).to_dict()
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"load_in_4bit=False, but .* is quantized already"):
        loadmaster.load(tmp_path, quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True))


def test_a_job_with_no_method_leaves_room_for_a_full_fine_tune(config_folder):
    def placed(**method):
        job = Job(max_length=512, precision="bf16", **method)
        return loadmaster.device_map(config_folder("8b"), job, devices="4xA6000", device_map="sequential")

    assert set(placed(method="lora").values()) == {0} and len(set(placed().values())) > 1


def test_a_scan_that_hub_kernels_fuse_is_no_ground_to_refuse(tmp_path, capsys):
    transformers.Mamba2Config(num_hidden_layers=8).save_pretrained(tmp_path)
    job = Job(method="full", max_length=1024, precision="bf16")
    options = {"devices": "RTX3090", "micro_batch": 16, "recompute": "none"}
    os.environ["USE_HUB_KERNELS"] = "YES"
    assert loadmaster.device_map(tmp_path, job, **options) == {"": 0}
    assert "may run out of memory" in capsys.readouterr().err
