"""Each of these fails if a private name that `step/compat.py` uses has moved."""

import pytest
import torch
import transformers

from loadmaster.kernels import compat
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


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma4_text", "mamba"])
def test_any_config_gives_heads_to_check_attention_with(model_type):
    heads, key_heads, width = compat.head_shape(transformers.AutoConfig.for_model(model_type))
    assert heads % key_heads == 0 and width > 0


def test_one_layer_alone_gets_another_rotary_function(model_folder):
    model, calls = plain.load(model_folder("llama-tied")), []
    attention = model.model.layers[0].self_attn
    stock = compat.rotary_function(type(attention))
    compat.use_rotary_function(attention, lambda *arguments: calls.append(1) or stock(*arguments))
    model(torch.tensor([[5, 6]]))
    assert len(calls) == 1


def test_the_compilers_switch_is_seen(monkeypatch):
    assert not compat.compiler_is_off()
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert compat.compiler_is_off()
