"""A task's loss on a model, with the optimizations that the plan names."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.config.devices import BACKENDS
from loadmaster.config.precision import Precision
from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.batching.division import Batching
from loadmaster.kernels.attention import documents_of, padding_known
from loadmaster.kernels.compat import longest_exact_row
from loadmaster.kernels.registry import CHUNKED_LOSS, PACKING
from loadmaster.tasks.task import ForwardPass, Task


@dataclass(frozen=True)
class Objective:
    model: Any
    task: Task
    optimizations: Collection[str]
    precision: Precision
    device: torch.device
    traced_for: str = ""  # The kind of device that a shape-only run on the CPU stands for.

    def __call__(self, batch: MicroBatch, loss_scale: Tensor) -> Tensor:
        """Return the summed loss, on which the caller must call `backward(loss_scale)`."""
        loss = self._run(self.task.loss, batch, loss_scale)
        if not loss.requires_grad:
            # Only a tower is trained, and this batch has no image. Other ranks wait for its backward pass.
            loss = loss + 0 * next(each for each in self.model.parameters() if each.requires_grad).sum()
        return loss

    def metrics(self, batch: MicroBatch) -> dict[str, Tensor]:
        sums = self._run(self.task.metrics, batch, None)
        return sums if "loss" in sums else sums | {"loss": self._run(self.task.loss, batch, None)}

    def batching(self, blocks: list[nn.Module], **limits: Any) -> Batching:
        """Describe how the model takes its examples. `limits` are the fields of `Batching` that the plan sets."""
        embedding = next(self.model.get_input_embeddings().parameters())  # With trained rows, `weight` makes a copy.
        block_weights = sum(each.numel() for block in blocks for each in block.parameters())
        return Batching(
            packed=PACKING in self.optimizations,
            encoder_decoder=self.model.config.is_encoder_decoder,
            longest_row=longest_exact_row(self.model.config),
            pass_tokens=BACKENDS[self.traced_for or self.device.type].pass_tokens,
            label_cost=embedding.numel() / max(block_weights, 1),
            # A block costs about 24 × width² operations a token, and attention 4 × width for each token seen.
            attention_span=6 * embedding.shape[-1],
            **limits,
        )

    def _run[T](self, compute: Callable[[ForwardPass], T], batch: MicroBatch, loss_scale: Tensor | None) -> T:
        batch = batch.cast(self.precision.compute).to(self.device)
        chunked, kind = CHUNKED_LOSS in self.optimizations, self.traced_for or self.device.type
        # A tower has padding of its own, which the host does not know.
        masks = contextlib.nullcontext() if batch.media else padding_known(batch.padded)
        with self.precision.autocast(self.device), documents_of(batch.documents), masks:
            return compute(ForwardPass(self.model, batch, chunked, kind, loss_scale))
