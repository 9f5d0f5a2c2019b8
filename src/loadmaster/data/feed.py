"""One rank's micro-batches for a set of examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from loadmaster.data.collation import MicroBatch, pack, pad
from loadmaster.data.division import divide_packed, divide_padded
from loadmaster.data.store import Examples, Indices


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How a model takes its examples, and what they cost it, counted in tokens."""

    packed: bool
    encoder_decoder: bool
    pad_id: int
    most_tokens: int  # In a micro-batch.
    most_examples: int | None = None
    longest_row: int | None = None  # Past which a packed row would not be exact.
    pass_tokens: int  # The fixed cost of a forward pass.
    label_cost: float  # The head's cost for one label.
    attention_span: float  # The length at which attention costs as much as the rest of a block.


@dataclass(frozen=True)
class Share:
    """What one rank runs of a step."""

    micro_batches: list[MicroBatch]
    counted: int  # So many of them, from the first. The others only keep the collectives in step.
    labelled: int  # Over all ranks.
    tokens: int  # Over all ranks, without padding.


@dataclass(frozen=True)
class Feed:
    examples: Examples
    batching: Batching
    rank: int
    shares: Sequence[float]  # Of each rank, of a step's work.
    lockstep: bool = False  # Every rank runs as many passes, since they meet at each block.

    def share(self, indices: Indices) -> Share:
        groups, counted = self.turns(indices)
        return Share(
            [self.collate(group) for group in groups],
            counted=counted,
            labelled=int(self.examples.labelled[indices].sum()),
            tokens=int(self.widths(indices).sum()),
        )

    def stand_in(self, indices: Indices) -> Indices:
        """For a rank with no example: one of the step's own, so it reaches no weight that the step does not."""
        return indices[[self.examples.input_lengths[indices].argmin()]]

    def turns(self, indices: Indices) -> tuple[list[Indices], int]:
        """The examples of each of this rank's passes, and how many of those come before the stand-ins."""
        division = self.divide(indices)
        own = division[self.rank]
        passes = max(map(len, division)) if self.lockstep else max(len(own), 1)
        if 0 < len(own) < passes:
            parts = replace(self, shares=[1] * passes).divide(np.concatenate(own))
            spread = [group for groups in parts for group in groups]
            own = spread if len(spread) <= passes else own
        return own + [self.stand_in(indices)] * (passes - len(own)), len(own)

    def divide(self, indices: Indices) -> list[list[Indices]]:
        """The same for every rank."""
        batching, widths = self.batching, self.widths(indices)
        if batching.packed:
            lengths = widths[:, 0]
            costs = lengths * (1 + lengths / batching.attention_span)
            costs += self.examples.labelled[indices] * batching.label_cost
            division = divide_packed(
                lengths.tolist(),
                costs,
                self.shares,
                min(batching.most_tokens, batching.longest_row or batching.most_tokens),
            )
        else:
            most_examples = batching.most_examples or len(indices)
            division = divide_padded(widths, self.shares, batching.most_tokens, most_examples, batching.pass_tokens)
        return [[indices[group] for group in groups] for groups in division]

    def collate(self, indices: Indices) -> MicroBatch:
        examples = [self.examples[index] for index in indices]
        if self.batching.packed:
            return pack(examples)
        return pad(examples, self.batching.pad_id, self.batching.encoder_decoder)

    def widths(self, indices: Indices) -> Indices:
        """[examples, sides]: the lengths that are run."""
        sides = [self.examples.input_lengths, self.examples.label_lengths]
        return np.stack([side[indices] for side in sides[: 1 + self.batching.encoder_decoder]], axis=1)
