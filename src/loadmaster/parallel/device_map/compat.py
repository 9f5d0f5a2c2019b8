"""Every private name and library quirk that this package relies on. tests/device_map guards them."""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode, _push_mode

function_modes = _get_current_function_mode_stack
_COMPARED_ELEMENTS = 2**22


def lift(mode: TorchFunctionMode) -> None:
    """Take a mode off the stack, also from under others."""
    top = _pop_mode()
    if top is not mode:
        lift(mode)
        _push_mode(top)


@contextlib.contextmanager
def enter_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Enter a mode as `with mode` does, for one that is entered in a hook and may be left out of turn."""
    _push_mode(mode)
    try:
        yield
    finally:
        lift(mode)


@contextlib.contextmanager
def leave_mode(mode: TorchFunctionMode) -> Iterator[None]:
    lift(mode)
    try:
        yield
    finally:
        _push_mode(mode)


def version_of(tensor: Tensor) -> int | None:
    """Return how often a tensor was changed in place, or None in inference mode, which does not count."""
    return None if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def comparing_across_devices() -> Iterator[None]:
    """Let `from_pretrained` compare two weights that the config ties and the checkpoint has both of, as Flan-T5's.

    It calls torch.equal, which takes one device. A piece is copied at a time, so that no second head is held.
    """
    stock = torch.equal

    def equal(first: Tensor, second: Tensor) -> bool:
        if first.device == second.device:
            return stock(first, second)
        pieces = (each.detach().flatten().split(_COMPARED_ELEMENTS) for each in (first, second))
        return first.shape == second.shape and all(
            stock(ours, theirs.to(first.device)) for ours, theirs in zip(*pieces, strict=True)
        )

    with mock.patch.object(torch, "equal", equal):
        yield


def peft_model_under_construction() -> Any:
    """Find the PeftModel that is being built. peft sets `peft_config` on a model, but gives it no way there."""
    from peft import PeftMixedModel, PeftModel

    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), PeftModel | PeftMixedModel):
            return frame.f_locals["self"]
    return None


@functools.cache
def make_trainer_use_current_device() -> None:
    """Have TrainingArguments, also those that exist already, take the current CUDA device in place of cuda:0.

    With no launcher they name cuda:0 and make it current, which starts a context there. No setting changes that.
    """
    from transformers import TrainingArguments

    stock = vars(TrainingArguments)["_setup_devices"]

    def setup_devices(arguments: Any) -> torch.device:
        if int(os.environ.get("LOCAL_RANK") or -1) >= 0:
            return stock.__get__(arguments)
        with mock.patch.object(torch.cuda, "set_device", lambda device: None):
            device = stock.__get__(arguments)
        return torch.device("cuda", torch.cuda.current_device()) if device.type == "cuda" else device

    TrainingArguments._setup_devices = property(setup_devices)
