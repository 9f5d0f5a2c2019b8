"""What tracing learned about a model, for the cost model. Plain numbers, the same for any machine.

A model is a chain of units: each block, and each stretch between stacks of blocks, such as the embedding
or the head with its loss. Arrays have one entry a unit, in the order of the forward pass.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainValidator

from loadmaster.data.batching.division import Batching

Array = Annotated[NDArray[np.float64], PlainValidator(np.array)]


class Weights(NamedTuple):
    frozen_bytes: Array
    trainable: Array  # A count.
    trainable_bytes: Array  # Also those of the gradients.
    state_bytes: Array  # The optimizer's.

    @property
    def weight_bytes(self) -> Array:
        return self.frozen_bytes + self.trainable_bytes


class Tie(NamedTuple):
    """A weight that several units use. It is counted in the first."""

    units: list[int]
    weights: Weights


class Parameters(NamedTuple):
    """Weights of one size."""

    number: int
    size_bytes: int
    rows: int  # Sharding divides these among the ranks.
    trainable: bool

    def shard_bytes(self, ranks: int) -> int:
        return -(-self.rows // ranks) * self.size_bytes // self.rows


class UpdateCost(NamedTuple):
    """What an optimizer step needs beside its state."""

    largest_bytes: float  # Of a trainable tensor.
    scratch_bytes: float  # For that tensor.
    scratch_share: float  # Of the other trainable bytes.
    moved_share: float  # Memory traffic, for each trainable byte.
    paged: bool  # The optimizer's state lies outside torch's allocator.

    def scratch(self, trainable_bytes: Array | float) -> Array:
        largest = np.minimum(self.largest_bytes, trainable_bytes)
        scale = self.scratch_bytes / max(self.largest_bytes, 1)
        return largest * scale + (trainable_bytes - largest) * self.scratch_share


@dataclass(frozen=True, kw_only=True)
class Structure:
    names: list[str]
    modules: list[list[str]]  # As a device map names them.
    is_block: Annotated[NDArray[np.bool_], PlainValidator(np.array)]
    # A block's place among those that `--recompute N` counts; else their number.
    block_order: Annotated[NDArray[np.int64], PlainValidator(np.array)]
    weights: Weights
    ties: list[Tie]
    parameters: list[Parameters]
    staging_bytes: float  # What loading holds beside the weights, to quantize or dequantize one.
    result_bytes: float  # Of the saved model or adapter.
    result_is_cast: bool  # To a narrower dtype, one weight at a time.
    quantized: bool
    update: UpdateCost
    batching: Batching
    optimizations: tuple[str, ...]  # Those that it was traced with.
    unquantized_bytes: int  # In a 4-bit model, of the weights in blocks that bitsandbytes leaves as they are.
    chunk_rows: int  # The most labels whose logits exist at once.
    block_classes: list[str]
    media_tokens: int
    inputs: str  # What an example holds besides text.

    @property
    def blocks(self) -> int:
        return int(self.block_order.max())

    @property
    def is_adapted(self) -> bool:
        return bool(self.weights.frozen_bytes.sum() > self.weights.trainable_bytes.sum())


class Pass(NamedTuple):
    """One micro-batch's forward and backward pass. Bytes are relative to the level at the unit's start."""

    kept: Array  # Still live after its forward pass.
    forward_peak: Array
    change: Array  # Over its backward pass, not counting weights' gradients.
    backward_peak: Array  # When gradients are added into ones that exist.
    fresh_peak: Array  # When the gradients that it makes are the first, and stay.
    gradients: Array
    output: Array  # What crosses a cut after it.
    largest: Array  # Its largest single allocation.
    forward_work: Array  # [half flops, fp32 flops, moved bytes, launches] × units
    backward_work: Array
    dropped: Array  # Of what it kept, what a later unit lets go before the backward pass.

    def towards(self, other: "Pass", share: Array | float) -> "Pass":
        """Interpolate a share of the way to another pass, by unit if `share` is an array."""
        return Pass(*(mine + (theirs - mine) * share for mine, theirs in zip(self, other, strict=True)))
