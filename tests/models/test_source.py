import shutil

import pytest
import torch
import transformers

from loadmaster import InputError, Job
from loadmaster.config.pretrained.hub import fetch_weights
from loadmaster.config.pretrained.source import ModelSource, open_source
from loadmaster.config.pretrained.tokenizer import read_tokenizer
from loadmaster.models.lora import resolve_lora
from loadmaster.models.skeleton import find_blocks
from tests.support import plain
from tests.support.tuned import Case, Rank


@pytest.fixture
def folder(model_folder, tmp_path):
    return shutil.copytree(model_folder("llama-tied"), tmp_path / "model")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shutil.rmtree(folder), "does not exist as a folder"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "nonesuch"}'), "nonesuch"),
        (lambda folder: (folder / "config.json").rename(folder / "adapter_config.json"), "is an adapter"),
        (lambda folder: transformers.BertConfig().save_pretrained(folder), "is a bert model, which is not a causal"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has a config but no weights"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "is cut short"),
    ],
)
def test_an_unusable_model(damage, message, folder):
    damage(folder)
    with pytest.raises(InputError, match=message):
        source = open_source(str(folder))
        source.auto_class(), read_tokenizer(source), fetch_weights(source.name)


def test_a_missing_shard(folder, tmp_path):
    plain.load(folder).save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    fetch_weights(str(tmp_path / "sharded"))
    next((tmp_path / "sharded").glob("model-00002*")).unlink()
    with pytest.raises(InputError, match="lacks model-00002"):
        fetch_weights(str(tmp_path / "sharded"))


def test_a_misspelt_target_is_not_ignored():
    with pytest.raises(InputError, match=r"names 'v_prj'.*Did you mean 'v_proj'\?"):
        resolve_lora(Job(lora_targets="q_proj,v_prj"), ModelSource("m", transformers.LlamaConfig(num_hidden_layers=1)))


def test_a_continued_adapter_keeps_its_shape(folder, tmp_path):
    adapter = plain.save_adapter(folder, tmp_path / "adapter")
    assert resolve_lora(Job(adapter=adapter), None).lora_rank == 4
    with pytest.raises(InputError, match=r"--lora-rank is 8, but the adapter in .* has 4"):
        resolve_lora(Job(adapter=adapter, lora_rank=8), None)
    with pytest.raises(InputError, match=r"lacks adapter_config\.json"):
        resolve_lora(Job(adapter=folder), None)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 48}])
def test_an_adapter_of_another_model_is_refused(change, model_folder, tmp_path):
    adapter = plain.save_adapter(model_folder("llama-tied", **change), tmp_path, target_modules=["up_proj"])
    with pytest.raises(InputError, match="does not fit"):
        Rank(Case(model_folder("llama-tied"), {"adapter": adapter}))


def test_blocks_are_learned_from_the_model(model_folder):
    model = plain.load(model_folder("t5"))
    assert find_blocks(model) == [*model.encoder.block, *model.decoder.block]


@pytest.mark.parametrize(
    ("method", "precision", "trainable", "frozen"),
    [
        ("full", "bf16", {torch.bfloat16}, set()),
        ("full", "bf16-mixed", {torch.float32}, set()),
        ("lora", "bf16", {torch.bfloat16}, {torch.bfloat16}),
        ("lora", "fp16-mixed", {torch.float32}, {torch.float16}),
        ("qlora", "bf16-mixed", {torch.float32}, {torch.bfloat16, torch.uint8}),
    ],
)
def test_precision_sets_the_dtypes(method, precision, trainable, frozen, folder):
    parameters = list(Rank(Case(folder, {"method": method, "precision": precision})).model.parameters())
    assert {each.dtype for each in parameters if each.requires_grad} == trainable
    assert {each.dtype for each in parameters if not each.requires_grad} == frozen
