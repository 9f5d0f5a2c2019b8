"""Exact attention for a packed row: the model's own attention and mask, one document at a time.

No token sees another document, and no tokens × tokens mask is built for the row. Where that attention is
plainly causal, it runs with the kernels in `attention.py`.
"""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from loadmaster.config.fallback import ShortcutError
from loadmaster.kernels.attention import AttentionKernel, Documents, attend_ungrouped, attend_varlen, flash_takes
from loadmaster.kernels.compat import attention_name, eager_attention, set_attention

# transformers gives meaning to "sdpa" and "flash" within a name.
_PER_DOCUMENT = {"sdpa": "loadmaster_fused_documents", "eager": "loadmaster_plain_documents"}
_documents: ContextVar[tuple[int, ...]] = ContextVar("documents")


@dataclass(frozen=True)
class _DocumentMasks(Documents):
    """Passes through the model in place of a mask, so a recomputed block still has it."""

    masks: list[Tensor | None]


@contextlib.contextmanager
def documents_of(lengths: tuple[int, ...]) -> Iterator[None]:
    """The lengths of the documents in the row that the model is about to see."""
    token = _documents.set(lengths)
    try:
        yield
    finally:
        _documents.reset(token)


def attend_per_document(config: Any, kernel: AttentionKernel = "stock") -> None:
    """Switch a model to packed rows. Raises ShortcutError if its attention is of another kind."""
    stock = attention_name(config)
    if stock.startswith(tuple(_PER_DOCUMENT.values())):
        return
    if stock not in _PER_DOCUMENT:
        raise ShortcutError(f"its attention is {stock}")
    kernel = kernel if stock == "sdpa" else "stock"
    name = f"{_PER_DOCUMENT[stock]}_{kernel}"
    AttentionInterface.register(name, functools.partial(_attend, stock, kernel))
    AttentionMaskInterface.register(name, functools.partial(_masks, stock))
    set_attention(config, name)


def _masks(stock: str, **row: Any) -> _DocumentMasks:
    build, lengths = AttentionMaskInterface()[stock], _documents.get()
    by_length = {
        length: build(**row | {"q_length": length, "kv_length": length, "attention_mask": None})
        for length in set(lengths)
    }
    return _DocumentMasks(lengths, [by_length[length] for length in lengths])


def _attend(
    stock: str,
    kernel: AttentionKernel,
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _DocumentMasks | Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _DocumentMasks):
        raise ShortcutError("it builds its own attention mask")
    if kernel != "stock" and _is_plainly_causal(layer, attention_mask, options):
        outputs = _attend_causally(kernel, (query, key, value), attention_mask, options)
        if outputs is not None:
            return outputs, None
    masks = (mask if mask is None else mask.to(query.device) for mask in attention_mask.masks)
    attend = eager_attention(layer) if stock == "eager" else AttentionInterface()[stock]
    pieces = (tensor.split(attention_mask.lengths, dim=2) for tensor in (query, key, value))  # [1, heads, tokens, d]
    parts = [attend(layer, *each, **options)[0] for each in zip(*pieces, masks, strict=True)]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0], None  # [1, tokens, heads, d]


def _attend_causally(
    kernel: AttentionKernel, states: tuple[Tensor, ...], row: Documents, options: dict[str, Any]
) -> Tensor | None:
    """None for what the kernel does not take. Autocast knows none of them, so its cast is made here."""
    kind, scale, dropout = states[0].device.type, options.get("scaling"), options.get("dropout", 0.0)
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states[0].dtype
    widths = states[1].shape[-1], states[2].shape[-1]
    if kernel == "varlen" and (dropout or dtype == torch.float32 or not flash_takes(*widths)):
        return None
    query, key, value = (each.to(dtype) for each in states)
    if kernel == "ungrouped":
        return attend_ungrouped(query, key, value, row, scale, dropout)
    return attend_varlen(query, key, value, row, scale)


def _is_plainly_causal(layer: torch.nn.Module, row: _DocumentMasks, options: dict[str, Any]) -> bool:
    """As transformers' sdpa decides it. A sliding window has a mask only where a document is longer."""
    causal = getattr(layer, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    unbiased = all(options.get(name) is None for name in ("position_bias", "softcap"))
    return bool(causal) and unbiased and all(mask is None for mask in row.masks)


@contextlib.contextmanager
def padding_known(padded: bool) -> Iterator[None]:
    """Decide the masks of right-padded rows on the host. transformers would read the padding back from the GPU."""
    stock = AttentionMaskInterface()["sdpa"]

    def build(**row: Any) -> Any:
        if row.get("attention_mask") is None:
            return stock(**row)
        # Under a causal mask no real token sees the padding after it.
        if not padded or row.get("allow_is_causal_skip", True):
            return stock(**row | {"attention_mask": None})
        return stock(**row | {"allow_is_bidirectional_skip": False})

    AttentionMaskInterface.register("sdpa", build)
    try:
        yield
    finally:
        AttentionMaskInterface.register("sdpa", stock)
