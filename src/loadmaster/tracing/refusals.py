"""What real kernels refuse and meta kernels let through. On a GPU, a bad index is a bare device-side assert."""

from typing import Any

import torch
from torch import Tensor

from loadmaster.tracing.compat import Operator

aten = torch.ops.aten

_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
INDEXING = {aten.embedding.default, aten.nll_loss_forward.default}


def check_dtypes(operator: Operator, args: tuple[Any, ...]) -> None:
    if operator in _PRODUCTS and len(dtypes := {each.dtype for each in args if isinstance(each, Tensor)}) > 1:
        raise RuntimeError(f"mat1 and mat2 must have the same dtype, but got {' and '.join(sorted(map(str, dtypes)))}")
    if operator is aten.nll_loss_forward.default and args[1].dtype not in {torch.int64, torch.uint8}:
        raise RuntimeError(f"expected target dtype to be Long or Byte, but got {args[1].dtype}")


def check_indices(operator: Operator, args: tuple[Any, ...]) -> None:
    """For an operator in `INDEXING` whose indices are real."""
    if operator is aten.embedding.default:
        indices, size, what = args[1], len(args[0]), "an embedding of {} rows; resize it, or shorten the sequence"
    else:
        indices, size, what = args[1][args[1] != args[4]], args[0].shape[-1], "a loss over {} classes"
    outside = indices[(indices < 0) | (indices >= size)]
    if outside.numel():
        raise IndexError(f"index {outside[0].item()} is out of range for {what.format(size)}")
