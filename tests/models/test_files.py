import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
import transformers
from transformers.models.auto import tokenization_auto

from loadmaster import InputError
from loadmaster.config.pretrained.hub import fetch_weights, pin
from loadmaster.config.pretrained.source import open_source
from loadmaster.config.pretrained.tokenizer import read_tokenizer
from tests.support import tiny
from tests.support.hub import NAME


@pytest.mark.parametrize(
    ("failure", "told"),
    [
        ((429, {}), r"too many requests \(HTTP 429\)"),
        ((503, {}), r"the server is unavailable \(HTTP 503\)"),
        ((403, {}), r"access is forbidden \(HTTP 403\)"),
        ((403, {"X-Error-Code": "GatedRepo"}), "owner/model is gated"),
    ],
)
def test_a_refusal_of_the_hub_gets_its_cause(failure, told, hub):
    hub.failure = failure
    with pytest.raises(InputError, match=told) as raised:
        open_source(NAME)
    assert "spelling" not in raised.value.fix


def test_what_the_hub_lacks_is_named(hub, model_folder):
    hub.push(model_folder("llama-tied"))
    with pytest.raises(InputError, match="check the spelling"):
        pin("owner/other", None)
    with pytest.raises(InputError, match="has no branch, tag or commit 'v9'"):
        pin(NAME, "v9")
    with pytest.raises(InputError, match="is a folder"):
        pin(str(model_folder("llama-tied")), "v9")


def test_a_mirror_may_be_given_decades_to_answer(hub, model_folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    commit = hub.push(model_folder("llama-tied"))
    assert pin(NAME, None).commit == commit


def test_a_cut_download_can_be_tried_again(hub, model_folder):
    hub.push(model_folder("llama-tied"))
    hub.cut = "model.safetensors"
    with pytest.raises(InputError, match=r"the download of the model\.safetensors of owner/model broke off"):
        fetch_weights(NAME)
    hub.cut = None
    assert fetch_weights(NAME)[0].read_bytes() == (model_folder("llama-tied") / "model.safetensors").read_bytes()


def test_pinning_fetches_no_weights_and_then_needs_no_hub(hub, model_folder, tmp_path):
    folder = shutil.copytree(model_folder("llama-tied"), tmp_path / "pushed")
    small = {path.name for path in folder.iterdir()} - {"model.safetensors"}
    (folder / "optimizer.pt").write_text("large")
    commit = hub.push(folder)
    pinned = pin(NAME, None)
    assert pinned.commit == commit and {path.name for path in Path(pinned.folder).iterdir()} == small
    hub.failure = 503, {}
    assert pin(NAME, None) == pin(NAME, commit) == pinned
    with pytest.raises(InputError, match=r"^owner/model has a config but no weights"), pinned.named_in_errors():
        fetch_weights(pinned.folder)


def test_a_cached_model_needs_no_access_to_the_files_that_it_never_read(hub, model_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(model_folder("llama-tied"), tmp_path / "pushed")
    (folder / "LICENSE.txt").write_text("terms")
    commit, answer = hub.push(folder), hub.answer
    transformers.AutoTokenizer.from_pretrained(NAME)
    gated = 401, {"X-Error-Code": "GatedRepo"}, b""  # Anyone may list a gated model's files.
    monkeypatch.setattr(hub, "answer", lambda path: gated if "/resolve/" in path else answer(path))
    assert pin(NAME, None).commit == commit


def test_a_tokenizer_that_came_in_part_is_not_used(hub, model_folder):
    hub.push(model_folder("llama-tied"))
    hub.cut = "tokenizer_config.json"
    with pytest.raises(InputError, match="broke off"):
        pin(NAME, None)
    hub.failure = 503, {}
    with pytest.raises(InputError, match="HTTP 503"):
        pin(NAME, None)


def test_a_pinned_tokenizer_is_the_one_that_transformers_picks_by_hub_id(hub, model_folder, tmp_path, monkeypatch):
    """Some repositories, such as deepseek-coder's, name a class that would tokenize otherwise."""
    monkeypatch.setattr(tokenization_auto, "MODEL_IDS_TO_TOKENIZERS_BACKEND", [NAME])
    folder = shutil.copytree(model_folder("llama-tied"), tmp_path / "pushed")
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "CodeLlamaTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    hub.push(folder)
    source = open_source(pin(NAME, None).folder)
    hub.push(model_folder("t5"))
    assert read_tokenizer(source).encode("a b\n") == tiny.tokenizer().encode("a b\n")
