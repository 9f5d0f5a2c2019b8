"""Cross-entropy over the labelled positions only, a chunk of logits at a time."""

from typing import Any

import torch
from torch import Tensor

from loadmaster.config.devices import BACKENDS
from loadmaster.kernels.compiling import Fusible
from loadmaster.kernels.deferred_logits import DeferredLogits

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
    """`loss_scale` is the gradient that the sum will receive, or None when evaluating.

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
    """The summed loss and its gradient. The fp32 copies are of a slice, so they hold little beside the results."""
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
    """The same, with nothing in fp32 that a compiler would have to store."""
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
    """Joins a value whose gradients are already known to the graph of its inputs."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, loss_scale: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(loss_scale, *gradients)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, received: Tensor) -> tuple[Tensor | None, ...]:
        loss_scale, *gradients = ctx.saved_tensors
        return None, None, None, *(gradient.mul_(received / loss_scale) for gradient in gradients)
