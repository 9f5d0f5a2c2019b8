"""Running a model without its logits, and computing them later for chosen positions.

The output head is given no positions, and its empty output records whatever the model then does to it:
a soft cap, a scale, a bias. Replaying that on real positions gives the model's own logits, with no code
for any architecture. The model's cross-entropy on the empty logits counts as zero, so the loss that it
returns is its auxiliary terms alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.config.fallback import ShortcutError
from loadmaster.kernels.compat import plain_tensor_functions


@dataclass(frozen=True)
class DeferredLogits:
    hidden: Tensor  # [positions, width]: what the head would have been given.
    logits: Callable[[Tensor], Tensor]  # [n, width] -> [n, vocabulary]
    vocabulary: int
    parameters: list[Tensor]  # The tensors in `logits` that need a gradient.
    auxiliary_loss: Tensor


def run_without_logits(model: Any, inputs: dict[str, Any]) -> DeferredLogits:
    """Raises ShortcutError for a model whose loss is not a plain cross-entropy of its head's output."""
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        raise ShortcutError("the model has no output head")
    hidden: list[Tensor] = []

    def withhold(_: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        hidden.append(arguments[0])
        return (arguments[0].detach()[:1, :0],)

    def record(_: nn.Module, arguments: Any, empty: Tensor) -> Tensor:
        return _recording(empty, lambda logits: logits, [each for each in head.parameters() if each.requires_grad])

    with head.register_forward_pre_hook(withhold), head.register_forward_hook(record):
        outputs = model(**inputs)
    plain_loss = isinstance(outputs.loss, Tensor) and not isinstance(outputs.loss, _Recording)
    if len(hidden) != 1 or not isinstance(outputs.logits, _Recording) or not plain_loss:
        raise ShortcutError("the model's loss is not a plain cross-entropy of its output head")
    replay = outputs.logits.replay
    return DeferredLogits(
        hidden=hidden[0].flatten(0, 1),
        logits=lambda rows: replay(head(rows[None])).squeeze(0),
        vocabulary=outputs.logits.shape[-1],
        parameters=list({id(each): each for each in outputs.logits.parameters}.values()),
        auxiliary_loss=outputs.loss,
    )


class _Recording(Tensor):
    """Empty logits, with the function that leads to them from the head's output."""

    replay: Callable[[Tensor], Tensor]
    parameters: list[Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch.no_grad(), plain_tensor_functions():
            if func is nn.functional.cross_entropy:
                if kwargs.get("label_smoothing") or kwargs.get("weight") is not None:
                    raise ShortcutError("the model's cross-entropy is smoothed or weighted")
                return torch.zeros((), device=args[0].device)
            result = func(*args, **kwargs)
            changed = args[0] if func is Tensor.__setitem__ else result
            if not isinstance(changed, Tensor):
                return result
            sources = [each.replay if isinstance(each, _Recording) else _constant(each) for each in args]
            parameters = [parameter for each in args for parameter in _parameters_of(each)]

            def replay(logits: Tensor) -> Tensor:
                values = [source(logits) for source in sources]
                output = func(*values, **kwargs)
                return values[0] if output is None else output

            return _recording(changed, replay, parameters)


def _recording(empty: Tensor, replay: Callable[[Tensor], Tensor], parameters: list[Tensor]) -> _Recording:
    # What was changed in place keeps its identity, since the model still holds it.
    recording = empty if isinstance(empty, _Recording) else empty.detach().as_subclass(_Recording)
    recording.replay, recording.parameters = replay, parameters
    return recording


def _constant(value: Any) -> Callable[[Tensor], Any]:
    return lambda _: value


def _parameters_of(value: Any) -> list[Tensor]:
    if isinstance(value, _Recording):
        return value.parameters
    return [value] if isinstance(value, Tensor) and value.requires_grad else []
