"""Which examples make each optimizer step, which only the job decides, and one rank's micro-batches for them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from loadmaster.config.job import Job
from loadmaster.data.batching.collation import MediaPrefetch, MicroBatch, pack, pad, with_media
from loadmaster.data.batching.division import Batching, divide_packed, divide_padded
from loadmaster.data.store import Examples, Indices, StoredSplit, sequences_of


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


@dataclass(frozen=True)
class Share:
    """What one rank runs of a step."""

    micro_batches: list[MicroBatch]
    counted: int  # So many of them, from the first. The others only keep the collectives in step.
    loss_terms: int  # What the summed loss is divided by, over all ranks.
    tokens: int  # Over all ranks, without padding.


def media_sample(split: StoredSplit) -> MicroBatch | None:
    """Pick an example to try the model on, if it is loaded with its towers. Its labels are as an encoder-decoder's."""
    if not split.processor:
        return None
    examples = Examples(split)
    index = examples.lightest_media
    batch = pad([examples[index or 0]], 0, encoder_decoder=True)
    return batch if index is None else with_media(batch, examples.media([index]))


@dataclass(frozen=True)
class Feed:
    examples: Examples
    batching: Batching
    rank: int
    shares: Sequence[float]  # Of each rank, of a step's work.
    lockstep: bool = False  # Every rank runs as many micro-batches, since they meet at each block.

    count: Callable[[Examples], Indices] = attrgetter("labelled")  # The task's `count`.

    @functools.cached_property
    def loss_terms(self) -> Indices:
        return self.count(self.examples)

    def share(self, indices: Indices) -> Share:
        groups, counted = self.turns(indices)
        return Share(
            self._with_media_pending(groups),
            counted=counted,
            loss_terms=int(self.loss_terms[indices].sum()),
            tokens=int(self.widths(indices).sum()),
        )

    def stand_in(self, indices: Indices) -> Indices:
        """Choose a filler for an idle rank: one of the step's examples, which reaches no other weights."""
        return indices[[self.examples.input_lengths[indices].argmin()]]

    def turns(self, indices: Indices) -> tuple[list[Indices], int]:
        """Return the examples of each of this rank's micro-batches, and how many of those precede the fillers."""
        division = self.divide(indices)
        own = division[self.rank]
        micro_batches = max(map(len, division)) if self.lockstep else max(len(own), 1)
        if 0 < len(own) < micro_batches:
            parts = replace(self, shares=[1] * micro_batches).divide(np.concatenate(own))
            spread = [group for groups in parts for group in groups]
            own = spread if len(spread) <= micro_batches else own
        return own + [self.stand_in(indices)] * (micro_batches - len(own)), len(own)

    def divide(self, indices: Indices) -> list[list[Indices]]:
        """Divide the examples among ranks and micro-batches. Every rank gets the same answer."""
        batching, widths = self.batching, self.widths(indices)
        if batching.packed:
            lengths = widths[:, 0]
            costs = lengths * (1 + lengths / batching.attention_span)
            costs += self.examples.labelled[indices] * batching.label_cost
            row_tokens = min(batching.max_tokens, batching.longest_row or batching.max_tokens)
            division = divide_packed(lengths.tolist(), costs, self.shares, row_tokens)
        else:
            max_examples = batching.max_examples or len(indices)
            if self.examples.split.processor:
                # Memory is planned for the longest example with the largest media, so those take as much room as it.
                media_widths = np.round(self.examples.media_sizes[indices] * self.examples.tokens_per_media)
                widths[:, 0] = np.maximum(widths[:, 0], media_widths)
            division = divide_padded(widths, self.shares, batching.max_tokens, max_examples, batching.pass_tokens)
        return [[part for group in groups for part in self._by_kind(indices[group])] for groups in division]

    def collate(self, indices: Indices) -> MicroBatch:
        batch = self._of_ids(indices)
        return with_media(batch, self.examples.media(indices)) if self.examples.media_sizes[indices].any() else batch

    def _with_media_pending(self, groups: list[Indices]) -> list[MicroBatch]:
        batches, pending = list(map(self._of_ids, groups)), None
        for place, group in reversed(list(enumerate(groups))):
            if self.examples.media_sizes[group].any():
                pending = MediaPrefetch(functools.partial(self.examples.media, group), pending)
                batches[place] = replace(batches[place], media=True, pending=pending)
        if pending:
            pending.start()
        return batches

    def _of_ids(self, indices: Indices) -> MicroBatch:
        examples = [self.examples[index] for index in indices]
        if self.batching.packed:
            return pack(examples)
        return pad(examples, self.batching.pad_id, self.batching.encoder_decoder)

    def widths(self, indices: Indices) -> Indices:
        """Return the lengths that are run, as [examples, sides]."""
        inputs, labels = self.examples.input_lengths[indices], self.examples.label_lengths[indices]
        return np.stack([inputs, labels] if self.batching.encoder_decoder else [inputs], axis=1)

    def _by_kind(self, group: Indices) -> list[Indices]:
        """Part examples with media from those without. Some models want an image in every row if one has any."""
        if not self.examples.split.processor:
            return [group]
        attached = self.examples.media_sizes[group] > 0
        return [part for part in (group[attached], group[~attached]) if len(part)]
