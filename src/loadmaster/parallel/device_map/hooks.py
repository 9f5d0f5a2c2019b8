"""What happens at a split model's boundaries: at its inputs, between its blocks, and at its outputs."""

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

from loadmaster.models.skeleton import find_blocks
from loadmaster.parallel.device_map.chunked_loss import Later, raw_logits, with_later_logits
from loadmaster.parallel.device_map.compat import leave_mode
from loadmaster.parallel.device_map.extension import extend
from loadmaster.parallel.device_map.transfer import (
    TransferCache,
    aligned,
    map_tensors,
    mirror_of,
    running_alignment,
    tensors_of,
)


def held_by(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def gpus_of(module: nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in held_by(module) if tensor.device.type not in {"cpu", "meta"}}


def is_guarded(model: nn.Module) -> bool:
    """Say whether hooks of ours move tensors between its GPUs."""
    return vars(model).get("loadmaster_is_split", False)


def guard(model: nn.Module) -> None:
    """Hook a transformers model's GPU boundaries as it lies now. Calling it again replaces the earlier hooks."""
    for module in model.modules():
        for handle in vars(module).pop("loadmaster_hooks", ()):
            handle.remove()
    vars(model)["loadmaster_is_split"] = len(gpus_of(model)) > 1
    if is_guarded(model):
        blocks = set(find_blocks(model))
        for child in model.children():
            _hook_boundaries(child, blocks, inside_a_block=False)
    extend(model, _guarded)
    if "forward" in vars(model):
        model.forward = model.forward


def _hook_boundaries(module: nn.Module, blocks: set[nn.Module], inside_a_block: bool) -> None:
    gpus = gpus_of(module)
    if not gpus or "loadmaster_hooks" in vars(module):
        return
    if type(module).forward is not nn.Module.forward:  # Lists and dicts of modules are never called.
        # Checkpointing reruns a block's code with no alignment, so a shared module returns to its caller's GPU.
        whole = _enter_shared if inside_a_block else _enter_whole
        enter = whole if len(gpus) == 1 else _enter_spread_block if module in blocks else _enter_spread
        vars(module)["loadmaster_hooks"] = (
            module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True),
            module.register_forward_hook(_leave, always_call=True),
        )
        if len(gpus) == 1:
            return
    for child in module.children():
        _hook_boundaries(child, blocks, inside_a_block or module in blocks)


class _ModuleCall(contextlib.ExitStack):
    """One call of a hooked module."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.output_device: torch.device | None = None
        _open.calls.append(self)

    def move(self, transfers: TransferCache, device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
        def moved(value: Any) -> Any:
            return map_tensors(
                lambda each: transfers.move(each, device), value, lambda *pair: self.callback(mirror_of(*pair))
            )

        return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


class _OpenCalls(threading.local):
    def __init__(self) -> None:
        self.calls: list[_ModuleCall] = []


_open = _OpenCalls()


def _as_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` current. Triton, which hub kernels use, launches there, wherever its operands are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _enter_whole(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    call, running = _ModuleCall(module), running_alignment()
    if running:
        call.enter_context(leave_mode(running))
    device, transfers = next(held_by(module)).device, running.transfers if running else TransferCache()
    call.enter_context(_as_current(device))
    return call.move(transfers, device, args, kwargs)


def _enter_shared(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    moved = _enter_whole(module, args, kwargs)
    _open.calls[-1].output_device = _first_gpu((args, kwargs))
    return moved


def _enter_spread(module: nn.Module, args: Any, kwargs: Any) -> None:
    _ModuleCall(module).enter_context(aligned())


def _enter_spread_block(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Enter a block that shares weights with one on another GPU. Its inputs go where most of its parts are."""
    call = _ModuleCall(module)
    homes = collections.Counter(
        weight.device for each in module.children() for weight in itertools.islice(held_by(each), 1)
    )
    home = homes.most_common(1)[0][0]
    call.enter_context(_as_current(home))
    return call.move(call.enter_context(aligned()).transfers, home, args, kwargs)


def _leave(module: nn.Module, _: Any, output: Any) -> Any:
    if not _open.calls or _open.calls[-1].module is not module:  # An earlier hook raised before ours ran.
        return None
    with _open.calls.pop() as call:
        return _moved_to(output, call.output_device) if call.output_device else None


def _first_gpu(value: Any) -> torch.device | None:
    return next((tensor.device for tensor in tensors_of(value) if not tensor.is_cpu), None)


def _moved_to(value: Any, device: torch.device) -> Any:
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
    """Wrap a library's own `forward` for this model. It stays bound or unbound, which accelerate looks at."""
    if isinstance(forward, MethodType) and forward.__self__ is model:
        return MethodType(_as_method(forward.__func__), model)
    return functools.wraps(forward)(lambda *args, **kwargs: _pass_through(model, forward, args, kwargs))


def _pass_through(model: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `function` with its inputs on the model's first GPU, and bring its outputs back to where they were."""
    first, input_device = next(model.parameters()).device, _first_gpu((args, kwargs))
    at_home = input_device == first and (first.type != "cuda" or torch.cuda.current_device() == first.index)
    if first.type in {"cpu", "meta"} or (at_home and not is_guarded(model)):
        return function(*args, **kwargs)
    with _as_current(first), contextlib.ExitStack() as stack:
        depth = len(_open.calls)
        if is_guarded(model):
            stack.enter_context(aligned())
            stack.callback(_close_calls, depth)
        if input_device != first:
            args, kwargs = map_tensors(lambda tensor: tensor.to(first), (args, kwargs))
        outputs = function(*args, **kwargs)
    return _returned(outputs, input_device or first)


def _close_calls(depth: int) -> None:
    """Close the module calls left open. torch runs no hook after a KeyboardInterrupt, and a notebook goes on."""
    while len(_open.calls) > depth:
        _open.calls.pop().close()


def _returned(outputs: Any, device: torch.device) -> Any:
    """Move outputs to `device`. Logits are a step's largest tensor, so beside a loss they cross only if read."""
    logits = raw_logits(outputs)
    trains = logits is not None and "loss" in outputs and torch.is_grad_enabled()
    if isinstance(logits, Later):
        outputs = with_later_logits(outputs, Later(lambda: logits.get().to(device), logits.dtype))
    elif trains and type(logits) is Tensor and logits.device != device and type(outputs) is not dict:
        outputs = with_later_logits(outputs, Later(lambda: logits.to(device), logits.dtype))
    return _moved_to(outputs, device)
