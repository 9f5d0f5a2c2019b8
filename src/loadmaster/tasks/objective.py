"""A micro-batch's loss, by the fastest route that is exact for the model."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.config.precision import Precision
from loadmaster.data.batching.collation import MicroBatch
from loadmaster.kernels.cross_entropy import chunk_rows, summed_cross_entropy
from loadmaster.kernels.deferred_logits import run_without_logits
from loadmaster.kernels.masks import padding_known
from loadmaster.kernels.packed_attention import documents_of


@dataclass(frozen=True)
class Route:
    packed: bool  # Rows without padding; else groups of like length.
    chunked: bool  # Logits for labelled positions only; else the model's own loss.


PLAIN_ROUTE = Route(packed=False, chunked=False)


class Objective(nn.Module):
    """The module that a layout wraps."""

    def __init__(
        self, model: Any, route: Route, precision: Precision, device: torch.device, tuned_for: str = ""
    ) -> None:
        """`tuned_for` is the kind of device that a shape-only run on the CPU stands for."""
        super().__init__()
        self.model = model
        self.route = route
        self.precision = precision
        self.device = device
        self._device_kind = tuned_for or device.type

    def forward(self, batch: MicroBatch, weight: Tensor | None = None) -> Tensor:
        """The loss summed over the batch's labels. Training must call `backward(weight)` on it.

        An auxiliary loss counts once for each label, so a step of one micro-batch has the model's own loss.
        """
        loss = self._loss(batch, weight)
        if weight is not None and not loss.requires_grad:
            # Only a tower is trained, and this batch has no image. Other ranks wait for its backward pass.
            loss = loss + 0 * next(each for each in self.parameters() if each.requires_grad).sum()
        return loss

    def _loss(self, batch: MicroBatch, weight: Tensor | None) -> Tensor:
        batch = batch.cast(self.precision.compute).to(self.device)
        inputs = batch.inputs | {"use_cache": False}
        # A tower has padding of its own, which the host does not know.
        masks = contextlib.nullcontext() if batch.media else padding_known(batch.padded)
        with self.precision.autocast(self.device), documents_of(batch.documents), masks:
            if not self.route.chunked:
                return self.model(**inputs).loss.float() * len(batch.targets)
            deferred = run_without_logits(self.model, inputs)
            rows = chunk_rows(deferred.vocabulary, self._device_kind)
            loss = summed_cross_entropy(deferred, batch.positions, batch.targets, rows, weight)
            return loss + deferred.auxiliary_loss.float() * len(batch.targets)
