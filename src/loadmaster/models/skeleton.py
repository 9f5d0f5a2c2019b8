"""A model from its config alone: on the meta device or as a tiny random copy, and its blocks."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn

from loadmaster.config.errors import InputError, LoadmasterError, first_line
from loadmaster.config.fallback import raise_unless_refusal
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.models.compat import loads_untied


def find_stacks(model: nn.Module, prefix: str = "") -> dict[str, nn.ModuleList]:
    """Find the outermost module lists, by name. Lists of bare layers hold no blocks."""
    stacks: dict[str, nn.ModuleList] = {}
    for name, child in model.named_children():
        if not isinstance(child, nn.ModuleList):
            stacks |= find_stacks(child, f"{prefix}{name}.")
        elif any(next(block.children(), None) is not None for block in child):
            stacks[prefix + name] = child
    return stacks


def find_blocks(model: nn.Module) -> list[nn.Module]:
    return [block for stack in find_stacks(model).values() for block in stack]


def build_on_meta(source: ModelSource, dtype: torch.dtype, media: bool = False, **options: Any) -> Any:
    """Build the whole model on the meta device, as the class that writes text."""
    return instantiate_on_meta(source, source.auto_class(media), dtype, **options)


def instantiate_on_meta(source: ModelSource, auto_class: Any, dtype: torch.dtype, **options: Any) -> Any:
    try:
        with torch.device("meta"):
            model = auto_class.from_config(
                copy.deepcopy(source.config), dtype=dtype, trust_remote_code=source.trust_remote_code, **options
            )
    except Exception as error:  # A config that parses can still describe no model.
        raise_unless_refusal(error)
        raise InputError(
            f"the config.json of {source.name} describes no model that can be built: {first_line(error)}",
            "mend the file.",
        ) from None
    if loads_untied(model.config):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    return model


_MAX_PARAMETERS = 100_000_000
_VOCABULARY = 256
_WIDTHS = (
    "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim lru_width mamba_d_ssm "
    "attention_hidden_size input_embedding_size output_embedding_size"
)
_HEAD_WIDTHS = (
    "head_dim d_kv kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim global_head_dim linear_key_head_dim "
    "linear_value_head_dim"
)
_HEADS = (
    "num_attention_heads num_key_value_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_kv_heads num_encoder_attention_heads num_decoder_attention_heads linear_num_key_heads linear_num_value_heads"
)
_INNER = (
    "intermediate_size ffn_dim d_ff dff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
    "dense_intermediate_size kv_lora_rank q_lora_rank state_size mamba_d_state ssm_state_size mamba_chunk_size "
    "chunk_size hidden_size_per_layer_input"
)
_VOCABULARIES = "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size vocab_size_per_layer_input"
_RANDOM = ("dropout", "pdrop", "layerdrop", "jitter", "noise")


class TinyModelError(LoadmasterError):
    """The architecture ties its sizes together in a way that is not known here."""


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Leave the caller's random state and logs as they were, and turn gradients on whatever its mode."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def build_tiny_model(source: ModelSource, auto_class: Any, device: torch.device) -> Any:
    """Build a narrow random copy in fp32, with nothing random in its forward pass. Call it in `isolated`."""
    failure = ""
    # Some rotary settings list a number for each of a head's dimensions, and only the second way keeps those.
    for head_width in (16, None):
        try:
            config = type(source.config).from_dict(_narrowed(source.config.to_dict(), head_width))
            model = _build(auto_class, config, source.trust_remote_code, device)
            model.name_or_path = source.name
            return model
        except Exception as error:  # Each architecture refuses sizes in its own way.
            raise_unless_refusal(error)
            failure = first_line(error)
    raise TinyModelError(f"a small copy of it cannot be built ({failure})", "choose another layout.")


def _narrowed(settings: dict[str, Any], head_width: int | None) -> dict[str, Any]:
    def first(names: str) -> int | None:
        return next((settings[name] for name in names.split() if isinstance(settings.get(name), int)), None)

    heads = min(first(_HEADS) or 2, 2)
    width = heads * (head_width or (first(_WIDTHS) or 32) // (first(_HEADS) or 2))
    sizes = {_WIDTHS: width, _HEADS: heads, _INNER: 16, _VOCABULARIES: _VOCABULARY}
    sizes |= {_HEAD_WIDTHS: head_width, "rotary_dim": head_width // 2} if head_width else {}
    limits = {name: size for names, size in sizes.items() for name in names.split()}

    def narrow(name: str, value: Any) -> Any:
        if isinstance(value, dict) and name.endswith("config"):
            return _narrowed(value, head_width)
        if name in limits and isinstance(value, list):
            return [narrow(name, each) for each in value]
        if name in limits and isinstance(value, int | float):
            return min(value, limits[name])
        if name.endswith(("_token_id", "_token_index")) and value is not None:
            return 0 if name == "pad_token_id" else 1
        return 0.0 if isinstance(value, float) and any(word in name for word in _RANDOM) else value

    return {name: narrow(str(name), value) for name, value in settings.items() if name != "quantization_config"}


def _build(auto_class: Any, config: Any, trust_remote_code: bool, device: torch.device) -> Any:
    def build() -> Any:
        return auto_class.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)

    with torch.device("meta"):
        if (count := build().num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it would still have {count:,} weights")
    torch.default_generator.manual_seed(0)
    model = build()
    with torch.no_grad():
        for weight in model.parameters():  # A gate that starts at zero would hide the path behind it.
            weight.add_(torch.randn_like(weight), alpha=0.02)
        model.to(device)
        if model.main_input_name == "input_ids":
            ids = torch.arange(8, 14, device=device)[None]
            if not hasattr(model(input_ids=ids, labels=ids, use_cache=False), "logits"):
                raise ValueError("it gives no logits")
    return model.train()
