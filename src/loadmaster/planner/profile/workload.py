"""A job's examples as the planner sees them: the longest for memory, the typical for time."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadmaster.config.job import Job
from loadmaster.data.batching.division import Batching
from loadmaster.data.batching.feed import Feed, count_steps, order_steps
from loadmaster.data.store import Examples, Indices, sequences_of
from loadmaster.planner.cost.context import Load
from loadmaster.planner.profile.batches import sample_of
from loadmaster.planner.profile.config import Lengths

_SAMPLED_SEQUENCES = 1024  # Over the steps whose division is tried.
_MAX_SAMPLED_STEPS = 8
_STEPS_A_SAMPLE = 31  # Where examples have several sequences, steps differ so widely that each sample is a median.


@dataclass(frozen=True)
class Workload:
    job: Job
    encoder_decoder: bool
    whole_micro_batches: bool
    longest: Lengths
    typical: Lengths
    step_tokens: float  # Real ones, on average.
    evaluated: Lengths | None
    examples: Examples | None = None  # None if every example is taken to be of full length.

    @classmethod
    def of_full_length(cls, job: Job, length: int, encoder_decoder: bool, whole_micro_batches: bool) -> "Workload":
        lengths = Lengths(length, length, length - (not encoder_decoder))
        tokens = job.batch_size * length * (1 + encoder_decoder)
        evaluated = lengths if job.eval_data or job.eval_split else None
        return cls(job, encoder_decoder, whole_micro_batches, lengths, lengths, tokens, evaluated)

    @classmethod
    def of_examples(
        cls, job: Job, examples: Examples, held_out: Examples | None, encoder_decoder: bool, whole_micro_batches: bool
    ) -> "Workload":
        assert job.max_length is not None
        columns = np.array([examples.input_lengths, examples.label_lengths, examples.labelled], dtype=np.float64)
        if whole_micro_batches:
            columns = _of_longest_sequences(columns, examples)
        # Attention costs the square of a length, so the example that a typical token lies in is the measure.
        stretch = (columns[0] ** 2).mean() / columns[0].mean() ** 2
        inputs, labels, labelled = (max(1, round(mean * stretch)) for mean in columns.mean(axis=1))
        typical = Lengths(inputs, labels, labelled, sample_of(examples, examples.media_sizes.mean() * stretch))
        steps = math.ceil(examples.split.examples / job.batch_size)
        evaluated = held_out and _longest(held_out)
        if evaluated and encoder_decoder:
            generated = held_out.generation_limit(job.max_length) if held_out else 0
            evaluated = evaluated._replace(labels=generated, labelled=generated)
        tokens = float(columns[: 1 + encoder_decoder].sum()) / steps
        return cls(
            job, encoder_decoder, whole_micro_batches, _longest(examples), typical, tokens, evaluated or None, examples
        )

    @property
    def width(self) -> int:
        """The tokens of the longest example, as a micro-batch's tokens are counted."""
        return max(self.longest.inputs, self.longest.labels)

    @property
    def steps(self) -> int | None:
        return count_steps(self.examples.split.examples, self.job) if self.examples else self.job.steps

    @functools.cached_property
    def batch_size(self) -> int:
        """The most sequences that a step can have. A stock loop makes one of each example."""
        if self.examples is None:
            return self.job.batch_size
        counts = np.sort(np.diff(self.examples.bounds))[-self.job.batch_size :]
        return len(counts) if self.whole_micro_batches else int(counts.sum())

    def load(self, batching: Batching, shares: Sequence[float], tokens: int) -> Load:
        room = max(1, tokens // self.width)
        if self.whole_micro_batches:
            # Every rank runs the same number of whole micro-batches, each padded to its longest example.
            passes = np.full((1, len(shares)), math.ceil(self.batch_size / room / len(shares)), dtype=np.float64)
            size = np.full_like(passes, room * self._padded_length(room) / self._typical_tokens)
            return Load(passes, size, room, int(passes.max()))
        if self.examples is None or not self._sampled_steps:
            return self._even_load(shares, tokens)
        feed = self.feed(batching, shares, tokens)
        divisions = list(map(feed.divide, self._sampled_steps))
        passes = np.array([[len(groups) for groups in division] for division in divisions], dtype=np.float64)
        run = np.array(
            [[sum(tokens_run(feed, each) for each in groups) for groups in division] for division in divisions]
        )
        worst = min(max(tokens, self.width), self.batch_size * self.width) / self.width
        max_passes = max(int(passes.max()), *map(len, feed.divide(self._heaviest_step)))
        return Load(passes, run / np.maximum(passes, 1) / self._typical_tokens, worst, max_passes)

    @functools.cached_property
    def _sampled_steps(self) -> list[Indices]:
        """Choose the steps that stand for the run in time, or none if steps are too large to divide here."""
        assert self.examples is not None
        lengths, examples = self.examples.input_lengths, self.examples.split.examples
        sequences = min(self.job.batch_size, examples) * len(lengths) // examples
        count = min(_MAX_SAMPLED_STEPS, _SAMPLED_SEQUENCES // sequences)
        drawn = itertools.islice(
            order_steps(self.examples.bounds, self.job), count * (_STEPS_A_SAMPLE if len(lengths) > examples else 1)
        )
        steps = sorted((step.indices for step in drawn), key=lambda indices: lengths[indices].sum())
        count = min(count, len(steps))
        return [steps[(2 * number + 1) * len(steps) // (2 * count)] for number in range(count)]

    @functools.cached_property
    def _heaviest_step(self) -> Indices:
        """The longest examples, which may all fall into one step."""
        assert self.examples is not None
        widths = np.maximum(self.examples.input_lengths, self.examples.label_lengths)
        bounds = self.examples.bounds
        return sequences_of(bounds, np.argsort(np.add.reduceat(widths, bounds[:-1]))[-self.job.batch_size :])

    def feed(self, batching: Batching, shares: Sequence[float], tokens: int) -> Feed:
        assert self.examples is not None
        return Feed(self.examples, replace(batching, max_tokens=tokens), 0, shares)

    @property
    def _typical_tokens(self) -> int:
        return self.typical.inputs + self.typical.labels * self.encoder_decoder

    def _even_load(self, shares: Sequence[float], tokens: int) -> Load:
        """Deal out examples that are all alike, so that the last rank finishes as early as it can."""
        speeds = np.array(shares) / sum(shares)
        counts = np.floor(self.batch_size * speeds + 1e-9)
        for _ in range(self.batch_size - int(counts.sum())):
            counts[((counts + 1) / speeds).argmin()] += 1
        each = self.step_tokens / self.batch_size / self._typical_tokens  # An example, in typical ones.
        room = max(1, int(tokens / (each * max(self.typical[:2]))))
        passes = np.ceil(counts / room)
        size = counts / np.maximum(passes, 1)
        worst = max(tokens / self.width, 1) if self.examples else float(np.ceil(size).max())
        max_passes = math.ceil(counts.max() / max(1, tokens // self.width)) if self.examples else passes.max()
        return Load(passes[None], size[None] * each, worst, int(max_passes))

    def _padded_length(self, rows: int) -> float:
        """Estimate the expected longest of so many random examples, over both sides."""
        if self.examples is None:
            return self._typical_tokens
        sides = [self.examples.input_lengths, self.examples.label_lengths][: 1 + self.encoder_decoder]
        chances = np.diff(np.linspace(0, 1, self.examples.split.examples + 1) ** rows)
        return float(sum(np.sort(_of_longest_sequences(side, self.examples)) @ chances for side in sides))


def tokens_run(feed: Feed, group: Indices) -> int:
    """Count a micro-batch's tokens, with its padding."""
    widths = feed.widths(group)
    return int(widths.sum() if feed.batching.packed else widths.max(axis=0).sum() * len(group))


def _of_longest_sequences(lengths: NDArray[Any], examples: Examples) -> NDArray[Any]:
    """Give each example's length in a stock loop, which runs a conversation as one sequence."""
    return np.maximum.reduceat(lengths, examples.bounds[:-1], axis=-1)


def _longest(examples: Examples) -> Lengths:
    """Return the longest example, as if labelled throughout: a micro-batch of shorter examples may well be."""
    inputs, labels = int(examples.input_lengths.max()), int(examples.label_lengths.max())
    return Lengths(
        inputs,
        labels,
        labels if labels == examples.labelled.max() else labels - 1,
        sample_of(examples, int(examples.media_sizes.max())),
    )
