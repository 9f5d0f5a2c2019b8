"""Letting a model's own code between its blocks combine tensors from different GPUs.

That code adds position tables, scatters image features, sums router losses and divides by token counts, each
architecture in its own way. While it runs, the operands of every torch call are brought together first. Inside
a block all is on one GPU, so there this is switched off and costs nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from loadmaster.parallel.device_map.compat import enter_mode, function_modes
from loadmaster.parallel.device_map.transfer import Carrier, map_tensors, tensors_of

_CROSS_BY_THEMSELVES = {"to", "type_as", "copy_", "__set__", "_has_compatible_shallow_copy_type", "grad", "backward"}
_STAY_WITH_THE_FIRST = {
    *("__getitem__", "__setitem__", "expand_as", "view_as", "reshape_as"),
    *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")),
}


class Aligning(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.carrier = Carrier()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name != "__get__" and name not in _CROSS_BY_THEMSELVES:
            tensors = list(tensors_of((args, kwargs)))
            if len(tensors) > 1 and len({each.device for each in tensors if not each.is_cpu}) > 1:
                device = _meeting_place(name, tensors, kwargs)
                args, kwargs = map_tensors(lambda each: self.carrier.carry(each, device), (args, kwargs))
        return func(*args, **kwargs)


def _meeting_place(name: str, tensors: list[Tensor], kwargs: dict[str, Any]) -> torch.device:
    """What is written to must stay. Otherwise a weight stays, or else the largest operand."""
    if kwargs.get("out") is not None:
        return next(tensors_of(kwargs["out"])).device
    if name in _STAY_WITH_THE_FIRST or (name.endswith("_") and not name.endswith("__")):
        return tensors[0].device
    on_cards = (each for each in tensors if not each.is_cpu)
    # Deferred logits have no rows yet, and count as large.
    return max(
        on_cards, key=lambda each: (isinstance(each, nn.Parameter), type(each) is not Tensor, each.numel())
    ).device


def running_alignment() -> Aligning | None:
    return next((mode for mode in function_modes() if isinstance(mode, Aligning)), None)


@contextlib.contextmanager
def aligned() -> Iterator[Aligning]:
    if running := running_alignment():
        yield running
        return
    with enter_mode(mode := Aligning()):
        try:
            yield mode
        finally:
            mode.carrier.forget()
