"""The chunked loss: cross-entropy over the labelled positions only, a chunk of logits at a time.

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

from loadmaster.config.devices import BACKENDS
from loadmaster.config.fallback import ShortcutError
from loadmaster.kernels.compat import plain_tensor_functions
from loadmaster.kernels.compiling import Fusible


@dataclass(frozen=True)
class DeferredLogits:
    hidden: Tensor  # [positions, width]: what the head would have been given.
    logits: Callable[[Tensor], Tensor]  # [n, width] -> [n, vocabulary]
    vocabulary: int
    parameters: list[Tensor]  # The tensors in `logits` that need a gradient.
    auxiliary_loss: Tensor


def run_without_logits(model: Any, inputs: dict[str, Any]) -> DeferredLogits:
    """Run the model but defer its head. Raise ShortcutError unless its loss is a plain cross-entropy of the logits."""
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


_SLICE_LOGITS = 2**24
_TILE_ROWS = 128  # A GPU multiplies this many rows at a time, however few of them there are.
_MIN_CHUNK_ROWS = 128  # With fewer, reading the head's weight takes longer than multiplying by it.


def chunk_rows(vocabulary: int, device_kind: str) -> int:
    backend = BACKENDS[device_kind]
    rows = backend.chunk_logits // vocabulary
    return max(_MIN_CHUNK_ROWS, rows - rows % _TILE_ROWS if backend.is_gpu else rows)


def summed_cross_entropy(
    deferred: DeferredLogits, positions: Tensor, targets: Tensor, rows: int, loss_scale: Tensor | None
) -> Tensor:
    """Sum the loss by chunks. `loss_scale` is the gradient that the sum will receive, or None when evaluating.

    Each chunk's gradient is taken at once, so its logits are neither kept nor computed twice. Knowing the
    scale now keeps that gradient at the size it has in a plain loop, which fp16 depends on.
    """
    hidden = deferred.hidden.index_select(0, positions)
    chunks = zip(hidden.detach().split(rows), targets.split(rows), strict=True)
    if loss_scale is None:
        return torch.stack([_chunk_loss(deferred.logits(chunk), labels)[0] for chunk, labels in chunks]).sum()
    losses, grad_hidden = [], []
    grad_parameters: list[Tensor] = []
    for chunk, labels in chunks:
        loss, (grad_chunk, *others) = _chunk_gradients(deferred, chunk.requires_grad_(), labels, loss_scale)
        losses.append(loss)
        grad_hidden.append(grad_chunk)
        grad_parameters = [total.add_(more) for total, more in zip(grad_parameters, others, strict=False)] or others
        del others  # As large as the head, when that is trained.
    gradients = [torch.cat(grad_hidden), *grad_parameters]
    return _Differentiated.apply(torch.stack(losses).sum(), loss_scale, gradients, hidden, *deferred.parameters)


def _chunk_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_probabilities = logits.log_softmax(dim=-1, dtype=torch.float32)
    return -log_probabilities.gather(1, labels[:, None]).sum(), log_probabilities


def _grads_in_fp32(logits: Tensor, labels: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    loss, log_probabilities = _chunk_loss(logits, labels)
    # Softmax minus one-hot, in the buffer that is already there.
    grads = log_probabilities.exp_().scatter_add_(1, labels[:, None], loss.new_full((len(labels), 1), -1))
    return loss, grads.mul_(scales)


def _sliced_grads(logits: Tensor, labels: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the summed loss and its gradient. The fp32 copies are of a slice, so they add little to the results."""
    if logits.dtype == torch.float32:
        return _grads_in_fp32(logits, labels, scales)
    grads, losses = torch.empty_like(logits), []
    rows = max(1, _SLICE_LOGITS // logits.shape[1])
    for *inputs, destination in zip(*(each.split(rows) for each in (logits, labels, scales, grads)), strict=True):
        loss, grad = _grads_in_fp32(*inputs)
        destination.copy_(grad)
        losses.append(loss)
        del grad
    return torch.stack(losses).sum(), grads


def _whole_grads(logits: Tensor, labels: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Compute what `_sliced_grads` does, with nothing in fp32 that a compiler would have to store."""
    totals = logits.float().logsumexp(dim=1, keepdim=True)
    one_hot = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    grads = ((logits.float() - totals).exp() - one_hot.float()) * scales
    return (totals - logits.gather(1, labels[:, None]).float()).sum(), grads.to(logits.dtype)


_grads = Fusible("cross-entropy", _sliced_grads, _whole_grads)


def _chunk_gradients(
    deferred: DeferredLogits, chunk: Tensor, labels: Tensor, loss_scale: Tensor
) -> tuple[Tensor, tuple[Tensor, ...]]:
    logits = deferred.logits(chunk)
    loss, grads = _grads(logits, labels, loss_scale.to(logits.device).expand(len(labels), 1))
    return loss, torch.autograd.grad(logits, [chunk, *deferred.parameters], grads, materialize_grads=True)


class _Differentiated(torch.autograd.Function):
    """A value whose gradients are already known, joined to the graph of its inputs."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, loss_scale: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(loss_scale, *gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, received: Tensor) -> tuple[Tensor | None, ...]:
        loss_scale, *gradients = ctx.saved_tensors
        return None, None, None, *(gradient.mul_(received / loss_scale) for gradient in gradients)
