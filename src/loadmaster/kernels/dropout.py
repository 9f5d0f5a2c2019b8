"""Dropout for processors on which torch's own masks are slow, as they come from the same library as its BLAS."""

import functools

import torch
from torch import Tensor, nn

from loadmaster.kernels.compat import set_forward

_MAX_THREADS = 2  # These bits are drawn by one thread, and torch's masks by all.


def draw_masks_from_bits(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Dropout and 0 < module.p < 1 and not module.inplace:
            set_forward(module, functools.partial(_dropout, module))


def _dropout(layer: nn.Dropout, inputs: Tensor) -> Tensor:
    """32 bits for each element, from torch's generator, so that seeds and recomputation work as ever."""
    if not layer.training or torch.get_num_threads() > _MAX_THREADS:
        return nn.Dropout.forward(layer, inputs)
    count = inputs.numel()
    bits = inputs.new_empty(-(-count // 2), dtype=torch.int64).random_(-(2**63), None).view(torch.int32)[:count]
    factors = bits.ge_(int(layer.p * 2**32) - 2**31).to(inputs.dtype).div_(1 - layer.p)
    del bits
    return inputs * factors.view(inputs.shape)
