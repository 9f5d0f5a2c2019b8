"""`pipeline`: consecutive blocks on each rank. Ranks in order form a chain, and each chain is a replica."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.batching.feed import Feed, Share
from loadmaster.data.store import Examples
from loadmaster.parallel.collectives import any_rank, gather, joint_norm, sum_gradients, total
from loadmaster.parallel.engine import RankContext, trainable
from loadmaster.parallel.partial import PartialEngine, is_freed
from loadmaster.parallel.pipeline.generation import PipelineGeneration
from loadmaster.parallel.pipeline.schedule import DynamicShapeStage
from loadmaster.parallel.pipeline.stage import Stage, release
from loadmaster.parallel.pipeline.verification import trial_batch


class Pipelined(PartialEngine):
    def __init__(self, context: RankContext) -> None:
        plan = context.plan
        assert plan.stages is not None
        self._count = len(plan.devices) // plan.replicas
        self._replica, number = divmod(context.rank, self._count)
        self._foreign = tuple(f"{name}." for name, stage in plan.stages.items() if stage != number)
        super().__init__(context)
        # Each group costs GPU memory for a communicator, so the same ranks always get the same one.
        group_of: Any = functools.cache(
            lambda ranks: dist.group.WORLD if len(ranks) == everyone else dist.new_group(ranks)
        )
        everyone = len(plan.devices)
        chains = [group_of(tuple(range(first, first + self._count))) for first in range(0, everyone, self._count)]
        self._chain = chains[self._replica]
        total(torch.zeros(1, device=context.device), self._chain)  # NCCL wants every member in a group's first call.
        stage = Stage(self.base, plan.stages, number)
        self._relay, self._chorus = (
            DynamicShapeStage(stage, context.device, self._chain),
            PipelineGeneration(stage, context.device, self._chain),
        )
        self.model.eval()
        with torch.no_grad(), stage.noting_reads() as read:
            self.score([trial_batch(self.base.config, self.objective.route.packed)])
        self.model.train()
        stage.release_unread(gather(read)[: self._count])
        self.parameters = trainable(self.model)

        self._trained = sorted({name for names in gather(list(self.parameters)) for name in names})  # Of all stages.
        self._holders: dict[str, tuple[int, ...]] = {}
        kept = [name for name, weight in self.model.named_parameters() if not (weight.ndim and is_freed(weight))]
        for rank, names in enumerate(gather(kept)):
            self._holders |= {name: (*self._holders.get(name, ()), rank) for name in names}
        # Gradients are summed between replicas, and between the stages that use one tied weight.
        shared = sorted({ranks for name in self._trained if len(ranks := self._holders.get(name, ())) > 1})
        self._reductions = [
            (
                group_of(ranks),
                [each for name, each in self.parameters.items() if self._holders[name] == ranks],
            )
            for ranks in shared
        ]

    def take(self, name: str, weight: nn.Parameter) -> None:
        if name.startswith(self._foreign):
            release(weight)

    def feed(self, examples: Examples) -> Feed:
        shares = [device.share for device in self.context.plan.devices[:: self._count]]
        return Feed(examples, self.batching, self._replica, shares)

    def accumulate(self, share: Share, weight: Tensor, after_pass: Callable[[], None]) -> Tensor:
        def loss(place: int) -> Tensor:
            return self.objective(share.micro_batches[place], weight) * (place < share.counted)

        # Other stages idle during the first forward pass and the last backward pass, so those are the smallest.
        rising = sorted(range(len(share.micro_batches)), key=lambda place: _tokens(share.micro_batches[place]))
        passes = [functools.partial(loss, place) for place in rising[::2] + rising[1::2][::-1]]
        summed = sum(self._relay.run(passes, weight, after_pass), torch.zeros((), device=self.context.device))
        if self._reductions:
            own = self.parameters
            reached = any_rank([name in own and own[name].grad is not None for name in self._trained])
            for group, weights in self._reductions:
                sum_gradients(weights, group)
            for name, used in zip(self._trained, reached, strict=True):
                if name in own and not used:  # One device would not step it.
                    own[name].grad = None
        return total(summed)

    def gradient_norm(self) -> Tensor:
        first = self._replica * self._count
        own = [
            weight
            for name, weight in self.parameters.items()
            if self.context.rank == next(rank for rank in self._holders[name] if rank >= first)
        ]
        return joint_norm(own, self.context.device, self._chain)

    def score(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        losses = self._relay.run([functools.partial(self.objective, batch) for batch in batches], None, lambda: None)
        return losses or [torch.zeros((), device=self.context.device)] * len(batches)

    def generate(self, **inputs: Any) -> Tensor:
        with self._chorus.together():
            return super().generate(**inputs)

    def export(self, wanted: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        weights = dict(self.model.named_parameters())
        return ((name, weights[name].detach()) for name in wanted if self._holders[name][0] == self.context.rank)


def _tokens(batch: MicroBatch) -> int:
    return batch.inputs["input_ids"].numel() + batch.inputs["labels"].numel()
