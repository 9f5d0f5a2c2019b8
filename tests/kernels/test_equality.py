"""On one device, the tuned path equals a plain padded transformers loop."""

import warnings
from dataclasses import replace

import pytest
import torch
import transformers

from loadmaster.config.devices import BACKENDS
from loadmaster.kernels import cross_entropy
from tests.support import plain, tiny
from tests.support.tuned import Case, Rank


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_full_fine_tuning(name, model_folder):
    case = Case(model_folder(name))
    rank = Rank(case)
    assert rank.chunked
    assert rank.packed == (name not in tiny.NOT_PACKED)
    assert len(rank.shares[0].micro_batches) > 1
    plain.assert_equal(rank.train(), case.plain())


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("name", ["llama-tied", "gpt2", "phi-biased-head", "t5"])
@pytest.mark.parametrize("method", ["full", "lora"])
def test_either_matrix_library(name, method, onednn, model_folder, tmp_path, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    monkeypatch.setattr("loadmaster.kernels.onednn.blas_is_slow_here", lambda: onednn)
    adapter = {"adapter": plain.save_adapter(model_folder(name), tmp_path)} if method == "lora" else {}
    case = Case(model_folder(name), adapter)
    plain.assert_equal(Rank(case).train(), case.plain())


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head", "embed_tokens"]}, {"use_dora": True}],
    ids=["saved head", "adapted head and embedding", "dora"],
)
def test_other_kinds_of_adapter(options, model_folder, tmp_path):
    model = model_folder("llama-untied")
    case = Case(model, {"adapter": plain.save_adapter(model, tmp_path, **options)})
    plain.assert_equal(Rank(case).train(), case.plain())


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"]])
def test_qlora(targets, model_folder, tmp_path):
    model = model_folder("llama-tied")
    case = Case(model, {"method": "qlora", "adapter": plain.save_adapter(model, tmp_path, target_modules=targets)})
    rank = Rank(case)
    assert rank.model.get_base_model().model.layers[0].mlp.up_proj.weight.quant_state.quant_type == "nf4"
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    plain.assert_equal(rank.train(), case.plain(quantization_config=nf4, device_map="cpu"))


@pytest.mark.parametrize("name", ["llama-tied", "gemma2-capped", "bart"])
def test_many_chunks_of_logits(name, model_folder, monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", replace(BACKENDS["cpu"], chunk_logits=1))
    monkeypatch.setattr(cross_entropy, "_MIN_CHUNK_ROWS", 3)
    case = Case(model_folder(name))
    plain.assert_equal(Rank(case).train(), case.plain())


@pytest.mark.parametrize("recompute", ["all", 1])
@pytest.mark.parametrize("name", ["mistral-sliding", "t5"])
def test_recomputation(name, recompute, model_folder):
    case = Case(model_folder(name), overrides={"recompute": recompute})
    plain.assert_equal(Rank(case).train(), case.plain())


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_a_router_loss_is_kept(name, recompute, model_folder):
    case = Case(
        model_folder(name, output_router_logits=True, router_aux_loss_coef=0.5), overrides={"recompute": recompute}
    )
    rank = Rank(case)
    assert rank.chunked and rank.packed
    ours = rank.train()
    plain.assert_equal(ours, case.plain())
    assert ours.losses[0] > Case(model_folder(name)).plain().losses[0] + 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_on_a_gpu(name, model_folder):
    case = Case(model_folder(name))
    plain.assert_equal(Rank(case, device="cuda").train(), case.plain())


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "syncs"), [("bf16-mixed", 0), ("fp16-mixed", 1)])
def test_a_step_waits_for_the_gpu_only_to_see_an_fp16_overflow(precision, syncs, model_folder):
    rank = Rank(Case(model_folder("llama-tied"), {"method": "lora", "precision": precision}), device="cuda")
    rank.stepper.step(rank.shares[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = rank.stepper.accumulate(rank.shares[1])
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rank.stepper.update.apply(2, rank.engine.weights.gradient_norm)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing CUDA operation" in str(each.message) for each in caught) == syncs
    assert loss.isfinite()
