"""Absurd settings are refused under stated limits, wherever they are read."""

import json

import pytest

from loadmaster import InputError
from loadmaster.cli.flags import read_config
from loadmaster.config.plan import read_plan
from loadmaster.config.pretrained.source import open_source
from loadmaster.diagnose.commands import configs

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 100))


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (ALIASES, "limit of 50,000 values"),
        (CHAIN, "limit of 64 levels"),
        ("lr: " + "[" * 100_000, "limit of 64 levels"),
        ("lr: &a [*a]", "not valid YAML"),
    ],
    ids=["aliases", "chain", "brackets", "cycle"],
)
def test_yaml(text, told, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=told):
        read_config(tmp_path / "job.yaml", ["lr"])
    gaps = []
    assert configs.read_config("job.yaml", tmp_path, gaps) is None and told in gaps[0]


def test_an_ordinary_alias_is_followed(tmp_path):
    (tmp_path / "job.yaml").write_text("steps: &n 5\nsave_every: *n")
    assert read_config(tmp_path / "job.yaml", ["steps", "save_every"]) == {"steps": "5", "save_every": "5"}


@pytest.mark.parametrize("depth", [100, 100_000])
def test_deep_json(depth, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "x": ' + "[" * depth + "]" * depth + "}")
    for read in (lambda path: open_source(str(path)), read_plan):
        with pytest.raises(InputError, match="limit of 64 levels"):
            read(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("config", "told"),
    [
        ({"model_type": "qwen2", "num_hidden_layers": 10**6}, "num_hidden_layers to 1000000; the limit is 512"),
        ({"model_type": "gpt2", "n_embd": 10**30}, "n_embd to 1000.*the limit is 131,072"),
        ({"model_type": "llama", "hidden_size": -4}, "hidden_size to -4; the least is 1"),
        ({"model_type": "llama", "num_labels": 10**9}, "num_labels"),
        ({"model_type": "llava", "text_config": {"vocab_size": 1e12}}, r"text_config\.vocab_size"),
        ({"model_type": "switch_transformers", "num_layers": 500, "num_experts": 8000}, "524,288 experts in all"),
    ],
)
def test_absurd_sizes(config, told, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=told):
        open_source(str(tmp_path))
