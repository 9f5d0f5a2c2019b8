"""Which examples make each optimizer step. Only the job decides this, never the devices."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loadmaster.data.store import Indices
from loadmaster.job import Job


@dataclass(frozen=True)
class StepExamples:
    number: int  # From 1.
    epoch: float  # Epochs done once this step is.
    indices: Indices
    ends_epoch: bool


def count_steps(examples: int, job: Job) -> int:
    return job.steps or max(1, math.ceil(round(job.epochs * math.ceil(examples / job.batch_size), 6)))


def order_steps(examples: int, job: Job) -> Iterator[StepExamples]:
    """An epoch's last step is as short as it falls: no example is dropped or repeated."""
    return itertools.islice(_endless_steps(examples, job), count_steps(examples, job))


def _endless_steps(examples: int, job: Job) -> Iterator[StepExamples]:
    numbers = itertools.count(1)
    for epoch in itertools.count():
        order = np.arange(examples, dtype=np.int64)
        if job.shuffle:
            np.random.default_rng([job.seed, epoch, 1]).shuffle(order)
        for start in range(0, examples, job.batch_size):
            end = min(start + job.batch_size, examples)
            yield StepExamples(next(numbers), epoch + end / examples, order[start:end], end == examples)
