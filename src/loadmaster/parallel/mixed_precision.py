"""Mixed precision for weights that sharding gathers in the 16-bit type.

With fp32 weights, autocast rounds only what goes into a matrix product: embeddings, norms and the residual stream stay
in fp32. These hooks keep that so, and the layout then changes the arithmetic by no more than the rounding of a weight.
"""

import functools
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

_PRODUCTS = (nn.Linear, Conv1D, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def widen_outside_products(model: nn.Module) -> None:
    """Keep all but matrix products in fp32. Call it after sharding, whose own hooks must gather the weights first."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(_widen_output)
        elif not isinstance(module, _PRODUCTS):
            # A matrix in a layer of its own, such as a router's or the experts', is there to be multiplied.
            has_layers = any(next(child.parameters(), None) is not None for child in module.children())
            if names := [name for name, each in module.named_parameters(recurse=False) if each.ndim < 2 or has_layers]:
                module.register_forward_pre_hook(functools.partial(_show_widened, names))
                module.register_forward_hook(functools.partial(_hide_widened, names), always_call=True)


def _widen_output(module: nn.Module, given: Any, output: Any) -> Any:
    return output.float() if isinstance(output, Tensor) and output.is_floating_point() else output


def _show_widened(names: list[str], module: nn.Module, given: Any) -> None:
    """Shadow the parameters with fp32 copies. An instance's own attribute is found before a parameter."""
    vars(module).update({name: getattr(module, name).float() for name in names})


def _hide_widened(names: list[str], module: nn.Module, given: Any, output: Any) -> None:
    for name in names:
        vars(module).pop(name, None)
