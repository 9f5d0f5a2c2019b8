"""A model's tokenizer, and its processor of images or audio."""

import contextlib
import re
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import tokenizers
import transformers

from loadmaster.errors import InputError, first_line
from loadmaster.job import Job
from loadmaster.models.files import UnreachableError, fetch
from loadmaster.models.source import ModelSource

ROUGH = "a rough tokenizer"
# For each kind of input: the extra, and the modules that it brings.
_EXTRAS = {"image": ("vision", ("PIL",)), "audio": ("speech", ("soundfile", "soxr", "jiwer"))}


def read_tokenizer(source: ModelSource, job: Job | None = None) -> Any:
    """An adapter's own tokenizer comes first, since it has the template that the adapter was trained with."""
    adapter = job and job.adapter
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


def require_decoders(kind: str) -> None:
    extra, modules = _EXTRAS[kind]
    if missing := [name for name in modules if find_spec(name) is None]:
        raise InputError(
            f"training on {kind} needs {' and '.join(missing)}, which this environment lacks.",
            f'pip install "loadmaster[{extra}]"',
        )


def read_processor(source: ModelSource, adapter: str | None = None) -> Any:
    """An adapter's own comes first, as with the tokenizer."""
    require_decoders(source.media_kinds[0])
    with contextlib.suppress(UnreachableError):
        if adapter and fetch(adapter, "processor_config.json"):
            source = replace(source, name=adapter)
    fix = "save the model's processor beside it, with processor.save_pretrained."
    try:
        processor = load_processor(source.name, source.trust_remote_code)
    except Exception as error:  # Its parts raise errors of their own.
        reason = " ".join(str(error).split())
        if needed := re.search(r"torchvision|torchaudio|num2words|timm|librosa", reason, re.IGNORECASE):
            fix = f"pip install {needed[0].lower()}"
        raise InputError(f"the processor of {source.name} cannot be loaded: {reason[:200]}", fix) from None
    if not isinstance(processor, transformers.ProcessorMixin):
        raise InputError(f"{source.name} has no processor for its {source.media_kinds[0]}.", fix)
    return processor


def load_processor(name: str, trust_remote_code: bool) -> Any:
    return transformers.AutoProcessor.from_pretrained(name, trust_remote_code=trust_remote_code)


def rough_tokenizer() -> Any:
    """For lengths alone, when there is only a config: a token is four ASCII characters, or two others."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "piece": 1}, unk_token="piece"))
    pieces = tokenizers.Regex(r"[\x00-\x7f]{1,4}|[^\x00-\x7f].?")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(pieces, "isolated")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", name_or_path=ROUGH)
