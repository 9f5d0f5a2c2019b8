"""The task's metrics on held-out data. Ranks exchange sums and generated ids, never logits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from loadmaster.data.batching.collation import MicroBatch
from loadmaster.data.batching.feed import Feed
from loadmaster.parallel.collectives import gather
from loadmaster.parallel.engine import Engine
from loadmaster.tasks.task import TextMetrics
from loadmaster.training.events import Evaluation

_EXAMPLES_DIVIDED_AT_ONCE = 512
_MICRO_BATCHES_AT_ONCE = 16  # Enough to keep a pipeline busy.


@dataclass(frozen=True)
class Evaluator:
    engine: Engine
    feed: Feed
    text_metrics: TextMetrics | None
    after_micro_batch: Callable[[], None]

    @torch.no_grad()
    def evaluate(self, step: int, between: Callable[[], None]) -> Evaluation:
        """Score the held-out data. At step 0 nothing is generated. All ranks call `between` together, now and then."""
        engine, examples, text_metrics = self.engine, self.feed.examples, self.text_metrics if step else None
        sums: dict[str, Tensor] = {}
        generated: dict[int, list[int]] = {}
        engine.model.eval()
        for start in range(0, len(examples), _EXAMPLES_DIVIDED_AT_ONCE):
            between()
            groups, counted = self.feed.turns(np.arange(start, min(start + _EXAMPLES_DIVIDED_AT_ONCE, len(examples))))
            for first in range(0, len(groups), _MICRO_BATCHES_AT_ONCE):
                batches = [self.feed.collate(group) for group in groups[first : first + _MICRO_BATCHES_AT_ONCE]]
                for place, (batch, metrics) in enumerate(zip(batches, engine.score(batches), strict=True), first):
                    ids = self._generate(batch) if text_metrics else []
                    if place < counted:
                        sums |= {name: sums.get(name, 0) + each.double() for name, each in metrics.items()}
                        generated |= zip(groups[place].tolist(), ids, strict=False)
                    self.after_micro_batch()
        engine.model.train()
        scores: dict[str, float] = {}
        for their_sums, their_ids in gather(({name: each.item() for name, each in sums.items()}, generated)):
            scores |= {name: scores.get(name, 0) + each for name, each in their_sums.items()}
            generated |= their_ids
        scores = {name: each / int(self.feed.loss_terms.sum()) for name, each in scores.items()}
        if text_metrics and engine.context.rank == 0:
            scores |= text_metrics(generated, examples)
        return Evaluation.of(step, scores)

    def _generate(self, batch: MicroBatch) -> list[list[int]]:
        """Generate with the model's own settings, without sampling."""
        engine, context = self.engine, self.engine.context
        inputs = batch.cast(context.precision.compute).to(engine.device).inputs
        inputs = {name: tensor for name, tensor in inputs.items() if name != "labels"}
        assert context.job.max_length is not None
        limit = self.feed.examples.generation_limit(context.job.max_length)
        return engine.generate(**inputs, max_new_tokens=limit, do_sample=False, num_return_sequences=1).tolist()
