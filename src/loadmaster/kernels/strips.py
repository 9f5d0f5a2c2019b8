"""Causal attention for a packed row on processors where oneDNN multiplies faster than torch's BLAS.

torch's CPU kernel uses that BLAS, and up to 512 tokens it also computes the half that is masked. Here a strip of
queries, of all heads that share a key head, meets only the keys up to its end. Weights are worked out again in the
backward pass. It is one operator, so a run with no weights does not walk through the strips.

Queries, keys, values and the result are [tokens, heads, width], in fp32.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from loadmaster.kernels.compat import onednn_linear, softmax_backward
from loadmaster.tracing.compat import cpu_attention, cpu_attention_backward
from loadmaster.tracing.operators import STRIP_TOKENS

# With fewer rows of queries, calls cost more than they save. With more threads, so does sharing out each product.
_MIN_ROWS = 450
_MAX_THREADS = 4


@torch.library.custom_op("loadmaster::attend_in_strips", mutates_args=())
def attend_in_strips(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float
) -> tuple[Tensor, Tensor]:
    """Also gives the softmax's logarithmic sums, [tokens, heads], for the documents that torch's kernel takes."""
    outputs, sums = _results(query, key, value, lengths, scale)
    for document, in_strips in _documents(query, key, lengths):
        if not in_strips:
            _copy((outputs, sums), document, cpu_attention(*_as_batch((query, key, value), document), scale=scale))
            continue
        for strip, seen, head, group in _strips(document, query, key):
            weights = _weights(query[strip, group] * scale, key[seen, head])
            outputs[strip, group] = onednn_linear(weights, value[seen, head].contiguous().T)
    return outputs, sums


@torch.library.custom_op("loadmaster::attend_in_strips_backward", mutates_args=())
def _gradients(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    outputs: Tensor,
    sums: Tensor,
    lengths: list[int],
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    of_query, of_key, of_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
    for document, in_strips in _documents(query, key, lengths):
        if not in_strips:
            known = _as_batch((gradient, query, key, value, outputs, sums), document)
            _copy((of_query, of_key, of_value), document, cpu_attention_backward(*known, scale=scale))
            continue
        for strip, seen, head, group in _strips(document, query, key):
            queries, keys = query[strip, group] * scale, key[seen, head].contiguous()
            received, weights = gradient[strip, group].contiguous(), _weights(queries, keys)
            of_scores = softmax_backward(onednn_linear(received, value[seen, head].contiguous()), weights)
            of_query[strip, group] = onednn_linear(of_scores, keys.T).mul_(scale)
            # Transposed, so that the operand which oneDNN copies is the small one.
            of_key[seen, head].add_(onednn_linear(queries.flatten(0, 1).T, of_scores.flatten(0, 1).T).T)
            of_value[seen, head].add_(onednn_linear(received.flatten(0, 1).T, weights.flatten(0, 1).T).T)
    return of_query, of_key, of_value


def _documents(query: Tensor, key: Tensor, lengths: list[int]) -> Iterator[tuple[slice, bool]]:
    group, few_threads = query.shape[1] // key.shape[1], torch.get_num_threads() <= _MAX_THREADS
    for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
        yield slice(start, end), few_threads and (end - start) * group >= _MIN_ROWS


def _strips(document: slice, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice, int, slice]]:
    """The queries' tokens, the tokens that they see, a key head, and its query heads."""
    group = query.shape[1] // key.shape[1]
    for head, start in itertools.product(range(key.shape[1]), range(document.start, document.stop, STRIP_TOKENS)):
        end = min(start + STRIP_TOKENS, document.stop)
        yield slice(start, end), slice(document.start, end), head, slice(head * group, (head + 1) * group)


def _weights(queries: Tensor, keys: Tensor) -> Tensor:
    """[tokens, group, keys], for the queries of the last keys."""
    scores, count = onednn_linear(queries, keys.contiguous()), len(queries)
    scores[..., -count:].add_(scores.new_full((count, count), -torch.inf).triu_(1)[:, None])
    return scores.softmax(dim=-1)


def _as_batch(tensors: tuple[Tensor, ...], document: slice) -> list[Tensor]:
    return [each[None, document].transpose(1, 2) for each in tensors]


def _copy(destinations: tuple[Tensor, ...], document: slice, batches: tuple[Tensor, ...]) -> None:
    for destination, batch in zip(_as_batch(destinations, document), batches, strict=True):
        destination.copy_(batch)


def _results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_zeros(query.shape[:2])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.settings = inputs[3:]


attend_in_strips.register_fake(_results)
attend_in_strips.register_autograd(
    lambda ctx, gradient, _: (*_gradients(gradient, *ctx.saved_tensors, *ctx.settings), None, None), setup_context=_keep
)
_gradients.register_fake(lambda gradient, *states: tuple(map(torch.empty_like, states[:3])))
