"""Generation under a pipeline: all stages run `generate` together, and each broadcasts what its part gave."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import Cache, EncoderDecoderCache

from loadmaster.parallel.pipeline.stage import Stage, blank_header, empty_payload, header_of, tensors_of


class PipelineGeneration:
    def __init__(self, stage: Stage, device: torch.device, group: dist.ProcessGroup) -> None:
        self._stage, self._device, self._group = stage, device, group
        self._last = group.size() - 1
        names = list(stage.stages)
        runs = {(name.rpartition(".")[0], stage.stages[name]): name for name in names}
        self._run_ends = set(runs.values())  # The last block that a stage has of a stack.
        self._following = dict(zip(names, [*list(stage.stages.values())[1:], self._last], strict=True))
        self._received: Any = None

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        stage, model = self._stage, self._stage.model
        with contextlib.ExitStack() as stack:
            stage.generation = self
            stack.callback(setattr, stage, "generation", None)
            stack.enter_context(model.register_forward_hook(self._share_logits))
            if stage.number != self._last:
                head = model.get_output_embeddings()
                width = len(head.weight)
                stack.callback(setattr, head, "forward", head.forward)
                head.forward = lambda hidden: hidden.new_zeros(*hidden.shape[:-1], width)
            yield

    def block(self, name: str, forward: Callable[..., Any], given: Any, named: Any) -> Any:
        owner = self._stage.stages[name]
        if owner == self._stage.number:
            output = forward(*given, **named)
            return self._broadcast(output, owner) if name in self._run_ends else output
        if name.endswith(".0"):
            _advance_cache([*given, *named.values()], given[0])
        output = self._broadcast(None, owner) if self._received is None else self._received
        self._received = None if name in self._run_ends else output
        return output

    def encoder_output(self, output: Any) -> Any:
        """Broadcast the encoder's output from the next block's stage, which holds such layers as a final norm."""
        return self._broadcast(output, self._following[self._stage.encoder_blocks[-1]])

    def _share_logits(self, model: Any, given: Any, outputs: Any) -> None:
        outputs.logits = self._broadcast(outputs.logits, self._last)

    def _broadcast(self, payload: Any, owner: int) -> Any:
        """Return the owner's payload on every stage."""
        own = owner == self._stage.number
        header = header_of(payload) if own else blank_header()
        dist.broadcast(header, group=self._group, group_src=owner)
        payload = payload if own else empty_payload(header, self._device)
        for tensor in tensors_of(payload):
            dist.broadcast(tensor.contiguous(), group=self._group, group_src=owner)
        return payload


def _advance_cache(arguments: list[Any], hidden: Tensor) -> None:
    """Lengthen the cache's first layer, which another stage fills. A model counts its past tokens there."""
    for cache in arguments:
        if isinstance(cache, Cache):
            keys = hidden.new_zeros(len(hidden), 1, hidden.shape[1], 1)
            (cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache).update(keys, keys, 0)
