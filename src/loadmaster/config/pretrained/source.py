"""A model's config, and what follows from it."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from loadmaster.config.errors import InputError, excerpt, first_line, suggestion
from loadmaster.config.pretrained.hub import UnreachableError, fetch, fetch_config, locate, read_json

GENERATION_CONFIG = "generation_config.json"
_LONGEST_DEFAULT = 2048
_USUAL_ENCODER_DECODER_LENGTH = 512
_LAYERS = r"(?!max_)(\w+_)?(layers(_per_\w+)?|n_layer|num_layer|blocks|depths?|block_sizes)"
_EXPERTS = r"(\w+_)?(experts(_per_tok)?|num_expert|expert_num)"
_MAX_EXPERTS_IN_ALL = 2**19
# The largest value of a config's sizes, by their names. The first that matches holds.
_MAX_SIZES = {
    _LAYERS: 512,
    _EXPERTS: 2**14,
    r"(\w+_)?(heads|n_head|groups)": 2**12,
    r"(\w+_)?(hidden_size|d_model|n_embd|embed_dim|head_dim|d_kv|num_labels)": 2**17,
    r"(\w+_)?(vocab_size|intermediate_size|ffn_dim|d_ff|n_inner)": 2**22,
    r"(\w+_)?(num|n|d|size|dim|width|rank|positions?|window|kernel|channels)(_\w+)?": 2**31,
}


@dataclass(frozen=True)
class ModelSource:
    name: str  # A hub id or an absolute path.
    config: Any
    trust_remote_code: bool = False

    @property
    def encoder_decoder(self) -> bool:
        return bool(self.config.is_encoder_decoder)

    @property
    def vocabulary(self) -> int | None:
        """The number of ids that have an embedding. None if the config does not say."""
        sizes = (getattr(self._text_config, name, None) for name in ("vocab_size", "decoder_vocab_size"))
        return max(filter(None, sizes), default=None)

    @property
    def default_max_length(self) -> int:
        usual = _USUAL_ENCODER_DECODER_LENGTH if self.encoder_decoder else _LONGEST_DEFAULT
        return min(self.context_length or usual, _LONGEST_DEFAULT)

    @property
    def position_limit(self) -> int | None:
        """The length past which the model cannot run. Rotary and relative positions have none."""
        return None if getattr(self._text_config, "rope_parameters", None) else self.context_length

    @property
    def quantization(self) -> dict[str, Any]:
        """How the weights are stored quantized, if they are. A model with towers may say so in its text config."""
        found = (getattr(each, "quantization_config", None) for each in (self.config, self._text_config))
        return next(filter(None, found), {})

    @property
    def beams(self) -> int:
        return self.generation_settings.get("num_beams") or 1

    @property
    def generation_settings(self) -> dict[str, Any]:
        with contextlib.suppress(UnreachableError):
            if path := fetch(self.name, GENERATION_CONFIG):
                return read_json(path)
        return {}

    @property
    def media_kinds(self) -> tuple[str, ...]:
        """What it takes beside text, of "image" and "audio"."""
        kind, has_audio = self.config.model_type, getattr(self.config, "audio_config", None)
        takes = {
            "image": kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
            "audio": kind in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
            or (kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and has_audio),
        }
        return tuple(name for name, taken in takes.items() if taken)

    @property
    def takes_text_alone(self) -> bool:
        return _auto_class(self.config, media=False) is not None

    def past_its_context(self, max_length: int | None) -> str | None:
        """Word a warning, if that length is more than the model was made for."""
        if not (max_length and self.context_length and max_length > self.context_length):
            return None
        return f"--max-length {max_length} is past the {self.context_length:,} positions that the model was made for."

    def auto_class(self, media: bool = False) -> Any:
        """Return the class that trains this model on text, or with `media` on its images or audio too."""
        found = _auto_class(self.config, media)
        if found is None:
            wanted = "writes text" if media else "writes text from text alone"
            raise InputError(
                f"{self.name} is a {self.config.model_type} model, which is not a causal or an encoder-decoder "
                f"model that {wanted}.",
                "give a model such as Llama, Qwen, T5 or NLLB.",
            )
        return found

    @property
    def context_length(self) -> int | None:
        """The most tokens that the model was made for, if its config says."""
        sizes = (getattr(self._text_config, name, None) for name in ("max_position_embeddings", "max_target_positions"))
        return next((size for size in sizes if size and size > 0), None)

    @property
    def _text_config(self) -> Any:
        return self.config.get_text_config(decoder=True) if self.config.sub_configs else self.config


def _auto_class(config: Any, media: bool) -> Any:
    kind, remote = config.model_type, getattr(config, "auto_map", None) or {}
    if media and kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    if media and kind in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and not config.is_encoder_decoder:
        return transformers.AutoModelForMultimodalLM
    if config.is_encoder_decoder:
        if kind in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES or "AutoModelForSeq2SeqLM" in remote:
            return transformers.AutoModelForSeq2SeqLM
        speech = media and kind in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
        return transformers.AutoModelForSpeechSeq2Seq if speech else None
    # BERT and its kin have a causal class too, but it sees the future unless is_decoder is set.
    masked = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in remote
    return transformers.AutoModelForCausalLM if causal and not masked else None


def open_source(model: str, trust_remote_code: bool = False) -> ModelSource:
    name = locate(model)
    settings = read_json(fetch_config(name))
    _check_known(name, settings, trust_remote_code)
    _check_sizes(name, settings)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each architecture validates its config with errors of its own.
        reason = " ".join(str(error).split())[:300] or first_line(error)
        raise InputError(f"the config.json of {name} cannot be used: {reason}", "mend the file.") from None
    return ModelSource(name, config, trust_remote_code)


def _check_sizes(name: str, settings: dict[str, Any], prefix: str = "") -> None:
    """Refuse sizes that no model has, before transformers builds a list or a module for each layer."""
    largest: dict[str, float] = {_LAYERS: 1, _EXPERTS: 1}
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_sizes(name, value, f"{prefix}{key}.")
        elif kind := next((names for names in _MAX_SIZES if re.fullmatch(names, key)), None):
            numbers = value if isinstance(value, list) else [value]
            size = max((each for each in numbers if isinstance(each, int | float)), default=0)
            if size > _MAX_SIZES[kind]:
                raise InputError(
                    f"the config.json of {name} sets {prefix}{key} to {excerpt(size)}; "
                    f"the limit is {_MAX_SIZES[kind]:,}.",
                    "mend the file.",
                )
            if size < 1 and not prefix and key in {"hidden_size", "vocab_size"} and isinstance(value, int):
                raise InputError(f"the config.json of {name} sets {key} to {value}; the least is 1.", "mend the file.")
            largest[kind] = max(largest.get(kind, 1), size)
    if largest[_LAYERS] * largest[_EXPERTS] > _MAX_EXPERTS_IN_ALL:
        raise InputError(
            f"the config.json of {name} has {largest[_LAYERS]:,} layers of {largest[_EXPERTS]:,} experts; "
            f"the limit is {_MAX_EXPERTS_IN_ALL:,} experts in all.",
            "mend the file.",
        )


def _check_known(name: str, settings: dict[str, Any], trust_remote_code: bool) -> None:
    kind = settings.get("model_type")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return
    if "auto_map" not in settings:
        raise InputError(
            f"{name} has the model_type {kind!r}, which transformers {transformers.__version__} does not know."
            + suggestion(str(kind), transformers.CONFIG_MAPPING.keys()),
            "upgrade transformers, or mend the model_type in config.json.",
        )
    if not trust_remote_code:
        raise InputError(
            f"{name} is a {kind} model, which needs code from its own repository.",
            "read that code, and if you trust it add --trust-remote-code.",
        )
