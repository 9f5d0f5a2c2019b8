"""Precisions, optimizers, schedules, and what the tuned path saves."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from loadmaster import InputError, Job
from loadmaster.kernels.optimizer import build_optimizer, build_schedule
from tests.support import plain, tiny
from tests.support.tuned import Case, Rank


@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp16-mixed"])
def test_low_precision_follows_fp32(method, precision, model_folder):
    model = model_folder("llama-tied")
    exact, rank = (Rank(Case(model, {"method": method, "precision": each})) for each in ("fp32", precision))
    assert (rank.packed, rank.chunked) == (exact.packed, exact.chunked)
    expected, outcome = (each.stepper.step(each.shares[0]) for each in (exact, rank))
    assert outcome.loss.item() == pytest.approx(expected.loss.item(), rel=0.01)
    assert outcome.grad_norm.item() == pytest.approx(expected.grad_norm.item(), rel=0.05)


def test_a_4_bit_layer_takes_fp32_inputs_under_autocast(model_folder):
    """CUDA's autocast gives them after every layer norm."""
    rank = Rank(Case(model_folder("gpt2"), {"method": "qlora", "precision": "bf16-mixed"}))
    with torch.autocast("cpu", torch.bfloat16):
        assert rank.model.transformer.h[0].mlp.c_fc(torch.ones(1, 3, 32)).dtype == torch.float32


def test_a_leak_is_found_in_low_precision_too(model_folder):
    assert not Rank(Case(model_folder("lfm2-convolution"), {"precision": "bf16"})).packed


def test_an_fp16_overflow_leaves_the_weights(model_folder):
    rank = Rank(Case(model_folder("llama-tied"), {"precision": "fp16-mixed"}))
    rank.stepper.update.scaler.factor = 2.0**40
    before = rank.model.lm_head.weight.detach().clone()
    outcome = rank.stepper.step(rank.shares[0])
    assert outcome.loss.isfinite() and not outcome.grad_norm.isfinite()
    assert torch.equal(rank.model.lm_head.weight, before)
    assert rank.stepper.update.scaler.factor == 2.0**39


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-foreach", "adamw-8bit", "paged-adamw", "adafactor"])
def test_each_optimizer_learns(optimizer, model_folder):
    rank = Rank(Case(model_folder("llama-tied"), {"optimizer": optimizer, "schedule": "constant"}))
    losses = [rank.stepper.step(rank.shares[0]).loss.item() for _ in range(4)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 0.2


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [1, 0.75, 0.5, 0.25]),
        ({"warmup": 2}, [0, 0.5, 1, 0.5]),
        ({"warmup": 0.5, "schedule": "constant"}, [0, 0.5, 1, 1]),
        ({"schedule": "cosine"}, [1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_schedules(options, rates):
    job = Job(lr=1, **options).with_defaults()
    optimizer = build_optimizer([torch.nn.Parameter(torch.ones(1))], job)
    schedule = build_schedule(optimizer, job, steps=4)
    assert [schedule(step) for step in range(1, 5)] == pytest.approx(rates, abs=1e-4)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.shapes = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.operators.add(operator.overloadpacket.__name__)
        self.shapes.add(getattr(result, "shape", ()))
        return result


@pytest.mark.parametrize("name", ["llama-tied", "gemma2-capped"])
def test_a_step_reads_nothing_back_and_builds_no_full_logits(name, model_folder):
    rank = Rank(Case(model_folder(name), {"method": "lora"}, overrides={}))
    (batch,) = rank.shares[0].micro_batches
    tokens = batch.inputs["input_ids"].numel()
    assert tokens == rank.shares[0].tokens
    with Watch() as watch:
        rank.stepper.step(rank.shares[0])
    assert not watch.operators & {"_local_scalar_dense", "nonzero", "masked_select"}
    assert max(shape[-2] for shape in watch.shapes if shape[-1:] == (tiny.VOCABULARY,)) <= len(batch.targets) < tokens
    assert not any(shape[-2:] == (tokens, tokens) for shape in watch.shapes)


def test_padded_rows_read_nothing_back_either(model_folder):
    rank = Rank(Case(model_folder("t5"), overrides={}))
    assert any(batch.padded for batch in rank.shares[0].micro_batches)
    with Watch() as watch:
        rank.stepper.step(rank.shares[0])
    assert not watch.operators & {"_local_scalar_dense", "nonzero", "masked_select"}


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_the_default_adapter_learns_on_each_architecture(name, model_folder):
    rank = Rank(Case(model_folder(name), {"method": "lora", "schedule": "constant"}))
    first, second = (rank.stepper.step(rank.shares[0]).loss.item() for _ in range(2))
    assert second < first


def test_recomputation_keeps_less(model_folder):
    def kept(recompute):
        rank, sizes = Rank(Case(model_folder("llama-tied"), overrides={"recompute": recompute})), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.numel()) or each, lambda each: each
        ):
            rank.objective(rank.shares[0].micro_batches[0], torch.ones(()))
        return sum(sizes)

    assert kept("all") < kept(1) < kept("none")


def test_a_loss_that_reads_its_logits_stays_the_models_own(model_folder, monkeypatch):
    stock = transformers.LlamaForCausalLM.forward

    def with_z_loss(self, *arguments, **options):
        outputs = stock(self, *arguments, **options)
        outputs.loss = outputs.loss + 0.1 * outputs.logits[0, :2].logsumexp(-1).square().mean()
        return outputs

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", with_z_loss)
    case = Case(model_folder("llama-untied"), {"batch_size": 1}, count=3)
    rank = Rank(case)
    assert not rank.chunked
    plain.assert_equal(rank.train(), case.plain())


def test_a_model_that_sees_its_labels_is_refused(model_folder):
    with pytest.raises(InputError, match="lets each token see those after it"):
        Rank(Case(model_folder("llama-tied", is_causal=False)))
