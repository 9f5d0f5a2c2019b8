"""Every private name and version workaround that this package relies on. tests/models guards them."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import nn

# Trained in bf16 to activations beyond fp16's range, though transformers keeps none of their weights in fp32.
_OVERFLOWING_FAMILIES = {"gemma2", "gemma3", "gemma3n", "gemma4", "glm4", "gpt_oss", "plamo2"}
_MAMBA_FAMILIES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def unquantized_modules(model: Any, named: list[str] | None = None) -> list[str]:
    """Return the names that transformers leaves out when it quantizes."""
    from transformers.quantizers.base import HfQuantizer

    return HfQuantizer.get_modules_to_not_convert(model, named, model._keep_in_fp32_modules)


def kept_in_fp32(model: Any, dtype: Any) -> list[str]:
    """Return the patterns of the weights that transformers loads in fp32 all the same."""
    return list(model._get_dtype_plan(dtype))


def overflows_in_fp16(auto_class: Any, config: Any) -> bool:
    """Say whether the model, or one nested in it, is known to overflow or names weights that fp16 cannot hold.

    Autocast would still use such weights in fp16.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, PreTrainedConfig

    mappings = (auto_class._model_mapping, MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING)
    nested = (getattr(config, name, None) for name in config.sub_configs)
    return (
        config.model_type.removesuffix("_text") in _OVERFLOWING_FAMILIES
        or any(type(config) in known and known[type(config)]._keep_in_fp32_modules for known in mappings)
        or any(overflows_in_fp16(auto_class, each) for each in nested if isinstance(each, PreTrainedConfig))
    )


@contextlib.contextmanager
def reading_checkpoint_through(view: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    """Make `from_pretrained` load `view(tensors)` in place of the checkpoint's unread tensors, one at a time."""
    from transformers import modeling_utils

    stock = modeling_utils.convert_and_load_state_dict_in_model

    def load(*, state_dict: dict[str, Any], **options: Any) -> Any:
        return stock(state_dict=view(state_dict), **options)

    with (
        mock.patch.object(modeling_utils, "convert_and_load_state_dict_in_model", load),
        mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield


def loads_untied(config: Any) -> bool:
    """Say whether a checkpoint brings its own head. T5's do if they do not scale its input, though they say tied."""
    return getattr(config, "scale_decoder_outputs", True) is False


def resize_keeping_ties(model: Any, size: int) -> None:
    """Resize the embeddings without tying what the config says is tied, which would replace a checkpoint's own head."""
    head = model.get_output_embeddings()
    apart = head is not None and head.weight is not model.get_input_embeddings().weight
    with mock.patch.object(model, "tie_weights") if apart else contextlib.nullcontext():
        model.resize_token_embeddings(size, mean_resizing=False)  # Its mean would take two fp32 copies of each matrix.


def all_linear(model: Any, config: Any) -> set[str]:
    """Return the modules that peft means by a config's "all-linear"."""
    from peft.tuners.tuners_utils import _maybe_include_all_linear_layers

    return set(_maybe_include_all_linear_layers(config, model).target_modules)


def misread_by_peft(config: Any) -> tuple[str, str] | None:
    """Name a part of an adapter's keys that peft would not find again, with the checkpoint's spelling, which it does.

    transformers renames Laguna's "shared_expert." by a regular expression, which also matches the new name.
    """
    return (".shared_experts.", ".shared_expert.") if config.model_type == "laguna" else None


def refused_by_peft(model: Any) -> list[str] | None:
    """Return the linear layers that cannot take an adapter.

    Mamba's fused kernel reads `out_proj` directly, so one would do nothing. A router that extends Linear, as
    Llama 4's does, answers with a tuple.
    """
    routers = (
        name for name, each in model.named_modules() if isinstance(each, nn.Linear) and "Router" in type(each).__name__
    )
    fused = ["out_proj"] if model.config.model_type in _MAMBA_FAMILIES else []
    return [*fused, *sorted({name.rpartition(".")[2] for name in routers})] or None


@contextlib.contextmanager
def peft_without_bitsandbytes() -> Iterator[None]:
    """Keep peft from importing bitsandbytes, which it does to wrap any layer. That import starts CUDA."""
    from peft.tuners.lora import model

    with mock.patch.multiple(model, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False):
        yield
