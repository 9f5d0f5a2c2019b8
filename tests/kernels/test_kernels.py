"""Each hand-written gradient against autograd's, over shapes that whole models do not reach in a test."""

import copy

import peft
import pytest
import torch
from torch import nn

from loadmaster.config.precision import PRECISIONS
from loadmaster.kernels import cross_entropy, lora
from loadmaster.kernels.checks import KernelTarget, require_close, sample
from loadmaster.kernels.compat import own_forward, set_forward
from loadmaster.kernels.registry import apply_kernels
from tests.support import plain

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=needs_onednn)])
@pytest.mark.parametrize("share", [0.0, 0.3])
@pytest.mark.parametrize("tokens", [0, 5, 140])
def test_an_adapter_equals_pefts_under_the_same_masks(tokens, share, onednn, model_folder, tmp_path, monkeypatch):
    model = model_folder("qwen2")
    adapter = plain.save_adapter(model, tmp_path, lora_dropout=share)
    stock = plain.load(model, adapter).get_base_model().model.layers[0].self_attn.q_proj.train()
    fused = copy.deepcopy(stock)
    assert isinstance(fused, peft.tuners.lora.Linear)
    monkeypatch.setattr("loadmaster.kernels.onednn.blas_is_slow_here", lambda: onednn)
    apply_kernels(fused, ["onednn", "fused-lora"], KernelTarget([fused], PRECISIONS["fp32"], None))
    assert lora.fused_adapter(fused)

    def results(layer):
        torch.manual_seed(0)
        inputs = sample(1, tokens, 32).requires_grad_()
        outputs = layer(inputs).mul_(2)  # Models change outputs in place.
        leaves = [inputs, *plain.trainable(layer).values()]
        return outputs, *torch.autograd.grad(outputs, leaves, sample(*outputs.shape, seed=1))

    require_close(results(fused), results(stock), torch.float32)


@pytest.mark.parametrize("grads", [cross_entropy._sliced_grads, cross_entropy._whole_grads])
def test_either_form_of_the_cross_entropy_in_16_bits(grads, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_SLICE_LOGITS", 150)
    logits, labels = (5 * sample(11, 50)).half().requires_grad_(), torch.arange(11)
    summed = nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
    expected = summed, *torch.autograd.grad(summed * 3, logits)
    require_close(grads(logits.detach(), labels, torch.full((11, 1), 3.0)), expected, torch.float16)


def test_a_replaced_forward_stays_inside_accelerates_hook():
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    layer = add_hook_to_module(nn.Identity(), Doubling())
    set_forward(layer, abs)
    assert layer(-3) == 6 and own_forward(layer) is abs
