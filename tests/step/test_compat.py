"""Each of these fails if a private name that `step/compat.py` uses has moved."""

import pytest
import torch
import transformers

from loadmaster.step import compat
from tests.support import plain


def test_attention_can_be_read_set_and_found(model_folder):
    model = plain.load(model_folder("llama-tied"))
    assert compat.attention_name(model.config) == "sdpa"
    compat.set_attention(model.config, "eager")
    assert model(torch.tensor([[5, 6]]), output_attentions=True).attentions[0].shape == (1, 4, 2, 2)
    assert compat.eager_attention(model.model.layers[0].self_attn).__module__.endswith("modeling_llama")


def test_only_llama_4_limits_a_row():
    assert compat.longest_exact_row(transformers.Llama4TextConfig(floor_scale=64)) == 63
    assert compat.longest_exact_row(transformers.LlamaConfig()) is None


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_onednn_multiplies_in_full_precision():
    torch.manual_seed(0)
    inputs, weight, bias = torch.randn(2, 30, 200), torch.randn(200, 50).T, torch.randn(50)
    exact = torch.nn.functional.linear(inputs.double(), weight.double(), bias.double())
    assert (compat.onednn_linear(inputs, weight, bias) - exact).norm() / exact.norm() < 1e-6
