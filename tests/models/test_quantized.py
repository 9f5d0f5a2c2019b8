"""Checkpoints that are stored quantized: trained as dense ones, or refused."""

import functools
import json
from importlib.util import find_spec

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import loadmaster
from loadmaster import InputError, Job
from loadmaster.config.plan import Loop
from loadmaster.config.precision import PRECISIONS
from loadmaster.models import dequantization
from loadmaster.parallel.compat import after_each_weight
from loadmaster.parallel.device_map.dispatch import load_split
from loadmaster.planner.profile.config import TraceConfig
from loadmaster.planner.profile.shape_only import build_shape_only
from loadmaster.planner.request import open_job
from loadmaster.planner.search import find_constraints
from loadmaster.tasks import model_spec
from loadmaster.training.saving import save_model
from tests.support import quantized, tiny
from tests.support.ranks import on_ranks
from tests.support.tuned import Case, Rank

NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
INT8 = {"quant_method": "bitsandbytes", "load_in_8bit": True}


@pytest.fixture(scope="module")
def pair(model_folder, tmp_path_factory):
    return functools.cache(lambda name: quantized.save_pair(name, model_folder, tmp_path_factory.mktemp("pair")))


def load(folder, method, precision="fp32", device="cpu"):
    spec = model_spec(*open_job(str(folder), Job(method=method)), PRECISIONS[precision], media=False)
    return spec.pretrained(functools.partial(load_split, device_map={"": device}), pytest.fail)


def assert_same_weights(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("method", ["full", "qlora"])
@pytest.mark.parametrize("name", quantized.FORMATS)
def test_it_loads_as_its_dense_checkpoint_does(name, method, pair, monkeypatch):
    monkeypatch.setattr(dequantization, "_CHUNK_ELEMENTS", 320)  # Chunks then cut through blocks.
    assert_same_weights(*(load(folder, method, "bf16-mixed") for folder in pair(name)))


@pytest.mark.parametrize("name", ["mxfp4", "fp8", "fp8-experts"])
def test_it_is_dequantized_as_transformers_does_it(name, pair):
    kind = transformers.Mxfp4Config if name == "mxfp4" else transformers.FineGrainedFP8Config
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        pair(name)[0], quantization_config=kind(dequantize=True), dtype=torch.float32
    )
    assert_same_weights(load(pair(name)[0], "full"), stock.float())


@pytest.mark.parametrize(
    ("name", "method", "gpu"), [("mxfp4", "lora", "H100"), ("fp8", "qlora", "RTX4090"), ("fbgemm", "full", "H100")]
)
def test_a_gpu_steps_as_the_cpu_does(name, method, gpu, pair, virtual_gpus):
    def loss_and_norm(folder, device):
        model, ids = load(folder, method, device=device), torch.arange(5, 17, device=device)[None]
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss.item(), sum(each.grad.norm().item() for each in model.parameters() if each.requires_grad)

    stored, dense = pair(name)
    expected = loss_and_norm(dense, "cpu")
    virtual_gpus(gpu)
    assert loss_and_norm(stored, "cuda:0") == pytest.approx(expected, rel=1e-4)


def test_qlora_holds_no_linear_layer_dense(pair):
    seen = {}
    with after_each_weight(lambda model, name: seen.update({name: model.get_parameter(name).dtype})):
        load(pair("fp8")[0], "qlora")
    assert {dtype for name, dtype in seen.items() if "_proj" in name} == {torch.uint8}


def _first_loss(case, rank, ranks):
    own = Rank(case, rank, ranks)
    return own.stepper.accumulate(own.shares[0]).item()


def test_it_loads_in_parts(pair):
    stages = {"model.layers.0": 0, "model.layers.1": 1}
    cases = {
        (layout, folder): Case(folder, {"method": method}, {"layout": layout}, stages=cuts, replicas=1)
        for name, method, layout, cuts in [("fp8", "qlora", "zero3", None), ("mxfp4", "full", "pipeline", stages)]
        for folder in pair(name)
    }
    sharded, sharded_dense, staged, staged_dense = on_ranks(2, _first_loss, cases).values()
    assert (sharded, staged) == (sharded_dense, staged_dense)
    assert find_constraints(*open_job(str(pair("fp8")[0]), Job()), Loop(), media=False) == {}


