"""Adapters reach the layers that own them and no other GPU, or are refused with nothing changed."""

import os
import shutil

import peft
import pytest
import safetensors.torch
import torch

import loadmaster
from loadmaster import InputError, Job
from loadmaster.config.pretrained.source import open_source
from loadmaster.models.lora import resolve_lora
from loadmaster.parallel.device_map.dispatch import split_model
from tests.support import plain

IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture(scope="module")
def base(model_folder):
    return model_folder("llama-untied")


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    settings = {"first": {"modules_to_save": ["lm_head"]}, "second": {"r": 2, "target_modules": ["v_proj"]}}
    return [
        plain.save_adapter(base, tmp_path_factory.mktemp("saved") / name, **each) for name, each in settings.items()
    ]


def logits(model):
    return model(IDS.to(model.device)).logits.detach().cpu()


def rewritten(adapter, folder, change):
    path = shutil.copytree(adapter, folder / "rewritten") / "adapter_model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(path)), path)
    return path.parent


def test_several_adapters_on_a_split_model(base, adapters, virtual_gpus):
    expected = [logits(plain.load(base, each)) for each in adapters]
    gpus = virtual_gpus("3xA6000")
    model = split_model(plain.load(base), {"": 1, "model.layers.1": 2, "lm_head": 2})
    for adapter, reference in zip(adapters, expected, strict=True):
        model = loadmaster.load_adapter(model, adapter)
        torch.testing.assert_close(logits(model), reference)
    assert list(model.peft_config) == ["default", "second"] and not gpus.gpus[0].max_bytes
    assert {".second." in name for name in plain.trainable(model)} == {True}
    assert {weight.device.index for weight in model.get_base_model().model.layers[1].parameters()} == {2}


def test_adapters_that_were_saved_together(base, adapters, tmp_path):
    both = loadmaster.load_adapter(loadmaster.load_adapter(plain.load(base), adapters[0]), adapters[1], "other")
    both.save_pretrained(tmp_path)
    model = loadmaster.load_adapter(plain.load(base), tmp_path)
    assert list(model.peft_config) == ["default", "other"] and model.active_adapters == ["default"]
    torch.testing.assert_close(logits(model), logits(both))


def test_pefts_own_calls_stay_home_only_on_our_models(base, adapters, virtual_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    gpus = virtual_gpus("2xA6000")
    model = peft.PeftModel.from_pretrained(loadmaster.load(base, Job(max_length=8)), adapters[0])
    model.load_adapter(adapters[1], "second")
    assert not gpus.gpus[0].max_bytes
    peft.PeftModel.from_pretrained(plain.load(base, device_map={"": 1}), adapters[0])
    assert gpus.gpus[0].max_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: {f"module.{name}": each for name, each in tensors.items()}, "does not fit.*module"),
        (lambda tensors: dict(list(tensors.items())[1:]), "1 that the model needs are missing"),
        (lambda tensors: {name: each.repeat(2, 1) for name, each in tensors.items()}, "size mismatch"),
        (lambda tensors: dict.fromkeys(tensors, torch.empty(0)), "4 of its 4 tensors are empty"),
        (lambda tensors: {}, "it has no tensors"),
    ],
)
def test_a_bad_adapter_is_refused_and_changes_nothing(change, message, base, adapters, tmp_path):
    bad = rewritten(adapters[1], tmp_path, change)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["v_proj"], init_lora_weights=False)
    for model in (plain.load(base), peft.get_peft_model(plain.load(base), config), plain.load(base, adapters[0])):
        before = logits(model), list(plain.trainable(model))
        with pytest.raises(InputError, match=message):
            loadmaster.load_adapter(model, bad)
        assert torch.equal(logits(model), before[0]) and list(plain.trainable(model)) == before[1]


def test_another_scale_is_not_loaded_into_an_adapter(base, adapters):
    model = peft.get_peft_model(plain.load(base), peft.LoraConfig(r=2, lora_alpha=32, target_modules=["v_proj"]))
    with pytest.raises(InputError, match="its lora_alpha is 6, not 32"):
        loadmaster.load_adapter(model, adapters[1], "default")


def test_a_pickle_gives_its_tensors_and_runs_nothing(base, adapters, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(adapters[1], tmp_path / "pickled")
    tensors = safetensors.torch.load_file(adapters[1] / "adapter_model.safetensors")
    (folder / "adapter_model.safetensors").unlink()
    torch.save(tensors, folder / "adapter_model.bin")
    assert torch.equal(logits(loadmaster.load_adapter(plain.load(base), folder)), logits(plain.load(base, adapters[1])))
    torch.save(tensors | {"extra": MakesAFolder()}, folder / "adapter_model.bin")
    with pytest.raises(InputError, match="could run code"):
        loadmaster.load_adapter(plain.load(base), folder)
    with pytest.raises(InputError, match="could run code"):
        resolve_lora(Job(adapter=folder), open_source(str(base)))
    assert not (tmp_path / "ran").exists()
