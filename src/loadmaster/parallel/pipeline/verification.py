"""Whether a model can be cut into given stages: a small copy of it must give the gradients that it gives whole."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from loadmaster.config.errors import first_line
from loadmaster.config.fallback import ShortcutError, raise_unless_refusal
from loadmaster.data.batching.collation import dummy_batch
from loadmaster.models.builder import ModelSpec
from loadmaster.models.skeleton import TinyModelError, isolated
from loadmaster.parallel.pipeline.stage import Stage, header_of, tensors_of

_TOLERANCE = 1e-4


def why_not_staged(spec: ModelSpec, stages: Mapping[str, int], count: int) -> str | None:
    with isolated():
        try:
            model = spec.tiny(torch.device("cpu"))
        except TinyModelError as error:
            return f"its cuts cannot be checked, since {error.problem}"
        try:
            return _difference(model, stages, count)
        except Exception as error:  # A model whose blocks talk past each other may fail in any way.
            raise_unless_refusal(error)
            return f"a small copy of the model fails when it is cut into stages ({first_line(error)})"


def _difference(model: Any, stages: Mapping[str, int], count: int) -> str | None:
    inputs = dummy_batch(model.config, packed=False).inputs | {"use_cache": False}
    parts = [Stage(_sharing_weights(model), stages, number) for number in range(count)]
    whole = model(**inputs).loss
    whole.backward()

    def through_all(reads: list[set[str]]) -> Any:
        crossing: Any = {}
        for part in parts:
            with part.noting_reads() as read:
                crossing = part.run(lambda part=part: part.model(**inputs).loss, crossing, part is parts[-1])  # type: ignore[misc]
            reads.append(read)
            try:
                header_of(crossing)
            except (TypeError, AttributeError) as error:  # What pickle raises for an object that it cannot take.
                raise ShortcutError(f"a block's output cannot be sent: {first_line(error)}") from None
        return crossing

    reads: list[set[str]] = []
    with torch.no_grad():
        through_all(reads)
    for part in parts:
        part.release_unread(reads)
    (loss,) = tensors_of(through_all([]))
    loss.backward()

    cause = "when a small copy of the model is cut into stages, since its blocks share more than their outputs"
    if not torch.isclose(loss, whole, rtol=_TOLERANCE):
        return f"the loss changes from {whole.item():.6g} to {loss.item():.6g} {cause}"
    copies = [dict(part.model.named_parameters()) for part in parts]
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    noise = _TOLERANCE**2 * torch.nn.utils.get_total_norm(expected.values())
    for name, gradient in expected.items():
        found = sum(each[name].grad for each in copies if each[name].grad is not None)
        if not (found - gradient).norm() <= _TOLERANCE * gradient.norm() + noise:
            return f"the gradient of {name} changes {cause}"
    return None


def _sharing_weights(model: Any) -> Any:
    """Copy the model, with gradients of its own over the same memory."""
    aliases = {id(each): torch.nn.Parameter(each.data, each.requires_grad) for each in model.parameters()}
    return copy.deepcopy(model, aliases)
