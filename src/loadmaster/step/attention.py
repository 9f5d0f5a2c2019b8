"""Exact attention for a packed row: the model's own attention and mask, one document at a time.

No token sees another document, and no tokens × tokens mask is built for the row.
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

from loadmaster.step.compat import attention_name, eager_attention, set_attention

_PER_DOCUMENT = {"sdpa": "loadmaster_fused_documents", "eager": "loadmaster_plain_documents"}
_documents: ContextVar[tuple[int, ...]] = ContextVar("documents")


@dataclass(frozen=True)
class _DocumentMasks:
    """Passes through the model in place of a mask, so a recomputed block still has it."""

    lengths: tuple[int, ...]
    masks: list[Tensor | None]


@contextlib.contextmanager
def documents_of(lengths: tuple[int, ...]) -> Iterator[None]:
    """The lengths of the documents in the row that the model is about to see."""
    token = _documents.set(lengths)
    try:
        yield
    finally:
        _documents.reset(token)


def attend_per_document(config: Any) -> None:
    """Switch a model to packed rows. Raises KeyError if its attention is of another kind."""
    stock = attention_name(config)
    if stock in _PER_DOCUMENT.values():
        return
    name = _PER_DOCUMENT[stock]
    AttentionInterface.register(name, functools.partial(_attend, stock))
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
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _DocumentMasks,
    **options: Any,
) -> tuple[Tensor, None]:
    attend = eager_attention(layer) if stock == "eager" else AttentionInterface()[stock]
    pieces = (tensor.split(attention_mask.lengths, dim=2) for tensor in (query, key, value))  # [1, heads, tokens, d]
    outputs = [attend(layer, *each, **options)[0] for each in zip(*pieces, attention_mask.masks, strict=True)]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0], None  # [1, tokens, heads, d]
