"""A model's tokenizer."""

import contextlib
from dataclasses import replace
from typing import Any

import tokenizers
import transformers

from loadmaster.errors import InputError, first_line
from loadmaster.models.files import UnreachableError, fetch
from loadmaster.models.source import ModelSource


def read_tokenizer(source: ModelSource, adapter: str | None = None) -> Any:
    """An adapter's own tokenizer comes first, since it has the template that the adapter was trained with."""
    with contextlib.suppress(UnreachableError):
        if adapter and fetch(adapter, "tokenizer_config.json"):
            source = replace(source, name=adapter)
    fix = "save the model's tokenizer beside it, with tokenizer.save_pretrained."
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.name, trust_remote_code=source.trust_remote_code)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"the tokenizer of {source.name} cannot be read: {first_line(error)}", fix) from None
    # Without its files, a tokenizer is built with little but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(f"{source.name} has no tokenizer files.", fix)
    return tokenizer


def rough_tokenizer() -> Any:
    """For lengths alone, when there is only a config: a token is four ASCII characters, or two others."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "piece": 1}, unk_token="piece"))
    pieces = tokenizers.Regex(r"[\x00-\x7f]{1,4}|[^\x00-\x7f].?")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(pieces, "isolated")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
