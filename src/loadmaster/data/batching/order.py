"""Which examples make each optimizer step. Only the job decides this, never the devices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from loadmaster.config.job import Job
from loadmaster.data.store import Indices, sequences_of


@dataclass(frozen=True)
class StepExamples:
    number: int  # From 1.
    epoch: float  # Epochs done once this step is.
    indices: Indices  # Of the examples' sequences.
    ends_epoch: bool


def count_steps(examples: int, job: Job) -> int:
    return job.steps or max(1, math.ceil(round(job.epochs * math.ceil(examples / job.batch_size), 6)))


def order_steps(bounds: Indices, job: Job) -> Iterator[StepExamples]:
    """Draw the steps from a split's `bounds`. An epoch's last is as short as it falls, so nothing is dropped."""
    examples = len(bounds) - 1
    for step in range(count_steps(examples, job)):
        epoch, step_in_epoch = divmod(step, math.ceil(examples / job.batch_size))
        if step_in_epoch == 0:
            order = np.arange(examples, dtype=np.int64)
            if job.shuffle:
                np.random.default_rng([job.seed, epoch, 1]).shuffle(order)
        start = step_in_epoch * job.batch_size
        end = min(start + job.batch_size, examples)
        yield StepExamples(step + 1, epoch + end / examples, sequences_of(bounds, order[start:end]), end == examples)
