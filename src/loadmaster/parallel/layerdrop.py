"""LayerDrop for ranks that meet at every block."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.models.blocks import find_stacks


def drop_layers_inside(model: nn.Module) -> None:
    """Under LayerDrop a model does not call a dropped block, which other ranks would wait at.

    So the block is always called, and with the same chance answers with its input.
    """
    for name, stack in find_stacks(model).items():
        owner: Any = model.get_submodule(name.rpartition(".")[0])
        if not (chance := vars(owner).get("layerdrop")) and (
            chance := getattr(vars(owner).get("config"), "layerdrop", 0)
        ):
            owner.config = copy.copy(owner.config)  # The one that is saved keeps its setting.
            owner.config.layerdrop = 0.0
        if chance:
            owner.layerdrop = 0.0
            for block in stack:
                block.forward = functools.partial(_Droppable(chance), block, block.forward)


class _Droppable:
    def __init__(self, chance: float) -> None:
        self._chance = chance

    def __call__(
        self, block: nn.Module, forward: Callable[..., Any], hidden: Tensor, *others: Any, **named: Any
    ) -> Any:
        if not (block.training and torch.rand(()) < self._chance):
            return forward(hidden, *others, **named)
        # Only a real call shows whether the block answers with a tensor or a tuple. A tuple's rest is unused.
        if not hasattr(self, "_extras"):
            with torch.no_grad(), torch.random.fork_rng([hidden.device] if hidden.is_cuda else []):
                answer = forward(hidden, *others, **named)
            self._extras = None if isinstance(answer, Tensor) else (None,) * (len(answer) - 1)
        return hidden.clone() if self._extras is None else (hidden.clone(), *self._extras)
