"""The path that a GPU takes. Each test runs on the CPU, with a stand-in for flash attention, and again on a GPU."""

import shutil

import pytest
import torch
import transformers

from loadmaster.config.precision import PRECISIONS
from loadmaster.kernels import activations, attention, compiling, gated, norm, rotary
from loadmaster.kernels.checks import Checks, KernelTarget
from loadmaster.kernels.compat import attention_name
from loadmaster.kernels.registry import OPTIMIZATIONS
from loadmaster.models.skeleton import find_blocks
from tests.support import flash, plain, tiny
from tests.support.tuned import Case, Rank


@pytest.fixture
def like_a_gpu(monkeypatch):
    monkeypatch.setattr("loadmaster.training.rank._capability", lambda device: 9.0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        yield "cuda"
    else:
        request.getfixturevalue("like_a_gpu")
        with flash.flash_on_the_cpu():
            yield "cpu"
    compiling.start_compiling(None)


def notices(caplog):
    return [each.message for each in caplog.records if each.name.startswith("loadmaster")]


def assert_close(ours, theirs, tolerance):
    assert ours.losses[0] == pytest.approx(theirs.losses[0], rel=tolerance / 5)
    assert plain.distance(ours.first_gradients, theirs.first_gradients) < tolerance


def needs_bf16(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs capability 8.0")


@pytest.mark.parametrize("name", ["llama-tied", "mistral-sliding", "gemma2-capped", "qwen3-moe", "gpt2", "t5"])
def test_in_fp32_it_equals_the_plain_loop(name, device, model_folder, caplog):
    case = Case(model_folder(name), overrides={"micro_batch": 2, "recompute": 1})
    rank = Rank(case, device=device)
    plain.assert_equal(rank.train(), case.plain())
    assert set(OPTIMIZATIONS) - {*rank.plan.optimizations, "compile"} == ({"packing"} if name == "t5" else set())
    assert not notices(caplog)


@pytest.mark.parametrize(
    ("method", "precision", "recompute"),
    [
        ("lora", "bf16-mixed", "none"),
        ("lora", "fp16-mixed", "all"),
        ("qlora", "bf16-mixed", "all"),
        ("full", "bf16-mixed", "none"),
        ("full", "bf16", 1),
    ],
)
def test_in_16_bits_it_agrees_to_rounding(method, precision, recompute, device, model_folder, tmp_path, caplog):
    needs_bf16(device)
    model = tmp_path / "model"  # Stored in bf16, so that both sides quantize the same numbers.
    plain.load(model_folder("qwen2", hidden_size=64, initializer_range=0.05)).bfloat16().save_pretrained(model)
    job = {"method": method} | ({} if method == "full" else {"adapter": plain.save_adapter(model, tmp_path)})
    case = Case(model, job | {"precision": precision}, {"micro_batch": 2, "recompute": recompute})
    rank = Rank(case, device=device)
    assert attention_name(rank.model.config).endswith("varlen")
    if precision == "fp16-mixed":  # The gradients are compared as they are, so nothing scales them.
        rank.stepper.update.scaler.factor = 1.0
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": nf4, "device_map": "cpu"} if method == "qlora" else {}
    assert_close(rank.train(), case.plain(**options), 0.005 if precision == "fp16-mixed" else 0.03)
    assert not notices(caplog) and not rank.mismatches


@pytest.mark.parametrize("lengths", [(1024, 1024), (2, 300, 129, 2)], ids=["one round length", "uneven"])
def test_one_call_attends_as_each_document_alone(lengths, device):
    needs_bf16(device)
    torch.manual_seed(0)
    states = [torch.randn(1, sum(lengths), heads, 64).bfloat16().to(device).transpose(1, 2) for heads in (4, 2, 2)]
    documents = attention.Documents(lengths)
    attention.require_same(
        lambda *each: attention.attend_varlen(*each, documents, 0.1),
        lambda *each: attention.attend_ungrouped(*(one.float() for one in each), documents, 0.1).bfloat16(),
        states,
        torch.bfloat16,
    )


def test_rounding_in_a_deep_model_does_not_cost_it_packed_rows(device, model_folder):
    needs_bf16(device)
    case = Case(model_folder("llama-untied", num_hidden_layers=40, initializer_range=0.4), {"precision": "bf16"})
    assert Rank(case, device=device).packed


def _raises(*arguments, **options):
    raise RuntimeError("no kernel image is available")


def _sees_the_future(*arguments, **options):
    return flash.forward(*arguments[:8], False, False, **options)


def _loses_a_gradient(*arguments, **options):
    of_queries, of_keys, of_values = flash.backward(*arguments, **options)
    return of_queries, of_keys * 0, of_values


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"forward": _raises}, "no kernel image"),
        ({"forward": _sees_the_future}, "is off by"),
        ({"backward": _loses_a_gradient}, "is off by"),
    ],
)
def test_a_faulty_kernel_is_left_out_of_the_next_plan(fault, reason, like_a_gpu, model_folder):
    case = Case(model_folder("qwen2", hidden_size=64, initializer_range=0.05), {"precision": "bf16-mixed"})
    with flash.flash_on_the_cpu(**fault):
        rank = Rank(case)
        assert_close(rank.train(), case.plain(), 0.05)
    (mismatch,) = rank.mismatches
    assert "cannot use packed-attention" in mismatch and reason in mismatch
    assert rank.packed and "packed-attention" not in rank.plan.optimizations


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a compiler")
def test_compiled_kernels_give_the_same_and_compile_once(device, model_folder, tmp_path, caplog):
    model = model_folder("llama-tied", num_key_value_heads=4)
    case = Case(model, {"adapter": plain.save_adapter(model, tmp_path)}, {"micro_batch": 2, "recompute": 1})
    rank = Rank(case, device=device)
    compiling.start_compiling(Checks(torch.device(device)))
    rank.stepper.accumulate(rank.shares[-1])
    rank.model.zero_grad()
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = rank.train()
    assert not notices(caplog)
    assert activations.gated_gradients._compiled
    plain.assert_equal(ours, case.plain())


