"""CUDA's arithmetic on the CPU, for the operators that the CPU lacks or runs very slowly."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from loadmaster.tracing.compat import Operator, cpu_attention, cpu_attention_backward

aten = torch.ops.aten

_HALVES = {torch.float16, torch.bfloat16}
_PRODUCTS = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.addmm_.default}


def run_like_cuda(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator with real arithmetic, as an `execute` for the ledger."""
    if operator in _PRODUCTS and len(dtypes := {each.dtype for each in args}) == 1 and dtypes <= _HALVES:
        # A GPU also sums in fp32 and rounds once. Most CPUs have no 16-bit product, and take fifty times as long.
        result = operator(*(each.float() for each in args), **kwargs)
        return args[0].copy_(result) if operator is aten.addmm_.default else result.to(args[0].dtype)
    return _KERNELS.get(operator, operator)(*args, **kwargs)


def _widening_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return left.to(dtype) @ right.to(dtype)


def _documents(offsets: Tensor) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise(offsets.tolist()))


def _by_head(states: Tensor, heads: int) -> Tensor:
    """Return [1, heads, tokens, width] in fp32, from [tokens, heads or fewer, width]."""
    return states.float().repeat_interleave(heads // states.shape[1], dim=1).transpose(0, 1)[None]


def _flash_forward(
    query: Tensor, key: Tensor, value: Tensor, offsets: Tensor | None, *settings: Any, **options: Any
) -> tuple[Tensor, ...]:
    _, _, _, dropout, causal, _ = settings
    if offsets is None or dropout or not causal or options.keys() - {"scale"}:
        raise NotImplementedError("only plain causal flash attention over documents runs on the CPU")
    heads = query.shape[1]
    outputs, totals = torch.empty_like(query), query.new_empty(heads, len(query), dtype=torch.float32)
    for rows in _documents(offsets):
        found, total = cpu_attention(*(_by_head(each[rows], heads) for each in (query, key, value)), **options)
        outputs[rows], totals[:, rows] = found[0].transpose(0, 1), total[0]
    generator_state = (torch.empty(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return outputs, totals, *generator_state, query.new_empty(0)


def _flash_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    known, totals, offsets = args[:5], args[5], args[6]  # The gradient, queries, keys, values and outputs.
    heads, gradients = known[1].shape[1], tuple(map(torch.empty_like, known[1:4]))
    for rows in _documents(offsets):
        given = (_by_head(each[rows], heads) for each in known)
        found = cpu_attention_backward(*given, totals[None, :, rows], scale=scale)
        for gradient, of_heads in zip(gradients, found, strict=True):
            gradient[rows] = of_heads[0].unflatten(0, (gradient.shape[1], -1)).sum(1).transpose(0, 1)
    return gradients


_KERNELS: dict[Operator, Callable[..., Any]] = {
    aten.mm.dtype: _widening_product,
    aten.bmm.dtype: _widening_product,
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
}
