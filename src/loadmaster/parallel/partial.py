"""What a rank needs that never holds the whole model."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.config.precision import PRECISIONS
from loadmaster.config.pretrained.source import open_source
from loadmaster.data.batching.feed import Batching
from loadmaster.models.blocks import find_stacks
from loadmaster.models.tiny import TinyModelError, build_tiny_model, isolated
from loadmaster.parallel.compat import after_each_weight, is_tied
from loadmaster.parallel.engine import Engine, RankContext
from loadmaster.tasks.objective import PLAIN_ROUTE, Objective, Route
from loadmaster.tasks.probe import choose_route, require_causal


class PartialEngine(Engine):
    holds_whole_model = False
    _probed = False  # Whether a small copy has shown that the model does not read its labels.

    def take(self, name: str, weight: nn.Parameter) -> None:
        """Keep this rank's part of a weight that has just been read, and `free_storage` the rest."""
        raise NotImplementedError

    def load(self) -> Any:
        may_grow = bool(self.context.job.add_tokens or self.context.job.adapter)

        def take(model: Any, name: str) -> None:
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            # The embedding and the head stay whole until loading ends, since an adapter may bring its own.
            stays = is_tied(model, name) or module in (model.get_input_embeddings(), model.get_output_embeddings())
            stays |= may_grow and isinstance(module, nn.Embedding)  # Gemma has a second table of tokens.
            if isinstance(weight := getattr(module, leaf, None), nn.Parameter) and not stays:
                self.take(name, weight)

        with after_each_weight(take):
            return super().load()

    def tune(self, route: Route | None = None) -> tuple[Objective, Batching]:
        route = route_of_tiny_model(self.context)
        self._probed = route is not None
        tuned = super().tune(route or PLAIN_ROUTE)
        drop_layers_inside(self.model)
        return tuned

    def check_causal(self) -> None:
        """Test the model itself if no small copy could be. Every rank calls it, once `score` works."""
        if not self._probed:
            require_causal(self.model, self.objective.precision, self.context.media, lambda batch: self.score([batch]))

    @property
    def base(self) -> Any:
        """The transformers model, inside its adapter's wrapper if it has one."""
        return self.model if self.context.job.method == "full" else self.model.get_base_model()


def route_of_tiny_model(context: RankContext) -> Route | None:
    """Find the exact shortcuts on a small copy of the model, since they depend on the architecture alone."""
    source = open_source(context.model, context.job.trust_remote_code)
    with isolated():
        try:
            tiny_model = build_tiny_model(source, source.auto_class(bool(context.media)), context.device)
        except TinyModelError as error:
            context.log(f"no shortcut is tried on this model, since {error.problem}.")
            return None
        tiny_model.name_or_path = context.model
        media = context.media
        if media:  # Its vocabulary is smaller.
            media = replace(media, inputs=media.inputs | {"labels": media.inputs["labels"].clamp(max=9)})
        return choose_route(tiny_model, 0, PRECISIONS["fp32"], context.device, media)


def free_storage(weight: Tensor) -> None:
    """It keeps its shape, dtype and device, which models and peft look at, but no memory. It reads as zeros."""
    weight.data = weight.data.new_zeros(()).expand(weight.shape)


def is_freed(weight: Tensor) -> bool:
    return not any(weight.stride())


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
