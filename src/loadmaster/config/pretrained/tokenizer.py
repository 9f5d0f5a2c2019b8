"""A model's tokenizer, and its processor of images or audio."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import tokenizers
import transformers
from transformers.integrations.mistral import convert_tekken_tokenizer

from loadmaster.config.errors import InputError, first_line
from loadmaster.config.job import Job
from loadmaster.config.pretrained.hub import UnreachableError, fetch, hub_address
from loadmaster.config.pretrained.source import ModelSource

ROUGH = "a rough tokenizer"
# For each kind of input: the extra, and the modules that it brings.
_EXTRAS = {"image": ("vision", ("PIL",)), "audio": ("speech", ("soundfile", "soxr", "jiwer"))}
# Where mistral-common is installed, transformers prefers its tokenizer, which has no template, offsets or added tokens.
_WITHOUT_MISTRAL_COMMON = {"mistral_format": False}


class NoTokenizerError(InputError):
    """The model's tokenizer is missing or cannot be read."""


def read_tokenizer(source: ModelSource, job: Job | None = None) -> Any:
    """Read the tokenizer that the job trains with: the stored one, with the tokens of --add-tokens."""
    tokenizer = read_stored_tokenizer(source, job)
    add_tokens(tokenizer, job.add_tokens if job else None)
    return tokenizer


def read_stored_tokenizer(source: ModelSource, job: Job | None) -> Any:
    """Read the saved tokenizer. An adapter's own comes first, since it has the template that it was trained with."""
    adapter = job and job.adapter
    with contextlib.suppress(UnreachableError):
        if adapter and fetch(adapter, "tokenizer_config.json"):
            source = replace(source, name=adapter)
    fix = "save the model's tokenizer beside it, with tokenizer.save_pretrained."
    try:
        tokenizer = _load(transformers.AutoTokenizer, source.name, source.trust_remote_code)
        with contextlib.suppress(UnreachableError):
            # Alone, Mistral's own file is read without its special tokens or a template.
            if tokenizer.eos_token is None and (tekken := fetch(source.name, "tekken.json")):
                tokenizer = convert_tekken_tokenizer(str(tekken))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise NoTokenizerError(f"the tokenizer of {source.name} cannot be read: {first_line(error)}", fix) from None
    # Without its files, a tokenizer is built with little but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise NoTokenizerError(f"{source.name} has no tokenizer files.", fix)
    return tokenizer


def add_tokens(tokenizer: Any, tokens: Sequence[str] | None) -> dict[int, list[int]]:
    """Make each of `tokens` one id. Return, for each id that is new, the ids that spelt its text before."""
    if not tokens:
        return {}
    known, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    pieces = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens if token not in added}
    # Adding an ordinary piece again would cut it out of every word that contains it.
    missing = [token for token, ids in pieces.items() if ids != [known.get(token)]]
    tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in missing])
    for token in missing:
        if (decoded := tokenizer.decode([tokenizer.convert_tokens_to_ids(token)])).strip() != token.strip():
            raise InputError(
                f"--add-tokens names {token!r}, but this tokenizer would write that token as {decoded!r}.",
                "leave it out, or spell it in ASCII.",
            )
    return {tokenizer.convert_tokens_to_ids(token): pieces[token] for token in missing if token not in known}


def require_decoders(kind: str) -> None:
    extra, modules = _EXTRAS[kind]
    if missing := [name for name in modules if find_spec(name) is None]:
        raise InputError(
            f"training on {kind} needs {' and '.join(missing)}, which this environment lacks.",
            f'pip install "loadmaster[{extra}]"',
        )


def read_processor(source: ModelSource, adapter: str | None = None, tokens: Sequence[str] | None = None) -> Any:
    """Read the processor. An adapter's own comes first. `tokens` are those of --add-tokens."""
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
    tokenizer: Any = processor.tokenizer
    tokenizer.init_kwargs.pop("mistral_format", None)  # Else it would be saved as one of the tokenizer's settings.
    add_tokens(tokenizer, tokens)
    return processor


def load_processor(name: str, trust_remote_code: bool) -> Any:
    return _load(transformers.AutoProcessor, name, trust_remote_code)


def _load(auto_class: Any, name: str, trust_remote_code: bool) -> Any:
    name, commit = hub_address(name)
    pinned = {"revision": commit} if commit else {}
    return auto_class.from_pretrained(name, trust_remote_code=trust_remote_code, **pinned, **_WITHOUT_MISTRAL_COMMON)


def rough_tokenizer() -> Any:
    """Make a tokenizer for lengths alone, when there is only a config: a token is 4 ASCII characters, or 2 others."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "piece": 1}, unk_token="piece"))
    pieces = tokenizers.Regex(r"[\x00-\x7f]{1,4}|[^\x00-\x7f].?")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(pieces, "isolated")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", name_or_path=ROUGH)
