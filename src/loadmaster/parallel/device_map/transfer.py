"""Moving tensors between GPUs, each once a forward pass, whatever they are wrapped in.

torch's pytree does not serve here. It opens only registered containers, which leaves out plain dataclasses and
mappings such as `BatchEncoding`, and it rebuilds those in which nothing changed, which blocks go on to write to.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from loadmaster.parallel.device_map.compat import edits, enter_mode, function_modes

_CROSS_BY_THEMSELVES = {"to", "type_as", "copy_", "__set__", "_has_compatible_shallow_copy_type", "grad", "backward"}
_STAY_WITH_THE_FIRST = {
    *("__getitem__", "__setitem__", "expand_as", "view_as", "reshape_as"),
    *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")),
}


def _entries(value: Any) -> dict[Any, Any]:
    """A container's contents. Anything else, such as a cache, has none: it looks after its own devices."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # A config is a dataclass too, and some of its fields refuse to be read.
        own = getattr(value, "__dict__", None)
        return dict(own or {field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    return {}


def tensors_of(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    else:
        for each in _entries(value).values():
            yield from tensors_of(each)


def map_tensors(
    change: Callable[[Tensor], Tensor], value: Any, copied: Callable[[Any, Any], object] | None = None
) -> Any:
    """A container in which nothing changes stays the same object. `copied` hears of each that does not."""
    if isinstance(value, Tensor):
        result = change(value)
    else:
        before = _entries(value)
        after = {key: map_tensors(change, each, copied) for key, each in before.items()}
        result = value if all(after[key] is before[key] for key in before) else _rebuilt(value, after)
    if copied and result is not value:
        copied(value, result)
    return result


def _rebuilt(like: Any, entries: dict[Any, Any]) -> Any:
    if isinstance(like, list | tuple):
        return getattr(type(like), "_make", type(like))(list(entries.values()))
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return entries
    result = copy.copy(like)
    for key, each in entries.items():
        if isinstance(result, MutableMapping):
            result[key] = each
        else:
            object.__setattr__(result, key, each)
    return result


def mirror_of(original: Any, carried: Any) -> Callable[[], None]:
    """What repeats on `original` the changes that a block makes to its copy from now on.

    Blocks leave shared keys and recurrent state in their arguments for later ones.
    """
    if isinstance(original, Tensor):
        version = edits(carried)

        def mirror_tensor() -> None:
            if edits(carried) != version and not carried.requires_grad:
                original.copy_(carried)

        return mirror_tensor
    before = _entries(carried)

    def mirror_container() -> None:
        after = _entries(carried)
        changed = {key: each for key, each in after.items() if key not in before or each is not before[key]}
        if isinstance(original, list) and (changed or len(after) != len(before)):
            original[:] = [changed[place] if place in changed else original[place] for place in after]
        elif isinstance(original, MutableMapping):
            for key in before.keys() - after.keys():
                del original[key]
            for key, each in changed.items():
                original[key] = each

    return mirror_container


class Carrier:
    """Remembers each copy for as long as its original lives, so a mask crosses once a GPU and not once a block."""

    def __init__(self) -> None:
        self.copies: Any = WeakIdKeyDictionary()

    def carry(self, tensor: Tensor, device: torch.device) -> Tensor:
        """What is on the host stays there, as it would beside a model on one GPU."""
        if tensor.device == device or tensor.device.type != device.type:
            return tensor
        if (version := edits(tensor)) is None:
            return tensor.to(device)
        copies = self.copies.setdefault(tensor, {})
        key = device, torch.is_grad_enabled() and tensor.requires_grad
        carried, versions = copies.get(key, (None, None))
        if carried is None or versions != (version, edits(carried)):
            carried = tensor.to(device)
            copies[key] = carried, (version, edits(carried))
        return carried


class Aligning(TorchFunctionMode):
    """Brings the operands of every torch call onto one GPU, while a model's own code runs between its blocks.

    That code adds position tables, scatters image features, sums router losses and divides by token counts, each
    architecture in its own way. Inside a block all is on one GPU, so there this is switched off and costs nothing.
    """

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
            mode.carrier.copies.clear()