@pytest.mark.parametrize(("compiled", "reason"), [(_raises, "no kernel image"), (lambda rows: (rows,), "is off by")])
def test_a_faulty_compiler_is_named_once(compiled, reason, monkeypatch):
    said = []
    monkeypatch.setattr(compiling, "compile_for_any_rows", lambda function: compiled)
    monkeypatch.setattr(compiling, "_checks", Checks(torch.device("cpu"), said.append))
    double = compiling.Fusible("doubling", lambda rows: (2 * rows,))
    for width in (3, 4):
        assert double(torch.ones(5, width))[0].eq(2).all()
    assert len(said) == 1 and "the compiled doubling" in said[0] and reason in said[0]


@pytest.mark.parametrize(
    ("model_type", "found"),
    [
        ("llama", (5, 2, 2)),
        ("gemma2", (9, 2, 2)),  # Its norms scale by one plus the weight.
        ("qwen3", (9, 2, 2)),
        ("cohere", (0, 2, 0)),  # Its norm subtracts the mean, and its rotation pairs neighbours.
        ("phi3", (5, 0, 2)),  # One layer gives both the gate and the values.
        ("seed_oss", (5, 0, 2)),  # Dropout follows the product.
    ],
)
def test_only_layers_of_the_same_arithmetic_are_found(model_type, found):
    config = transformers.AutoConfig.for_model(model_type, **tiny.ARCHITECTURES["qwen2"][1], pad_token_id=0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    target = KernelTarget(find_blocks(model), PRECISIONS["fp32"], 9.0)
    assert tuple(len(kernel.find(model, target)) for kernel in (norm, gated, rotary)) == found


def test_recomputing_a_block_skips_its_last_product(model_folder, tmp_path):
    model = model_folder("llama-tied", intermediate_size=72)
    adapter = plain.save_adapter(model, tmp_path)

    def wide_products(recompute):
        rank = Rank(Case(model, {"adapter": adapter, "precision": "bf16"}, {"micro_batch": 5, "recompute": recompute}))
        with torch.profiler.profile(record_shapes=True) as profile:
            rank.stepper.accumulate(rank.shares[0])
        return sum(each.name == "aten::addmm_" and 72 in each.input_shapes[2] for each in profile.events())

    assert wide_products("all") - wide_products("none") == 2 * 2  # Of each block's three.


@pytest.mark.gpu
def test_torch_has_a_fused_norm_that_keeps_only_its_input():
    inputs = torch.randn(64, 256, device="cuda", dtype=torch.float16, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes), lambda _: None):
        torch.rms_norm(inputs, (256,), inputs.new_ones(256), 1e-6)
    assert sum(kept) < 1.1 * inputs.nbytes
