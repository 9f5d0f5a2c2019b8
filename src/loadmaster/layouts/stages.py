"""The memory of a device that holds a range of units, for every range at once."""

from collections.abc import Sequence

import numpy as np

from loadmaster.layouts.memory import Resting, Timeline, moments
from loadmaster.layouts.partition import range_maxima, range_sums
from loadmaster.layouts.profile import Array, Pass, Structure

MOST_STAGES = 16


class Stages:
    """Matrices are indexed by [first, end] in `order`. A stage holds its own copy of a tied weight that it uses."""

    def __init__(self, structure: Structure, one: Pass, order: Sequence[int]) -> None:
        self._structure = structure
        self.order = order = list(order)
        weights = structure.weights
        held = [weights.weight_bytes, weights.trainable_bytes, weights.state_bytes]
        self._weights, self.gradients, self._optimizer = (range_sums(each[order]) for each in held)
        for tie in structure.ties:
            uses, owns = (
                range_sums(np.isin(order, units).astype(np.float64)) > 0 for units in (tie.units, tie.units[:1])
            )
            copy = uses & ~owns
            self._weights += copy * tie.weights.weight_bytes
            self.gradients += copy * tie.weights.trainable_bytes
            self._optimizer += copy * tie.weights.state_bytes
        kept = np.maximum(one.kept, 0)
        passing = np.maximum(one.forward_peak - kept, one.backward_peak + one.output)
        self._head, self._head_bytes = len(kept) - 1, float(kept[-1] + passing[-1])
        self._kept, self._passing = range_sums(kept[order]), range_maxima(passing[order])
        self._scratch = structure.update_scratch(np.maximum(self.gradients, 0))
        self._held = self._weights + self.gradients + self._optimizer
        # What arrives at the start of a range, and the gradient that arrives at its end.
        crossing = np.concatenate([[0.0], one.output[order][:-1], [0.0]])
        self.crossing = crossing[:, None] + crossing[None, :]

    def peaks(self, in_flight: int, buffers: Array | float) -> Array:
        """With the activations of `in_flight` micro-batches at once."""
        return self._held + np.maximum(in_flight * self._kept + self._passing, self._scratch) + buffers

    def timeline(self, first: int, end: int, in_flight: int, buffers: float, evaluation_bytes: float) -> Timeline:
        at = first, end
        held = {"weights": self._weights[at], "gradients": self.gradients[at], "optimizer": self._optimizer[at]}
        filling = buffers + self._kept[at] * np.arange(1, in_flight + 1)
        top = filling[-1] + self._passing[at]
        logits = min(self._head_bytes, top) if self._head in self.order[first:end] else 0.0
        step = [
            moments("forward", activations=filling, **held),
            moments("backward", activations=top - logits, logits=logits, **held),
            moments("optimizer", activations=buffers, **held | {"optimizer": held["optimizer"] + self._scratch[at]}),
        ]
        resting = Resting(
            weights=held["weights"],
            optimizer=held["optimizer"],
            staging=self._structure.staging_bytes,
            paged=self._structure.paged,
        )
        return resting.around(step, evaluation_bytes)
