"""`single`, and what the other engines change of it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from loadmaster.config.errors import Log
from loadmaster.config.job import Job
from loadmaster.config.plan import Plan
from loadmaster.config.precision import PRECISIONS
from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.batching.feed import Batching, Feed, Share
from loadmaster.data.store import Examples
from loadmaster.kernels.registry import tune
from loadmaster.models.builder import load_for_training
from loadmaster.parallel.device_map.dispatch import DeviceMap
from loadmaster.tasks.objective import Objective, Route


@dataclass(frozen=True, kw_only=True)
class RankContext:
    """What a rank is to do, and where."""

    model: str
    job: Job
    plan: Plan
    pad_id: int
    rank: int
    device: torch.device
    log: Log
    steps: int = 0  # Of the whole run.
    media: MicroBatch | None = None  # An example, if the model is loaded with its towers.


class Engine:
    """The whole model on one device. Under other layouts, every rank calls each method together."""

    gradient_divisor = 1
    holds_whole_model = True  # So that the first rank can save it by itself.
    lockstep = False

    def __init__(self, context: RankContext) -> None:
        self.context = context
        self.model = self.load()
        self.objective, self.batching = self.tune()
        self.parameters = trainable(self.model)

    def load(self) -> Any:
        context, precision = self.context, PRECISIONS[self.context.plan.precision]
        return load_for_training(
            context.model, context.job, precision, self.placement(), context.log, bool(context.media)
        )

    def placement(self) -> torch.device | DeviceMap:
        return self.context.device

    def tune(self, route: Route | None = None) -> tuple[Objective, Batching]:
        context = self.context
        return tune(
            self.model, context.plan, context.pad_id, context.device, context.steps, context.log, context.media, route
        )

    def feed(self, examples: Examples) -> Feed:
        shares = [device.share for device in self.context.plan.devices]
        return Feed(examples, self.batching, self.context.rank, shares, self.lockstep)

    def accumulate(self, share: Share, weight: Tensor, after_pass: Callable[[], None]) -> Tensor:
        summed = torch.zeros((), device=self.context.device)
        for place, batch in enumerate(share.micro_batches):
            with self.micro_step(last=place == len(share.micro_batches) - 1):
                loss = self.loss(batch, weight) * (place < share.counted)
                loss.backward(weight.to(loss.device))
            summed += loss.detach().to(summed.device)
            after_pass()
        return summed

    def micro_step(self, last: bool) -> contextlib.AbstractContextManager[object]:
        """Surrounds a forward and backward pass."""
        return contextlib.nullcontext()

    def loss(self, batch: MicroBatch, weight: Tensor) -> Tensor:
        return self.objective(batch, weight)

    def gradient_norm(self) -> Tensor:
        return nn.utils.get_total_norm([each.grad for each in self.parameters.values() if each.grad is not None])

    def score(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Each batch's summed loss, without gradients. Of the ranks that share a batch, all but one answer 0."""
        return [self.objective(batch) for batch in batches]

    def generate(self, **inputs: Any) -> Tensor:
        with self.objective.precision.autocast(self.context.device):
            return self.model.generate(**inputs)

    def held_bytes(self) -> int:
        """Of this rank's tensors, before the first step."""
        storages = [self.local(each).untyped_storage() for each in (*self.model.parameters(), *self.model.buffers())]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's part of a weight, or of its gradient."""
        return tensor.detach()

    def statistics(self) -> dict[str, Tensor]:
        """What training changes besides the weights: batch norm's running figures."""
        return {name: buffer for name, buffer in self.model.named_buffers() if ".running_" in name}

    def placed(self, name: str, part: Tensor) -> Tensor:
        """This rank's part of a weight, or of state of its shape, with its place in the whole."""
        return part

    def export(self, wanted: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Whole weights, one at a time, each on exactly one rank."""
        weights = dict(self.model.named_parameters())
        return ((name, weights[name].detach()) for name in wanted if self.context.rank == 0)


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
