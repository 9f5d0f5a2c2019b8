"""CUDA's operators on CPU tensors: its autocast lists, dropout and attention, and arithmetic that the CPU lacks."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from loadmaster.config.devices import AMPERE
from loadmaster.tracing.compat import Operator, cpu_attention, cpu_attention_backward, run_backward

aten = torch.ops.aten

_FLASH_MAX_HEAD_WIDTH = 256
_HALVES = {torch.float16, torch.bfloat16}
_RMS_NORMS = {torch.rms_norm, functional.rms_norm}
# What CUDA's autocast runs in fp32 and the CPU's does not; from ATen/autocast_mode.h.
_RUN_IN_FP32 = frozenset(
    "acos asin cosh cumprod cumsum erfinv exp expm1 group_norm layer_norm log log10 log1p log2 log_softmax "  # noqa: SIM905
    "logsumexp norm pow __pow__ __rpow__ prod reciprocal rms_norm rsqrt sinh softmax softplus sum tan".split()
)


@functools.cache
def differs_on_cuda(func: Any) -> bool:
    return func in {functional.dropout, functional.scaled_dot_product_attention} or func.__name__ in _RUN_IN_FP32


class LikeCuda(TorchFunctionMode):
    """A mode for shape-only runs: the attention kernels that it calls have no CPU implementation."""

    def __init__(self, capability: float) -> None:
        super().__init__()
        self._has_flash = capability >= AMPERE

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward:
            with self:  # Recomputed blocks run in here.
                return run_backward(args[0], kwargs["gradient"])
        return self.call(func, args, kwargs or {})

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is functional.dropout:
            return _dropout(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func.__name__ in _RUN_IN_FP32 and kwargs.get("dtype") is None and torch.is_autocast_enabled("cpu"):
            args = [each.float() if isinstance(each, Tensor) and each.dtype in _HALVES else each for each in args]
        return (_rms_norm if func in _RMS_NORMS else func)(*args, **kwargs)

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **_: Any,
    ) -> Tensor:
        """Run the attention kernel that CUDA would choose. The fused ones keep no dropout mask: they draw it again."""
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
        states = [tensor.to(dtype) for tensor in (query, key, value)]
        bias = attn_mask
        if bias is not None:
            bias = torch.empty_like(bias, dtype=dtype) if bias.dtype == torch.bool else bias.to(dtype)
        narrow = query.shape[-1] == value.shape[-1] <= _FLASH_MAX_HEAD_WIDTH
        with torch.autocast("cpu", enabled=False):
            if self._has_flash and dtype in _HALVES and bias is None and narrow:
                return aten._scaled_dot_product_flash_attention(*states, 0.0, is_causal)[0]
            if key.shape[1] != query.shape[1]:  # The efficient kernel has no grouped heads.
                return aten._scaled_dot_product_attention_math(*states, bias, dropout_p, is_causal, enable_gqa=True)[0]
            bias = None if bias is None else bias.expand(*query.shape[:-1], key.shape[-2])
            keep_statistics = torch.is_grad_enabled()
            return aten._scaled_dot_product_efficient_attention(*states, bias, keep_statistics, 0.0, is_causal)[0]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Run CUDA's dropout, which keeps a byte for each element where the CPU's keeps a float."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """Stand in for CUDA's fused kernel, which keeps what a layer norm does. Mixed dtypes take the CPU's steps."""
    if weight is not None and weight.dtype != input.dtype:
        return torch.rms_norm(input, normalized_shape, weight, eps)
    return torch.layer_norm(input.contiguous(), normalized_shape, weight)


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
