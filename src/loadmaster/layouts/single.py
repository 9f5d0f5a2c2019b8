"""`single`: the whole model on one device."""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from loadmaster.data.collation import MicroBatch
from loadmaster.step.objective import Objective


class Single:
    gradient_divisor = 1

    def __init__(self, objective: Objective) -> None:
        self._objective = objective

    def micro_step(self, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    def __call__(self, batch: MicroBatch, weight: Tensor) -> Tensor:
        return self._objective(batch, weight)

    def total(self, value: Tensor) -> Tensor:
        return value
