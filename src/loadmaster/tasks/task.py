"""What a task defines, and the forward pass that it computes its loss from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from loadmaster.config.job import Job
from loadmaster.config.pretrained.source import ModelSource
from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.media.attachments import MediaReader
from loadmaster.data.readers.records import Record
from loadmaster.data.schema.formats import Format
from loadmaster.data.store import Examples, Indices
from loadmaster.data.summary import DataSummary
from loadmaster.kernels.cross_entropy import chunk_rows, run_without_logits, summed_cross_entropy

TextMetrics = Callable[[dict[int, list[int]], Examples], dict[str, float]]  # Of generated ids, by held-out sequence.


@dataclass
class ForwardPass:
    """One micro-batch. The model runs once, when something is first asked of it."""

    model: Any
    batch: MicroBatch
    chunked: bool
    device_kind: str
    loss_scale: Tensor | None  # The gradient that the loss will receive, or None when evaluating.

    @property
    def targets(self) -> Tensor:
        """[labelled]: the token to predict at each labelled position."""
        return self.batch.targets

    @property
    def sequences(self) -> Tensor:
        """[labelled]: which of the micro-batch's sequences each labelled position is in, counting from 0."""
        positions, lengths = self.batch.positions, self.batch.documents
        if not lengths:
            return positions // self.batch.inputs["labels"].shape[1]
        return torch.bucketize(positions, positions.new_tensor(lengths).cumsum(0), right=True)

    def auxiliary_loss(self) -> Tensor:
        """Return what the model adds to its mean cross-entropy, such as a router's balancing term, or else 0."""
        if self.chunked:
            return self._outputs.auxiliary_loss.float()
        return self._outputs.loss.float() - cross_entropy(self.logits(), self.targets)

    def logits(self) -> Tensor:
        """Compute the [labelled, vocabulary] logits in fp32, all at once."""
        if self.chunked:
            return self._outputs.logits(self._outputs.hidden[self.batch.positions]).float()
        return self._outputs.logits.flatten(0, 1)[self.batch.positions].float()

    def cross_entropy(self) -> Tensor:
        """Sum the cross-entropy of the targets, where the plan allows without ever holding all logits.

        A router's auxiliary loss counts once for each target, so a step of one micro-batch has the model's own loss.
        """
        outputs, count = self._outputs, len(self.targets)
        if not self.chunked:
            return outputs.loss.float() * count
        rows = chunk_rows(outputs.vocabulary, self.device_kind)
        loss = summed_cross_entropy(outputs, self.batch.positions, self.targets, rows, self.loss_scale)
        return loss + self.auxiliary_loss() * count

    @cached_property
    def _outputs(self) -> Any:
        inputs = self.batch.inputs | {"use_cache": False}
        return run_without_logits(self.model, inputs) if self.chunked else self.model(**inputs)


class Task(ABC):
    """A training objective. It runs under every layout, and the planner traces its loss."""

    @abstractmethod
    def columns(self, first: Record, job: Job, encoder_decoder: bool, media: MediaReader | None) -> Format:
        """Choose which columns hold what, from a file's first record."""

    @abstractmethod
    def model_class(self, source: ModelSource, media: bool) -> Any:
        """Choose the auto class of transformers to train. With `media`, the data has images or clips."""

    @abstractmethod
    def loss(self, forward: ForwardPass) -> Tensor:
        """Return the loss summed over a micro-batch. A mean would change with the plan."""

    @abstractmethod
    def count(self, examples: Examples) -> Indices:
        """Count each sequence's terms in that sum. A sum is divided by the count of its whole step or split."""

    def metrics(self, forward: ForwardPass) -> dict[str, Tensor]:
        """Return the sums to report on held-out data. Without a "loss" among them, the model runs again for it."""
        return {"loss": self.loss(forward)}

    def text_metrics(self, model: Any, job: Job, tokenizer: str, summary: DataSummary) -> TextMetrics | None:
        """Set the model up to generate, and return what scores its text, or None to generate nothing."""
        return None
