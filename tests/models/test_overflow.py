"""Which models `--precision auto` keeps out of fp16."""

import pytest
import transformers

from loadmaster.models.compat import overflows_in_fp16


@pytest.mark.parametrize(
    ("model_type", "settings", "overflows"),
    [
        ("gemma3", {}, True),
        ("gemma3_text", {}, True),
        ("gemma3n", {}, True),
        ("t5", {}, True),
        ("llava", {"text_config": {"model_type": "gemma3_text"}}, True),
        ("blip-2", {"text_config": {"model_type": "t5"}}, True),
        ("llava", {}, False),
        ("llama", {}, False),
    ],
)
def test_a_family_is_known_also_when_nested(model_type, settings, overflows):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    assert overflows_in_fp16(transformers.AutoModelForCausalLM, config) is overflows
