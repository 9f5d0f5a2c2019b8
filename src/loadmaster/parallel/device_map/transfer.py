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

from loadmaster.parallel.device_map.compat import enter_mode, function_modes, version_of

_CROSS_BY_THEMSELVES = {"to", "type_as", "copy_", "__set__", "_has_compatible_shallow_copy_type", "grad", "backward"}
_STAY_WITH_THE_FIRST = {
    *("__getitem__", "__setitem__", "expand_as", "view_as", "reshape_as"),
    *(f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor")),
}


def _entries(value: Any) -> dict[Any, Any]:
    """Return a container's contents. Anything else, such as a cache, has none: it looks after its own devices."""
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
    """Map the tensors in `value`. An unchanged container stays the same object; `copied` hears of the others."""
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


def mirror_of(original: Any, moved: Any) -> Callable[[], None]:
    """Return a callback that repeats on `original` the changes that a block makes to its copy from now on.

    Blocks leave shared keys and recurrent state in their arguments for later ones.
    """
    if isinstance(original, Tensor):
        version = version_of(moved)

        def mirror_tensor() -> None:
            if version_of(moved) != version and not moved.requires_grad:
                original.copy_(moved)

        return mirror_tensor
    before = _entries(moved)

    def mirror_container() -> None:
        after = _entries(moved)
        changed = {key: each for key, each in after.items() if key not in before or each is not before[key]}
        if isinstance(original, list) and (changed or len(after) != len(before)):
            original[:] = [changed[place] if place in changed else original[place] for place in after]
        elif isinstance(original, MutableMapping):
            for key in before.keys() - after.keys():
                del original[key]
            for key, each in changed.items():
                original[key] = each

    return mirror_container


class TransferCache:
    """The copies of tensors, each kept while its original lives, so a mask crosses once a GPU and not once a block."""

    def __init__(self) -> None:
        self.copies: Any = WeakIdKeyDictionary()

    def move(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Copy a tensor to a GPU, once. What is on the host stays there, as it would beside a model on one GPU."""
        if tensor.device == device or tensor.device.type != device.type:
            return tensor
        if (version := version_of(tensor)) is None:
            return tensor.to(device)
        copies = self.copies.setdefault(tensor, {})
        key = device, torch.is_grad_enabled() and tensor.requires_grad
        moved, versions = copies.get(key, (None, None))
        if moved is None or versions != (version, version_of(moved)):
            moved = tensor.to(device)
            copies[key] = moved, (version, version_of(moved))
        return moved


class AlignDevices(TorchFunctionMode):
    """A mode that brings each torch call's operands onto one GPU, while a model's own code runs between its blocks.

    That code adds position tables, scatters image features, sums router losses and divides by token counts, each
    architecture in its own way. Inside a block all is on one GPU, so there this is switched off and costs nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.transfers = TransferCache()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name != "__get__" and name not in _CROSS_BY_THEMSELVES:
            tensors = list(tensors_of((args, kwargs)))
            if len(tensors) > 1 and len({each.device for each in tensors if not each.is_cpu}) > 1:
                device = _common_device(name, tensors, kwargs)
                args, kwargs = map_tensors(lambda each: self.transfers.move(each, device), (args, kwargs))
        return func(*args, **kwargs)


def _common_device(name: str, tensors: list[Tensor], kwargs: dict[str, Any]) -> torch.device:
    """Choose the operands' device. What is written to must stay. Otherwise a weight stays, or else the largest."""
    if kwargs.get("out") is not None:
        return next(tensors_of(kwargs["out"])).device
    if name in _STAY_WITH_THE_FIRST or (name.endswith("_") and not name.endswith("__")):
        return tensors[0].device
    on_gpus = (each for each in tensors if not each.is_cpu)
    # Deferred logits have no rows yet, and count as large.
    return max(
        on_gpus, key=lambda each: (isinstance(each, nn.Parameter), type(each) is not Tensor, each.numel())
    ).device


def running_alignment() -> AlignDevices | None:
    return next((mode for mode in function_modes() if isinstance(mode, AlignDevices)), None)


@contextlib.contextmanager
def aligned() -> Iterator[AlignDevices]:
    if running := running_alignment():
        yield running
        return
    with enter_mode(mode := AlignDevices()):
        try:
            yield mode
        finally:
            mode.transfers.copies.clear()
