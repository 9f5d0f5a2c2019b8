"""A model may refuse a shortcut, but our own bugs surface, and the guard against leaked labels fails closed."""

import pytest
import torch
import transformers

import loadmaster
from loadmaster import InputError
from loadmaster.config.precision import PRECISIONS
from loadmaster.config.pretrained.source import open_source
from loadmaster.kernels import compat, cross_entropy
from loadmaster.kernels.checks import Checks
from loadmaster.kernels.registry import OPTIMIZATIONS
from loadmaster.models import skeleton as tiny_models
from loadmaster.models.builder import ModelSpec
from loadmaster.parallel.device_map.chunked_loss import use_chunked_loss
from loadmaster.parallel.pipeline import verification
from loadmaster.tasks import model_spec, probe
from tests.support import plain
from tests.support.ranks import on_ranks
from tests.support.tuned import Case, Rank

CPU = torch.device("cpu")


def refused_by(model):
    """The optimizations that do not hold, once the model is shown to be causal."""
    probe.require_causal(model, PRECISIONS["fp32"], CPU)
    probe.check_packing_and_loss(model, OPTIMIZATIONS, PRECISIONS["fp32"], checks := Checks(CPU))
    return checks.failures


def _chunked_pass(folder):
    model, ids = plain.load(folder).train(), torch.tensor([[5, 6, 7]])
    use_chunked_loss(model, pytest.fail)
    model(input_ids=ids, labels=ids)


def _staged(folder):
    source = open_source(str(folder))
    verification.why_not_staged(
        model_spec(source, loadmaster.Job(), PRECISIONS["fp32"], False), {"model.layers.0": 0, "model.layers.1": 1}, 2
    )


@pytest.mark.parametrize(
    ("module", "name", "work"),
    [
        (cross_entropy, "_recording", lambda folder: refused_by(plain.load(folder))),
        (cross_entropy, "_constant", _chunked_pass),
        (cross_entropy, "plain_tensor_functions", lambda folder: loadmaster.plan(folder, devices="T4")),
        (verification, "header_of", _staged),
        (tiny_models, "_narrowed", _staged),
    ],
)
def test_a_bug_of_ours_surfaces(module, name, work, model_folder, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delattr(module, name)
    with pytest.raises(NameError, match=name):
        work(model_folder("llama-tied"))


def test_a_private_name_that_has_moved_surfaces(monkeypatch):
    monkeypatch.delattr(torch, "_dynamo")  # torch's own `__getattr__` then raises.
    monkeypatch.setattr(torch, "_lazy_modules", set())
    with pytest.raises(AttributeError, match="_dynamo"):
        Checks(CPU).passes("compile", compat.compiler_is_off)


def test_a_model_may_refuse_with_any_error(model_folder):
    model = plain.load(model_folder("llama-tied"))
    model.lm_head.register_forward_hook(lambda _, given, logits: None if logits.numel() else logits.no_such_name)
    assert "chunked-loss" in refused_by(model)


def _without_gradient(model):
    model.model.norm.register_forward_hook(lambda _, given, hidden: hidden.detach())


def _with_zero_gradient(model):
    model.model.norm.register_forward_hook(lambda _, given, hidden: hidden.detach() + 0 * hidden)


def _overflowing(model):
    model.model.norm.weight.data.fill_(torch.inf)


@pytest.mark.parametrize("spoil", [_without_gradient, _with_zero_gradient, _overflowing])
def test_a_leak_is_found_where_the_gradient_cannot_show_it(spoil, model_folder):
    causal, leaking = plain.load(model_folder("llama-tied")), plain.load(model_folder("llama-tied", is_causal=False))
    spoil(causal)
    spoil(leaking)
    refused_by(causal)
    with pytest.raises(InputError, match="lets each token see those after it"):
        refused_by(leaking)


def test_a_model_that_no_test_can_clear_is_refused(model_folder, monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaRMSNorm, "forward", lambda _, hidden: hidden / 0)
    with pytest.raises(InputError, match=r"cannot be shown not to read its labels: no gradient .* not finite"):
        refused_by(plain.load(model_folder("llama-tied")))


def _without_a_small_copy(case, rank, ranks):
    def refuse(*_):
        raise tiny_models.TinyModelError("it has no small copy", "")

    ModelSpec.tiny = refuse
    try:
        return Rank(case, rank, ranks).train().losses
    except InputError as error:
        return error.problem


def test_a_sharded_model_with_no_small_copy_is_tested_itself(model_folder):
    overrides = {"layout": "zero3", "micro_batch": 2}
    cases = {
        each: Case(model_folder("llama-tied", is_causal=each), overrides=overrides, count=5) for each in (True, False)
    }
    results = on_ranks(2, _without_a_small_copy, cases)
    assert results[True][0] == pytest.approx(cases[True].plain().losses)
    assert all("lets each token see those after it" in each for each in results[False])
