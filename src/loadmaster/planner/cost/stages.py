"""The memory of a pipeline's stage, for every range of units at once."""

import numpy as np

from loadmaster.planner.cost.cuts import range_maxima, range_sums
from loadmaster.planner.cost.memory import Resting, Timeline, moments
from loadmaster.planner.cost.profile import Array, Pass, Structure

MAX_STAGES = 16


class Stages:
    """Matrices are indexed by [first, end]. A stage holds its own copy of a tied weight that it uses."""

    def __init__(self, structure: Structure, one: Pass) -> None:
        self._structure = structure
        weights, units = structure.weights, np.arange(len(one.kept))
        held = [weights.weight_bytes, weights.trainable_bytes, weights.state_bytes]
        self._weights, self.gradients, self._optimizer = map(range_sums, held)
        change, backward_peak = one.change.copy(), one.backward_peak.copy()
        for tie in structure.ties:
            uses, owns = (
                range_sums(np.isin(units, each).astype(np.float64)) > 0 for each in (tie.units, tie.units[:1])
            )
            copy = uses & ~owns
            self._weights += copy * tie.weights.weight_bytes
            self.gradients += copy * tie.weights.trainable_bytes
            self._optimizer += copy * tie.weights.state_bytes
            if len(tie.units) == 2:  # In the trace, the head's gradient waited to be added to the embedding's.
                backward_peak[tie.units[0]] -= tie.weights.trainable_bytes
                change[tie.units[1]] -= tie.weights.trainable_bytes
        self._kept = range_sums(one.kept)
        self._below_head = self._kept[:, -2]
        self._top = np.maximum(
            forward_peaks(one.kept, one.forward_peak), self._kept + backward_peaks(change, backward_peak)
        )
        self._scratch = structure.update_scratch(np.maximum(self.gradients, 0))
        # What arrives is kept beside its copy, and what leaves until its gradient is back. So is an encoder's output.
        crossing = np.concatenate([[0.0], one.output[:-1], [0.0]]) * (1 + structure.batching.encoder_decoder)
        self._crossing = 2 * crossing[:, None] + crossing[None, :]
        # Until a first pass shows which it uses, a stage has every weight outside the blocks, and a whole adapter.
        own = (weights.frozen_bytes if structure.is_adapted else weights.weight_bytes) * structure.is_block
        self._loading = range_sums(own) + (weights.weight_bytes - own).sum() + structure.staging_bytes

    def peaks(self, in_flight: int) -> Array:
        """With the activations of `in_flight` micro-batches at once."""
        passing = (in_flight - 1) * self._kept + self._top + in_flight * self._crossing
        held = self._weights + self.gradients + self._optimizer
        return np.maximum(held + np.maximum(passing, self._scratch), self._loading)

    def timeline(self, first: int, end: int, in_flight: int, evaluation_bytes: float) -> Timeline:
        at = first, end
        held = {"weights": self._weights[at], "gradients": self.gradients[at], "optimizer": self._optimizer[at]}
        filling = (self._kept[at] + self._crossing[at]) * np.arange(in_flight)
        top = filling[-1] + self._crossing[at] + self._top[at]
        logits = max(self._top[at] - self._below_head[first], 0) if end == len(self._kept) - 1 else 0.0
        step = [
            moments("load", weights=self._loading[at]),
            moments("forward", activations=filling, **held),
            moments("backward", activations=top - logits, logits=logits, **held),
            moments("optimizer", **held | {"optimizer": held["optimizer"] + self._scratch[at]}),
        ]
        resting = Resting(weights=held["weights"], optimizer=held["optimizer"], staging=0, paged=self._structure.paged)
        return resting.around(step, evaluation_bytes)


def forward_peaks(kept: Array, peak: Array) -> Array:
    """[i, j] is the most that the units from i up to j hold in a forward pass."""
    before = np.concatenate([[0.0], np.cumsum(kept)])
    return _maxima(before[:-1] + peak) - before[:, None]


def backward_peaks(change: Array, peak: Array) -> Array:
    """[i, j] is the most that their backward pass adds to what it starts with."""
    undone = np.concatenate([[0.0], np.cumsum(change)])
    return _maxima(peak - undone[1:]) + undone[None, :]


def _maxima(values: Array) -> Array:
    return range_maxima(values - values.min()) + values.min()
