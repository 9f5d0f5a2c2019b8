"""A ledger that books each byte and each operator to a unit of the model."""

import bisect
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor, nn

from loadmaster.planner.cost.profile import Array, Pass
from loadmaster.planner.profile.shape_only import Slot
from loadmaster.tracing.compat import Operator, next_node_number, running_node_number
from loadmaster.tracing.ledger import Execute, Ledger, tensors_in
from loadmaster.tracing.operators import cost_of


@dataclass
class _Stretch:
    """A unit's forward or backward pass."""

    change: int = 0
    peak: int = 0
    fresh_peak: int = 0
    gradients: int = 0
    largest: int = 0
    work: Array = field(default_factory=lambda: np.zeros(4))


@dataclass(eq=False)
class Unit:
    slot: Slot | None  # None between stacks.
    first_node: int
    forward: _Stretch = field(default_factory=_Stretch)
    backward: _Stretch = field(default_factory=_Stretch)
    output: int = 0
    dropped_at_end: int = 0  # Kept by a cache that dies with the model's output.
    read: set[int] = field(default_factory=set)  # The storages that its forward pass read.


class Recorder(Ledger):
    """One forward pass, and perhaps its backward pass."""

    def __init__(self, execute: Execute, block_bytes: int) -> None:
        super().__init__(execute, block_bytes)
        self.units: list[Unit] = []
        self._births: dict[int, int] = {}
        self._backward_unit: int | None = None
        self._begin(None)

    @contextlib.contextmanager
    def following(self, slots: list[Slot], parameters: list[nn.Parameter]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks, self:
            for slot in slots:
                hooks.enter_context(slot.module.register_forward_pre_hook(lambda *_, slot=slot: self._begin(slot)))
                hooks.enter_context(
                    slot.module.register_forward_hook(lambda _, __, out, slot=slot: self._end(slot, out))
                )
            for parameter in parameters:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._take_gradient))
            yield

    def turn(self) -> None:
        """Start booking to the backward pass."""
        self._backward_unit = len(self.units) - 1
        self._stretch = self.units[-1].backward

    def result(self) -> Pass:
        """Return the pass, with each skipped block given the figures of the one that stands for it."""
        ran = {unit.slot.module: unit for unit in self.units if unit.slot}
        units = [ran[unit.slot.stands_in] if unit.slot else unit for unit in self.units]
        kept = np.array([unit.forward.change for unit in units], dtype=np.float64)
        kept[-1] -= sum(
            stand_in.dropped_at_end for unit, stand_in in zip(self.units, units, strict=True) if unit is not stand_in
        )
        fields = attrgetter("forward.peak", "backward.change", "backward.peak", "backward.fresh_peak")
        columns = [
            (*fields(each), each.backward.gradients, each.output, max(each.forward.largest, each.backward.largest))
            for each in units
        ]
        work = (np.array([getattr(unit, side).work for unit in units]).T for side in ("forward", "backward"))
        dropped = np.array([unit.dropped_at_end for unit in units], dtype=np.float64)
        return Pass(*[kept, *np.array(columns, dtype=np.float64).T, *work, dropped])

    def __torch_dispatch__(self, operator: Operator, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.settle()  # It belongs to the unit that has just run.
        if self._backward_unit and (node := running_node_number()) is not None:
            unit = bisect.bisect_right(self.units, node, key=lambda unit: unit.first_node) - 1
            if 0 <= unit < self._backward_unit:
                self._backward_unit, self._stretch = unit, self.units[unit].backward
        return super().__torch_dispatch__(operator, types, args, kwargs)

    def ran(self, operator: Operator, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        *work, scratch_bytes = cost_of(operator, args, inputs, outputs)
        if work[-1]:
            self._stretch.work += work
        if scratch_bytes:
            self.touch(int(scratch_bytes))
        if self._backward_unit is None:
            self.units[-1].read.update(id(tensor.untyped_storage()) for tensor in inputs)

    def change(self, size: int, key: int = 0) -> None:
        super().change(size, key)
        stretch, here = self._stretch, len(self.units) - 1
        stretch.change += size
        if size > 0:
            stretch.peak = max(stretch.peak, stretch.change)
            stretch.fresh_peak = max(stretch.fresh_peak, stretch.change + stretch.gradients)
            stretch.largest = max(stretch.largest, size)
            self._births[key] = here
        elif (
            self._backward_unit is None and self.units[-1].slot is None and (born := self._births.get(key, here)) < here
        ):
            self.units[born].dropped_at_end -= size

    def _begin(self, slot: Slot | None) -> None:
        self.units.append(Unit(slot, next_node_number()))
        self._stretch = self.units[-1].forward

    def _end(self, slot: Slot, output: Any) -> None:
        unit = self.units[-1]
        unit.output = sum(tensor.nbytes for tensor in tensors_in([output]))
        for tensor in tensors_in([output]):  # The next block lets it go, so it is no part of a cache.
            self._births.pop(id(tensor.untyped_storage()), None)
        if len(self.units) > 1 and self.units[-2].slot is None:
            self.units[-2].output = unit.output  # What a stack is given is as large as what its blocks pass on.
        if slot.ends_stack:
            self._begin(None)

    def _take_gradient(self, parameter: Tensor) -> None:
        """Book a gradient apart, since each layout keeps them differently."""
        assert parameter.grad is not None
        self.settle()
        self._stretch.gradients += self.rounded(parameter.grad.nbytes)
        parameter.grad = None
