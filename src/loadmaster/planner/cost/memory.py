"""A device's memory over a run."""

from dataclasses import dataclass

import numpy as np

from loadmaster.planner.cost.profile import Array, Pass

PARTS = ("weights", "gradients", "optimizer", "activations", "logits")


@dataclass(frozen=True)
class Timeline:
    phases: list[str]
    table: Array  # [parts, moments]: the most bytes in each moment.
    paged_bytes: float = 0.0  # Of the optimizer's, those that torch does not count.

    @property
    def peak(self) -> int:
        return int(self.table.sum(axis=0).argmax())

    @property
    def peak_bytes(self) -> float:
        return float(self.table.sum(axis=0).max())


def moments(phase: str, **parts: Array | float) -> Timeline:
    table = np.array(np.broadcast_arrays(*(np.atleast_1d(parts.get(name, 0.0)) for name in PARTS)), dtype=np.float64)
    return Timeline([phase] * table.shape[-1], table)


@dataclass(frozen=True, kw_only=True)
class Resting:
    """What a device holds between steps."""

    weights: float
    optimizer: float
    gradients: float = 0.0  # Buffers that outlive a step.
    staging: float  # The largest piece that is held twice while it is read or written.
    paged: bool = False

    def around(self, step: list[Timeline], evaluation_bytes: float) -> Timeline:
        """Return the whole run: loading, the moments of a step, evaluation, saving and resuming."""
        held = {"optimizer": self.optimizer, "gradients": self.gradients}
        evaluation = [moments("evaluation", weights=self.weights, activations=evaluation_bytes, **held)]
        pieces = [
            moments("load", weights=self.weights + self.staging),
            *step,
            *(evaluation if evaluation_bytes else []),
            *(moments(phase, weights=self.weights + self.staging, **held) for phase in ("save", "resume")),
        ]
        phases = [phase for piece in pieces for phase in piece.phases]
        table = np.concatenate([piece.table for piece in pieces], axis=1)
        return Timeline(phases, table, self.optimizer * self.paged)


def pass_moments(
    one: Pass,
    *,
    fresh: bool,
    optimizer: float,
    weights: tuple[Array | float, Array | float],
    gradients: tuple[Array | float, Array | float],
) -> list[Timeline]:
    """List a moment for each unit's forward and backward pass. `weights` and `gradients` are by unit, for each.

    With `fresh`, the gradients that a unit makes last to its end.
    """
    before = np.cumsum(one.kept) - one.kept
    forward = before + one.forward_peak
    backward = one.kept.sum() + after(one.change) + (one.fresh_peak if fresh else one.backward_peak)
    timelines = []
    for side, (phase, level, order) in enumerate((("forward", forward, 1), ("backward", backward, -1))):
        logits = np.zeros_like(level)
        logits[-1] = max(level[-1] - before[-1], 0)  # The last unit is the head with its loss.
        parts = {"weights": weights[side], "gradients": gradients[side], "optimizer": optimizer}
        table = moments(phase, activations=np.maximum(level - logits, 0), logits=logits, **parts).table
        timelines.append(Timeline([phase] * len(level), table[:, ::order]))
    return timelines


def after(values: Array) -> Array:
    """Sum, for each unit, over those after it: what the backward pass has been through."""
    return values.sum() - np.cumsum(values)
