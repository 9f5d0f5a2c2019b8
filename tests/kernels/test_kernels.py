"""Each hand-written gradient against autograd's, over shapes that whole models do not reach in a test."""

import copy

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from loadmaster.kernels import attention, cross_entropy, dropout, lora
from loadmaster.kernels.checks import require_close, require_same, sample
from loadmaster.kernels.compat import own_forward, set_forward
from tests.support import plain

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@needs_onednn
@settings(max_examples=12)
@given(st.lists(st.sampled_from([2, 31, 128, 150, 257, 460]), min_size=1, max_size=3), st.sampled_from([1, 2, 4]))
def test_attention_in_strips(lengths, key_heads):
    states = [sample(1, heads, sum(lengths), 8, seed=seed) for seed, heads in enumerate((4, key_heads, key_heads))]
    documents = attention.Documents(tuple(lengths))
    require_same(
        lambda *each: attention.attend_strips(*each, documents, None),
        lambda *each: attention.attend_ungrouped(*each, documents, None),
        states,
        torch.float32,
    )


@pytest.mark.parametrize("onednn", [False, pytest.param(True, marks=needs_onednn)])
@pytest.mark.parametrize("share", [0.0, 0.3])
@pytest.mark.parametrize("tokens", [0, 5, 140])
def test_an_adapter_equals_pefts_under_the_same_masks(tokens, share, onednn, model_folder, tmp_path):
    model = model_folder("qwen2")
    adapter = plain.save_adapter(model, tmp_path, lora_dropout=share)
    stock = plain.load(model, adapter).get_base_model().model.layers[0].self_attn.q_proj.train()
    fused = copy.deepcopy(stock)
    assert isinstance(fused, peft.tuners.lora.Linear)
    lora.fuse_adapters(lora.find_adapters([fused], torch.float32), torch.float32, onednn)
    assert lora.fused_adapter(fused)

    def results(layer):
        torch.manual_seed(0)
        inputs = sample(1, tokens, 32).requires_grad_()
        outputs = layer(inputs).mul_(2)  # Models change outputs in place.
        leaves = [inputs, *plain.trainable(layer).values()]
        return outputs, *torch.autograd.grad(outputs, leaves, sample(*outputs.shape, seed=1))

    require_close(results(fused), results(stock), torch.float32)


@pytest.mark.parametrize("share", [0.05, 0.5, 0.9])
def test_dropout_from_bits_drops_its_share_and_follows_the_seed(share):
    layer, inputs = nn.Dropout(share), torch.ones(333, 301)
    dropout.draw_masks_from_bits(layer)
    torch.manual_seed(0)
    first, second = layer(inputs), layer(inputs)
    torch.manual_seed(0)
    assert layer(inputs).equal(first) and not first.equal(second)
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - share)])
    for half in (first.flatten()[::2], first.flatten()[1::2]):  # The low and the high bits of each draw.
        assert half.eq(0).float().mean() == pytest.approx(share, abs=0.01)
    assert layer.eval()(inputs).equal(inputs)


@pytest.mark.parametrize("slopes", [cross_entropy._sliced_grads, cross_entropy._whole_grads])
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
