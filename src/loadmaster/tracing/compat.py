"""Every private torch name that this package relies on, but for ATen's operators. tests/tracing guards them."""

import traceback
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode"]

Operator = torch._ops.OpOverload
modes_disabled = _disable_current_modes
functions_disabled = torch._C.DisableTorchFunction


def schema(operator: Operator) -> Any:
    return operator._schema


def next_node_number() -> int:
    """Return autograd's next node number. It numbers nodes in the forward pass, and runs them from the last down."""
    return torch.autograd._get_sequence_nr()


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def sums_in_place(operator: Operator, args: tuple[Any, ...]) -> bool:
    """Say whether autograd is adding up two gradients of one tensor, and would add into the first if nothing watched.

    Under a dispatch mode it always makes a third. It never adds into a view.
    """
    if operator is not torch.ops.aten.add.Tensor or running_node_number() is None or torch.is_grad_enabled():
        return False
    first, second = args[:2]
    if not isinstance(second, Tensor) or first.shape != second.shape or first._is_view():
        return False
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return next((name for name in callers if name in {"backward", "_engine_run_backward"}), "backward") != "backward"


def run_backward(tensor: Tensor, gradient: Tensor | None) -> None:
    """Run `tensor.backward(gradient)`, below the layer that switches a function mode off."""
    gradient = torch.ones_like(tensor) if gradient is None else gradient
    torch.autograd.graph._engine_run_backward(
        (tensor,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def cpu_attention(*states: Tensor, scale: float | None = None) -> Any:
    """Run causal attention, and also return the sums that its backward pass needs."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*states, 0.0, True, scale=scale)


def cpu_attention_backward(*known: Tensor, scale: float | None = None) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*known, 0.0, True, scale=scale)
