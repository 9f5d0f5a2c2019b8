"""Exact attention for a packed row: no token sees another document, and no tokens × tokens mask is built.

The model's own attention and mask run one document at a time. Where that attention is plainly causal, a kernel takes
the whole row. Queries, keys and values are [1, heads, tokens, width]; the result is [1, tokens, heads, width].
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from loadmaster.config.devices import AMPERE
from loadmaster.config.fallback import ShortcutError
from loadmaster.kernels.checks import require_same, sample
from loadmaster.kernels.compat import attention_name, eager_attention, head_shape, set_attention, varlen_flash_attention

AttentionKernel = Literal["stock", "varlen", "ungrouped"]

_ALL_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
_ROUND_LENGTH = 1024


@dataclass(frozen=True)
class Documents:
    lengths: tuple[int, ...]
    _offsets: dict[torch.device, Tensor] = field(default_factory=dict, kw_only=True)

    def offsets(self, device: torch.device) -> Tensor:
        """Return the documents' bounds. A copy from pinned memory does not wait for the device."""
        if device not in self._offsets:
            starts = list(itertools.accumulate(self.lengths, initial=0))
            on_host = torch.tensor(starts, dtype=torch.int32, pin_memory=device.type == "cuda")
            self._offsets[device] = on_host.to(device, non_blocking=True)
        return self._offsets[device]


def attention_kernel(capability: float | None, compute: torch.dtype) -> AttentionKernel:
    """Choose the kernel for packed rows. `capability` is None on the CPU."""
    if capability is None:
        return "stock"
    return "varlen" if capability >= AMPERE and compute != torch.float32 else "ungrouped"


def avoid_cudnn_attention() -> None:
    """Turn off cuDNN's attention, torch's choice on Hopper: it builds a kernel for each micro-batch's new shape."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def flash_takes(key_width: int, value_width: int) -> bool:
    """Say whether flash attention takes these widths. Between 192 and 256, consumer GPUs lack the shared memory."""
    return key_width == value_width and key_width % 8 == 0 and (key_width <= 192 or key_width == 256)


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None) -> Tensor:
    """Attend over the whole row in one call."""
    lengths = documents.lengths
    states = _by_token(query, key, value)
    if len(set(lengths)) == 1 and lengths[0] % _ROUND_LENGTH == 0:
        return _attend_batch(states, len(lengths), scale)[None]
    offsets = documents.offsets(query.device)
    return varlen_flash_attention(*states, offsets=offsets, longest=max(lengths), scale=scale)[None]


def _by_token(*states: Tensor) -> list[Tensor]:
    """View as [tokens, heads, width]. That is how projections leave them, so nothing is copied."""
    return [each.squeeze(0).transpose(0, 1).contiguous() for each in states]


def _attend_batch(states: list[Tensor], count: int, scale: float | None) -> Tensor:
    """Attend over documents that were all cut to one round length. Their shapes recur, so torch may choose cuDNN."""
    query, key, value = (each.unflatten(0, (count, -1)).transpose(1, 2) for each in states)
    with sdpa_kernel(_ALL_BACKENDS):
        outputs = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return outputs.transpose(1, 2).flatten(0, 1)


def attend_ungrouped(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, dropout: float = 0.0
) -> Tensor:
    """Attend by document with key heads repeated. Without flash, grouped heads would keep tokens × tokens weights."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(group, dim=1) for each in (key, value))
    pieces = zip(*(each.split(documents.lengths, dim=2) for each in (query, key, value)), strict=True)
    outputs = [
        scaled_dot_product_attention(queries, keys, values, None, dropout, is_causal=True, scale=scale).transpose(1, 2)
        for queries, keys, values in pieces
    ]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()


def check_attention(kernel: AttentionKernel, config: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Check the kernel against fp32 softmax, with heads like the model's and one document longer than a tile."""
    heads, key_heads, width = head_shape(config)
    width = width if flash_takes(width, width) else 64
    scale = 0.7 * width**-0.5  # Not the default, so that one which is ignored shows.

    def check(lengths: tuple[int, ...], attend: Any) -> None:
        states = [
            sample(1, sum(lengths), count, width, dtype=dtype, device=device, seed=seed).transpose(1, 2)
            for seed, count in enumerate((heads, key_heads, key_heads))
        ]
        require_same(attend, lambda *each: _written_out(*each, lengths=lengths, scale=scale), states, dtype)

    def as_batch(*states: Tensor) -> Tensor:
        return _attend_batch(_by_token(*states), 2, scale)[None]

    uneven = Documents((3, 163, 18))
    attend: Any = {"varlen": attend_varlen, "ungrouped": attend_ungrouped}[kernel]
    check(uneven.lengths, lambda query, key, value: attend(query, key, value, uneven, scale))
    if kernel == "varlen":
        check((64, 64), as_batch)


def _written_out(*states: Tensor, lengths: tuple[int, ...], scale: float) -> Tensor:
    query, key, value = (each.float().repeat_interleave(states[0].shape[1] // each.shape[1], dim=1) for each in states)
    seen = torch.block_diag(*(torch.ones(length, length) for length in lengths)).tril().to(query.device)
    weights = (query @ key.mT * scale).masked_fill(seen == 0, -torch.inf).softmax(dim=-1)
    return (weights @ value).transpose(1, 2).to(states[0].dtype)


# transformers gives meaning to "sdpa" and "flash" within a name.
_PER_DOCUMENT = {"sdpa": "loadmaster_fused_documents", "eager": "loadmaster_plain_documents"}
_documents: ContextVar[tuple[int, ...]] = ContextVar("documents")


@dataclass(frozen=True)
class _DocumentMasks(Documents):
    """What passes through the model in place of a mask, so a recomputed block still has it."""

    masks: list[Tensor | None]


@contextlib.contextmanager
def documents_of(lengths: tuple[int, ...]) -> Iterator[None]:
    """Set the lengths of the documents in the row that the model is about to see."""
    token = _documents.set(lengths)
    try:
        yield
    finally:
        _documents.reset(token)


def attend_per_document(config: Any, kernel: AttentionKernel = "stock") -> None:
    """Switch a model to packed rows. Raise ShortcutError if its attention is of another kind."""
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
    """Run the kernel, or return None for what it does not take. Autocast does not know it, so the cast is here."""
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
    """Decide it as transformers' sdpa does. A sliding window has a mask only where a document is longer."""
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
