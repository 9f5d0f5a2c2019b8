"""Kernels for plain causal attention within each document of a packed row.

Queries, keys and values are [1, heads, tokens, width]; the result is [1, tokens, heads, width].
"""

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from loadmaster.config.devices import AMPERE
from loadmaster.kernels.checks import require_same, sample
from loadmaster.kernels.compat import head_shape, varlen_flash_attention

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
        """Where each document starts, and the last ends. A copy from pinned memory does not wait for the device."""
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
    """torch prefers it on Hopper, but it builds a kernel for each new shape, and nearly every micro-batch has one."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def flash_takes(key_width: int, value_width: int) -> bool:
    """Between 192 and 256, its backward pass needs more shared memory than consumer GPUs have."""
    return key_width == value_width and key_width % 8 == 0 and (key_width <= 192 or key_width == 256)


def attend_varlen(query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None) -> Tensor:
    """One call for the row."""
    lengths = documents.lengths
    states = _by_token(query, key, value)
    if len(set(lengths)) == 1 and lengths[0] % _ROUND_LENGTH == 0:
        return _attend_batch(states, len(lengths), scale)[None]
    return varlen_flash_attention(*states, offsets=documents.offsets(query.device), longest=max(lengths), scale=scale)[
        None
    ]


def _by_token(*states: Tensor) -> list[Tensor]:
    """[tokens, heads, width]. That is how projections leave them, so nothing is copied."""
    return [each.squeeze(0).transpose(0, 1).contiguous() for each in states]


def _attend_batch(states: list[Tensor], count: int, scale: float | None) -> Tensor:
    """Documents that were all cut to one round length. Their shapes recur, so torch may choose cuDNN."""
    query, key, value = (each.unflatten(0, (count, -1)).transpose(1, 2) for each in states)
    with sdpa_kernel(_ALL_BACKENDS):
        outputs = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return outputs.transpose(1, 2).flatten(0, 1)


def attend_ungrouped(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None, dropout: float = 0.0
) -> Tensor:
    """Without flash attention, torch gives grouped heads to a kernel that keeps tokens × tokens weights."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(group, dim=1) for each in (key, value))
    pieces = zip(*(each.split(documents.lengths, dim=2) for each in (query, key, value)), strict=True)
    outputs = [
        scaled_dot_product_attention(queries, keys, values, None, dropout, is_causal=True, scale=scale).transpose(1, 2)
        for queries, keys, values in pieces
    ]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()


def check_attention(kernel: AttentionKernel, config: Any, dtype: torch.dtype, device: torch.device) -> None:
    """With heads like the model's, against softmax written out in fp32. One document is longer than a kernel's tile."""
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
