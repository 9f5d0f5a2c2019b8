"""A model with no weights, in which each kind of block runs once and stands for the others."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from loadmaster.config.errors import InputError, first_line
from loadmaster.config.fallback import raise_unless_refusal
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.models.blocks import find_stacks
from loadmaster.models.compat import loads_untied


def build_on_meta(source: ModelSource, dtype: torch.dtype, media: bool = False, **options: Any) -> Any:
    """Build the whole model on the meta device, as the class that writes text."""
    return instantiate_on_meta(source, source.auto_class(media), dtype, **options)


def instantiate_on_meta(source: ModelSource, auto_class: Any, dtype: torch.dtype, **options: Any) -> Any:
    try:
        with torch.device("meta"):
            model = auto_class.from_config(
                copy.deepcopy(source.config), dtype=dtype, trust_remote_code=source.trust_remote_code, **options
            )
    except Exception as error:  # A config that parses can still describe no model.
        raise_unless_refusal(error)
        raise InputError(
            f"the config.json of {source.name} describes no model that can be built: {first_line(error)}",
            "mend the file.",
        ) from None
    if loads_untied(model.config):
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    return model


@dataclass(frozen=True, eq=False)
class Slot:
    """One block's place in the model."""

    name: str
    module: nn.Module
    stands_in: nn.Module  # The block that runs in its place; itself if it runs.
    ends_stack: bool


def thin_out(model: nn.Module, keep_all: bool = False) -> list[Slot]:
    """Skip each block that is like an earlier one.

    The first and last of a stack always run and stand for no other: their inputs' gradients differ.
    """
    config = model.config.get_text_config(decoder=True)  # type: ignore[union-attr,operator]
    slots = []
    for name, stack in find_stacks(model).items():
        kinds = getattr(config, "layer_types", None) or ()
        relay = _Relay()
        running: dict[Any, nn.Module] = {}
        for index, block in enumerate(stack):
            last = index == len(stack) - 1
            kind = (kinds[index] if len(kinds) == len(stack) else None, _signature(block))
            stands_in = block if keep_all or last or index == 0 else running.setdefault(kind, block)
            if stands_in is block:
                relay.watch(block, last)
            else:
                _skip(block, relay)
            slots.append(Slot(f"{name}.{index}", block, stands_in, last))
    return slots


def _signature(block: nn.Module) -> tuple[Any, ...]:
    """Its modules' classes, shapes and switches, but not their numbers."""
    return tuple(
        (
            type(module),
            tuple(weight.shape for weight in module.parameters(recurse=False)),
            tuple(value for value in vars(module).values() if value is None or isinstance(value, bool | str)),
        )
        for module in block.modules()
    )


class _Relay:
    """Holds a block's output for the skipped blocks after it, and no longer than the model would."""

    def __init__(self) -> None:
        self.output: Any = None

    def watch(self, block: nn.Module, last: bool) -> None:
        block.register_forward_pre_hook(lambda *_: setattr(self, "output", None))
        if not last:
            block.register_forward_hook(lambda _, arguments, output: setattr(self, "output", output))


def _skip(block: nn.Module, relay: _Relay) -> None:
    """The block keeps its class and attributes, which models look at, but has no weights and does no work."""
    parts = [*block.named_children(), *block.named_parameters(recurse=False), *block.named_buffers(recurse=False)]
    for name, part in parts:
        delattr(block, name)
        vars(block)[name] = part
    block.__class__ = type(type(block).__name__, (type(block),), {"forward": lambda *_, **__: relay.output})
