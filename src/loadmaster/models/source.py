"""A model's config and tokenizer, and what follows from them."""

from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.models.auto import modeling_auto

from loadmaster.errors import InputError, first_line
from loadmaster.models.files import fetch_first, locate


@dataclass(frozen=True)
class ModelSource:
    name: str  # A hub id or an absolute path.
    config: Any
    tokenizer: Any

    @property
    def encoder_decoder(self) -> bool:
        return bool(self.config.is_encoder_decoder)

    @property
    def pad_id(self) -> int:
        """Any id serves, since padding is masked; the tokenizer is saved without a made-up pad token."""
        return self.tokenizer.pad_token_id or 0

    @property
    def vocabulary(self) -> int | None:
        """Ids from this one up have no embedding. None if the config does not say."""
        sizes = (getattr(self._text_config, name, None) for name in ("vocab_size", "decoder_vocab_size"))
        return max(filter(None, sizes), default=None)

    @property
    def trained_length(self) -> int:
        """The longest sequence that the model is meant for."""
        return getattr(self._text_config, "max_position_embeddings", None) or self.tokenizer.model_max_length

    @property
    def position_limit(self) -> int | None:
        """The length past which the model cannot run. Rotary and relative positions have none."""
        if getattr(self._text_config, "rope_parameters", None):
            return None
        limit = getattr(self._text_config, "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def _text_config(self) -> Any:
        return self.config.get_text_config(decoder=True)


def auto_class(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def open_source(model: str) -> ModelSource:
    name = locate(model)
    config = _read_config(name)
    _check_architecture(name, config)
    return ModelSource(name, config, _read_tokenizer(name))


def _read_config(name: str) -> Any:
    found = fetch_first(name, ("config.json", "adapter_config.json"))
    if found is None:
        raise InputError(f"{name} has no config.json.", "give a model that was saved with save_pretrained.")
    if found.name != "config.json":
        raise InputError(f"{name} is an adapter, not a model.", f"give its base model, and --adapter {name}.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Each architecture validates its config with errors of its own.
        raise InputError(
            f"the config.json of {name} cannot be used: {first_line(error)}",
            "mend the file or upgrade transformers. Code from a model's repository is never run.",
        ) from None


def _check_architecture(name: str, config: Any) -> None:
    if config.is_encoder_decoder:
        generates = config.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    else:
        # BERT and its kin have a causal class too, but it sees the future unless is_decoder is set.
        masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        generates = causal and (not masked or getattr(config, "is_decoder", False))
    if not generates:
        raise InputError(
            f"{name} is a {config.model_type} model, which is neither a causal nor an encoder-decoder text model.",
            "give a model that generates text from text, such as Llama, Qwen, T5 or NLLB.",
        )


def _read_tokenizer(name: str) -> Any:
    fix = "save the model's tokenizer beside it, with tokenizer.save_pretrained."
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"the tokenizer of {name} cannot be read: {first_line(error)}", fix) from None
    # Without its files, a tokenizer is built with little but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise InputError(f"{name} has no tokenizer files.", fix)
    return tokenizer
