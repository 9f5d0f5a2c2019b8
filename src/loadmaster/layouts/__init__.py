"""One module per layout. Each applies itself to an objective from outside, and gives an `Engine`."""

from collections.abc import Callable

from loadmaster.layouts.ddp import Replicated
from loadmaster.layouts.single import Single
from loadmaster.step.objective import Objective
from loadmaster.step.stepper import Engine

LAYOUTS: dict[str, Callable[[Objective], Engine]] = {"single": Single, "ddp": Replicated}