@pytest.mark.parametrize("name", ["mxfp4", "fp8-experts"])
def test_a_full_fine_tune_is_saved_dense(name, pair, tmp_path):
    model = load(pair(name)[0], "full")
    tiny.tokenizer().save_pretrained(tmp_path / "tokenizer")
    save_model(model, tmp_path / "tokenizer", tmp_path / "out")
    assert "quantization_config" not in (tmp_path / "out" / "config.json").read_text()
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), model)


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_it_is_planned_as_dense_with_room_to_dequantize(method, pair):
    def planned(folder):
        source, job = open_job(str(folder), Job(method=method))
        settings = {"capability": 8.0, "stock": False, "attention": None, "media": False, "text_is_given": True}
        trace_config = TraceConfig(source=source, job=job, precision="bf16-mixed", **settings)
        shape_only_model = build_shape_only(trace_config, PRECISIONS["bf16-mixed"], keep_all=True)
        assert shape_only_model.quantized == (method == "qlora")
        return sum(each.nbytes for each in shape_only_model.model.parameters()), shape_only_model.staging_bytes

    (held, staging), (dense_held, dense_staging) = map(planned, pair("fp8"))
    assert held == dense_held
    assert staging - dense_staging == 10 * tiny.VOCABULARY * 32


@pytest.mark.parametrize(("name", "method"), [("mxfp4", "lora"), ("fp8", "qlora"), ("nf4", "qlora")])
def test_it_loads_shape_only(name, method, pair, model_folder, tmp_path, virtual_gpus):
    if name == "nf4":
        folder = quantized.with_quantization(model_folder("llama-tied"), tmp_path / name, NF4)
    else:
        folder = pair(name)[0]
    virtual_gpus("H100", compute=False)
    model = load(folder, method, "bf16-mixed", "cuda:0")
    frozen = {each.dtype for name, each in model.named_parameters() if name.endswith("q_proj.base_layer.weight")}
    assert frozen == {torch.uint8 if method == "qlora" else torch.bfloat16}


def test_a_weight_without_scales_is_refused(pair, tmp_path):
    folder = quantized.with_quantization(pair("fp8")[0], tmp_path / "model", {"quant_method": "fp8"})
    tensors = load_file(pair("fp8")[0] / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"stores model.layers.1.mlp.up_proj.weight quantized, but has no scales"):
        load(folder, "lora")


def test_a_format_is_found_in_the_text_config(tmp_path):
    settings = transformers.Gemma3Config().to_dict()
    settings["text_config"]["quantization_config"] = INT8
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="by bitsandbytes in 8 bits"):
        open_job(str(tmp_path), Job(method="full"))


@pytest.mark.parametrize(
    ("settings", "method", "words"),
    [
        (NF4, "full", "by bitsandbytes in 4 bits, and --method full cannot update.*\nfix: use --method lora, or"),
        ({"quant_method": "awq", "bits": 4}, "full", "by awq in 4 bits, and --method full"),
        (INT8, "qlora", "in 8 bits, which --method qlora cannot turn into NF4.\nfix: use --method lora"),
        ({"quant_method": "modelopt"}, "lora", "by modelopt, whose layers cannot be trained through.\nfix: give"),
        pytest.param(
            {"quant_method": "gptq", "bits": 4},
            "lora",
            "which needs gptqmodel, which is not installed.\nfix: pip install gptqmodel",
            marks=pytest.mark.skipif(find_spec("gptqmodel") is not None, reason="it is installed"),
        ),
    ],
)
def test_what_cannot_train_is_refused_from_its_config(settings, method, words, model_folder, tmp_path):
    folder = quantized.with_quantization(model_folder("llama-tied"), tmp_path / "model", settings)
    (folder / "model.safetensors").unlink()
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.sums(4))
    with pytest.raises(InputError, match=words):
        loadmaster.plan(folder, Job(method=method), devices="H100")
    with pytest.raises(InputError, match=words):
        loadmaster.train(folder, data, Job(method=method), out=tmp_path / "out")
