"""CUDA's variable-length flash operators on the CPU, so that torch's own derivative for them runs without a GPU.

They refuse what `mha_varlen_fwd` refuses.
"""

import contextlib
import itertools

import torch


def _attention(query, key, value, offsets, longest, causal, scale):
    assert query.dtype == key.dtype == value.dtype in {torch.float16, torch.bfloat16}
    assert query.ndim == 3 and key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 256 and query.shape[2] % 8 == 0
    assert all(each.stride(-1) == 1 for each in (query, key, value))
    assert offsets.dtype == torch.int32 and offsets[0] == 0 and offsets[-1] == len(query)
    assert offsets.diff().max() <= longest
    scale = query.shape[2] ** -0.5 if scale is None else scale
    queries, keys, values = (
        each.float().repeat_interleave(query.shape[1] // each.shape[1], 1).transpose(0, 1)
        for each in (query, key, value)
    )
    seen = torch.block_diag(*(torch.ones(b - a, b - a) for a, b in itertools.pairwise(offsets.tolist())))
    scores = (queries @ keys.mT * scale).masked_fill((seen.tril() if causal else seen) == 0, -torch.inf)
    return queries, keys, values, scores, scale


@torch.autocast("cpu", enabled=False)
def forward(query, key, value, offsets, _, longest, __, dropout, causal, debug, scale=None):
    *_, values, scores, _ = _attention(query, key, value, offsets, longest, causal, scale)
    outputs = torch.empty_like(query).copy_((scores.softmax(-1) @ values).transpose(0, 1))
    state = [torch.empty(shape, dtype=torch.uint64) for shape in ((2,), ())]
    return outputs, scores.logsumexp(-1), *state, query.new_empty(0)


@torch.autocast("cpu", enabled=False)
def backward(gradient, query, key, value, outputs, totals, offsets, _, longest, __, dropout, causal, *___, scale=None):
    queries, keys, values, scores, scale = _attention(query, key, value, offsets, longest, causal, scale)
    weights, gradient = (scores - totals[..., None]).exp(), gradient.float().transpose(0, 1)
    of_scores = weights * (gradient @ values.mT - (gradient * outputs.transpose(0, 1)).sum(-1, keepdim=True)) * scale
    by_head = of_scores @ keys, of_scores.mT @ queries, weights.mT @ gradient
    return tuple(
        torch.empty_like(like).copy_(each.unflatten(0, (like.shape[1], -1)).sum(1).transpose(0, 1))
        for each, like in zip(by_head, (query, key, value), strict=True)
    )


@contextlib.contextmanager
def flash_on_the_cpu(forward=forward, backward=backward):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
