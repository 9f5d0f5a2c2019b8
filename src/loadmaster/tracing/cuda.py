"""Making CPU tensors take the operators that CUDA would: its autocast lists, dropout and attention kernels."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from loadmaster.config.devices import AMPERE
from loadmaster.tracing.compat import run_backward

aten = torch.ops.aten

_FLASH_MAX_HEAD_WIDTH = 256
_HALVES = (torch.float16, torch.bfloat16)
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
