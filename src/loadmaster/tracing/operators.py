"""What an operator costs beyond its outputs: arithmetic, memory traffic and scratch space."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loadmaster.tracing.compat import Operator, schema


class Cost(NamedTuple):
    half_flops: float = 0.0  # Of matrix products.
    fp32_flops: float = 0.0
    moved_bytes: float = 0.0
    launches: float = 0.0
    scratch_bytes: int = 0  # Held only while it runs.


# Fused attention reaches about two thirds of a plain product's rate, so its operations count for more.
_ATTENTION_WEIGHT = 1.5
_FLASH_TILE_ROWS = 128
_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "lift_fresh"}
_LOOKUPS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}  # They read what they return.
_Rule = Callable[[tuple[Any, ...], list[Tensor]], float]


def _product(left: int) -> _Rule:
    return lambda args, outputs: 2 * outputs[0].numel() * args[left].shape[-1]


def _grouped_product(args: tuple[Any, ...], outputs: list[Tensor]) -> float:
    return 2 * args[0].numel() * args[1].shape[-1]


def _attention(first: int, causal: int, passes: float) -> _Rule:
    def flops(args: tuple[Any, ...], outputs: list[Tensor]) -> float:
        query, key = args[first : first + 2]
        share = 0.5 if len(args) > causal and args[causal] else 1.0
        return _ATTENTION_WEIGHT * passes * share * 4 * query.numel() * key.shape[-2]

    return flops


def _varlen_attention(first: int, documents: int, passes: float) -> _Rule:
    """Make the rule for attention that is causal within each document. Documents are given by their offsets."""

    def flops(args: tuple[Any, ...], outputs: list[Tensor]) -> float:
        pairs = sum(length**2 for length in args[documents].diff().tolist()) / 2
        return _ATTENTION_WEIGHT * passes * 4 * math.prod(args[first].shape[1:]) * pairs

    return flops


_FLOPS: dict[str, _Rule] = {
    **dict.fromkeys(("mm", "bmm", "_linear_pointwise"), _product(0)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm"), _product(1)),
    "_grouped_mm": _grouped_product,
    "convolution": lambda args, outputs: 2 * outputs[0].numel() * args[1].numel() / len(args[1]),
    "convolution_backward": lambda args, outputs: 4 * args[0].numel() * args[2].numel() / len(args[2]),
    "_flash_attention_forward": _varlen_attention(0, 3, 1),
    "_flash_attention_backward": _varlen_attention(1, 6, 2.5),
    "_scaled_dot_product_flash_attention": _attention(0, 4, 1),
    "_scaled_dot_product_flash_attention_backward": _attention(1, 11, 2.5),
    "_scaled_dot_product_efficient_attention": _attention(0, 6, 1),
    "_scaled_dot_product_efficient_attention_backward": _attention(1, 11, 2.5),
    "_scaled_dot_product_flash_attention_for_cpu": _attention(0, 4, 1),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention(1, 7, 2.5),
}


def _flash_backward_scratch(args: tuple[Any, ...], outputs: list[Tensor]) -> float:
    """Count an fp32 sum for the queries' gradient, and for grouped heads the keys' and values' before their sum."""
    query, key = args[1:3]
    return 4 * query.numel() + (2 * query.nbytes if key.shape[1] != query.shape[1] else 0)


def _varlen_backward_scratch(args: tuple[Any, ...], outputs: list[Tensor]) -> float:
    """Count flash attention's scratch, whose fp32 sum here has a spare tile of rows for each document."""
    spare_rows = _FLASH_TILE_ROWS * (len(args[6]) - 1)
    return _flash_backward_scratch(args, outputs) + 4 * spare_rows * math.prod(args[1].shape[1:])


_SCRATCH: dict[str, _Rule] = {
    "_flash_attention_backward": _varlen_backward_scratch,
    "_scaled_dot_product_flash_attention_backward": _flash_backward_scratch,
    "_scaled_dot_product_efficient_attention_backward": lambda args, outputs: 4 * args[1].numel(),
    "gemm_4bit": lambda args, outputs: math.prod(args[2]) * args[0].itemsize,  # The weight, dequantized.
    "_linear_pointwise": lambda args, outputs: 0 if args[0].is_contiguous() else args[0].nbytes,
}


@functools.cache
def _describe(operator: Operator) -> tuple[str, bool, bool]:
    name = operator.overloadpacket.__name__
    return name, operator.is_view or name in _FREE or operator.namespace == "profiler", schema(operator).is_mutable


def scratch_rule(operator: Operator) -> _Rule | None:
    return _SCRATCH.get(_describe(operator)[0])


def cost_of(operator: Operator, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]) -> Cost:
    name, free, in_place = _describe(operator)
    if free:
        return Cost()
    written = outputs or (args[0] if in_place and isinstance(args[0], list) else [])
    touched = [*written, *(written if name in _LOOKUPS else inputs)]
    moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in touched)
    flops = _FLOPS[name](args, outputs) if name in _FLOPS else 0
    scratch = int(_SCRATCH[name](args, outputs)) if name in _SCRATCH else 0
    in_fp32 = bool(flops) and inputs[0].dtype == torch.float32
    return Cost(0 if in_fp32 else flops, flops if in_fp32 else 0, moved, 1, scratch)
