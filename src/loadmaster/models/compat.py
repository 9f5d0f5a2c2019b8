"""Every private name and version workaround that this package relies on. tests/models guards them."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


def unquantized_modules(model: Any, named: list[str] | None = None) -> list[str]:
    """The names that transformers leaves out when it quantizes."""
    from transformers.quantizers.base import HfQuantizer

    return HfQuantizer.get_modules_to_not_convert(model, named, model._keep_in_fp32_modules)


def kept_in_fp32(model: Any, dtype: Any) -> list[str]:
    """Patterns of the weights that transformers loads in fp32 all the same."""
    return list(model._get_dtype_plan(dtype))


def overflows_in_fp16(auto_class: Any, config: Any) -> bool:
    """Whether the architecture names weights that fp16 cannot hold. Autocast would still use them in fp16."""
    known = auto_class._model_mapping
    return type(config) in known and bool(known[type(config)]._keep_in_fp32_modules)


def loads_untied(config: Any) -> bool:
    """A T5 config always says tied, but checkpoints that do not scale the head's input bring their own head."""
    return getattr(config, "scale_decoder_outputs", True) is False


def refused_by_peft(config: Any) -> list[str] | None:
    """Mamba's fused kernel reads these weights directly, so an adapter on them would do nothing."""
    return ["out_proj"] if config.model_type in {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"} else None


@contextlib.contextmanager
def peft_without_bitsandbytes() -> Iterator[None]:
    """peft imports bitsandbytes to wrap any layer, and that import starts CUDA."""
    from peft.tuners.lora import model

    with mock.patch.multiple(model, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False):
        yield
