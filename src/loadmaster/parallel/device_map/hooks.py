"""What happens at a split model's borders: at its entrance, between its blocks, and at its exit."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.models.blocks import find_blocks
from loadmaster.parallel.device_map.compat import leave_mode
from loadmaster.parallel.device_map.extension import extend
from loadmaster.parallel.device_map.outputs import Later, raw_logits, with_later_logits
from loadmaster.parallel.device_map.transfer import (
    Carrier,
    aligned,
    map_tensors,
    mirror_of,
    running_alignment,
    tensors_of,
)


def held_by(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def cards_of(module: nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in held_by(module) if tensor.device.type not in {"cpu", "meta"}}


def is_guarded(model: nn.Module) -> bool:
    """Whether hooks of ours carry tensors between its GPUs."""
    return vars(model).get("loadmaster_is_split", False)


def guard(model: nn.Module) -> None:
    """For a transformers model as it lies now. Calling it again replaces what it did before."""
    for module in model.modules():
        for handle in vars(module).pop("loadmaster_hooks", ()):
            handle.remove()
    vars(model)["loadmaster_is_split"] = len(cards_of(model)) > 1
    if is_guarded(model):
        blocks = set(find_blocks(model))
        for child in model.children():
            _hook_borders(child, blocks, inside_a_block=False)
    extend(model, _guarded)
    if "forward" in vars(model):
        model.forward = model.forward


def _hook_borders(module: nn.Module, blocks: set[nn.Module], inside_a_block: bool) -> None:
    cards = cards_of(module)
    if not cards or "loadmaster_hooks" in vars(module):
        return
    if type(module).forward is not nn.Module.forward:  # Lists and dicts of modules are never called.
        # Recomputation runs a block's own code again with no alignment, so there a guest answers where it was asked.
        whole = _enter_as_guest if inside_a_block else _enter_whole
        enter = whole if len(cards) == 1 else _enter_spread_block if module in blocks else _enter_spread
        vars(module)["loadmaster_hooks"] = (
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            module.register_forward_hook(_leave, always_call=True),
        )
        if len(cards) == 1:
            return
    for child in module.children():
        _hook_borders(child, blocks, inside_a_block or module in blocks)


class _Visit(contextlib.ExitStack):
    """One call of a hooked module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.answer_on: torch.device | None = None
        _open.visits.append(self)

    def carry(self, carrier: Carrier, device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
        def carried(value: Any) -> Any:
            return map_tensors(
                lambda each: carrier.carry(each, device), value, lambda *pair: self.callback(mirror_of(*pair))
            )

        return tuple(map(carried, args)), {name: carried(value) for name, value in kwargs.items()}


class _Open(threading.local):
    def __init__(self) -> None:
        self.visits: list[_Visit] = []


_open = _Open()


def _as_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` current. Triton, which hub kernels use, launches there, wherever its operands are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _enter_whole(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    visit, running = _Visit(module), running_alignment()
    if running:
        visit.enter_context(leave_mode(running))
    device, carrier = next(held_by(module)).device, running.carrier if running else Carrier()
    visit.enter_context(_as_current(device))
    return visit.carry(carrier, device, args, kwargs)


def _enter_as_guest(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    carried = _enter_whole(module, args, kwargs)
    _open.visits[-1].answer_on = _card_of_first((args, kwargs))
    return carried


def _enter_spread(module: nn.Module, args: Any, kwargs: Any) -> None:
    _Visit(module).enter_context(aligned())


def _enter_spread_block(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """It shares weights with a block on another GPU. Its inputs meet where most of its parts are."""
    visit = _Visit(module)
    homes = collections.Counter(
        weight.device for each in module.children() for weight in itertools.islice(held_by(each), 1)
    )
    home = homes.most_common(1)[0][0]
    visit.enter_context(_as_current(home))
    return visit.carry(visit.enter_context(aligned()).carrier, home, args, kwargs)


def _leave(module: nn.Module, _: Any, output: Any) -> Any:
    if not _open.visits or _open.visits[-1].module is not module:  # An earlier hook raised before ours ran.
        return None
    with _open.visits.pop() as visit:
        return _brought(output, visit.answer_on) if visit.answer_on else None


def _card_of_first(value: Any) -> torch.device | None:
    return next((tensor.device for tensor in tensors_of(value) if not tensor.is_cpu), None)


def _brought(value: Any, device: torch.device) -> Any:
    return map_tensors(lambda tensor: tensor if tensor.is_cpu or tensor.device == device else tensor.to(device), value)


def _guarded(parent: Any) -> dict[str, Any]:
    def assign(model: Any, name: str, value: Any) -> None:
        if name == "forward":
            value = _reguarded(model, value)
        parent.__setattr__(model, name, value)

    members = {"__setattr__": assign, "forward": _as_method(parent.forward)}
    return members | ({"generate": _as_method(parent.generate)} if hasattr(parent, "generate") else {})


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _pass_through(model, functools.partial(function, model), args, kwargs)

    return method


def _reguarded(model: Any, forward: Any) -> Any:
    """A library's own `forward` for this model. It stays bound or unbound, which accelerate looks at."""
    if isinstance(forward, MethodType) and forward.__self__ is model:
        return MethodType(_as_method(forward.__func__), model)
    return functools.wraps(forward)(lambda *args, **kwargs: _pass_through(model, forward, args, kwargs))


def _pass_through(model: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Inputs go to the model's first GPU, and outputs come back to the GPU that the inputs were on."""
    entrance, asked_on = next(model.parameters()).device, _card_of_first((args, kwargs))
    at_home = asked_on == entrance and (entrance.type != "cuda" or torch.cuda.current_device() == entrance.index)
    if entrance.type in {"cpu", "meta"} or (at_home and not is_guarded(model)):
        return function(*args, **kwargs)
    with _as_current(entrance), contextlib.ExitStack() as stack:
        depth = len(_open.visits)
        if is_guarded(model):
            stack.enter_context(aligned())
            stack.callback(_close_visits, depth)
        if asked_on != entrance:
            args, kwargs = map_tensors(lambda tensor: tensor.to(entrance), (args, kwargs))
        outputs = function(*args, **kwargs)
    return _returned(outputs, asked_on or entrance)


def _close_visits(depth: int) -> None:
    """torch calls no hook after a KeyboardInterrupt, and a notebook goes on."""
    while len(_open.visits) > depth:
        _open.visits.pop().close()


def _returned(outputs: Any, device: torch.device) -> Any:
    """Logits are the largest tensor of a step, so beside a training loss they cross only if they are read."""
    logits = raw_logits(outputs)
    trains = logits is not None and "loss" in outputs and torch.is_grad_enabled()
    if isinstance(logits, Later):
        outputs = with_later_logits(outputs, Later(lambda: logits.get().to(device), logits.dtype))
    elif trains and type(logits) is Tensor and logits.device != device and type(outputs) is not dict:
        outputs = with_later_logits(outputs, Later(lambda: logits.to(device), logits.dtype))
    return _brought(outputs, device)
