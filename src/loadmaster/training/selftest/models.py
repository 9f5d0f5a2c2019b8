"""The random models and data of a selftest."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from loadmaster.models.skeleton import isolated

_HEAD_WIDTH = 64
_END = "</s>"


class ModelSize(NamedTuple):
    width: int
    blocks: int
    vocabulary: int
    length: int  # Tokens of each example.


def build_model(size: ModelSize, dtype: torch.dtype = torch.float32) -> Any:
    """Build a Llama with grouped heads and a tied head, the same each time."""
    heads = size.width // _HEAD_WIDTH
    config = transformers.LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=3 * size.width,
        num_hidden_layers=size.blocks,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=None,
    )
    with isolated():
        torch.default_generator.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def write_job(
    folder: Path, size: ModelSize, examples: int, dtype: torch.dtype = torch.float32
) -> tuple[Path, Path, Any]:
    """Save a model and data for it. Returns their paths, and the examples' ids as [examples, length]."""
    words = {_END: 0} | {f"w{number}": number for number in range(1, size.vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token=_END))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model, data = folder / "model", folder / "data.jsonl"
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END).save_pretrained(model)
    built = build_model(size, dtype)
    built.config.save_pretrained(model)
    # `save_pretrained` would import DeepSpeed if it is there, which prints and starts CUDA.
    save_file({name: weight.detach() for name, weight in built.named_parameters()}, model / "model.safetensors")
    # Words are as unevenly common as a language's, so that there is something to learn.
    ids = np.random.default_rng(0).zipf(1.3, (examples, size.length)) % (size.vocabulary - 1) + 1
    ids[:, -1] = 0
    data.write_text("".join(json.dumps({"text": " ".join(f"w{each}" for each in row[:-1])}) + "\n" for row in ids))
    return model, data, torch.from_numpy(ids)
