"""One module per layout: the ways to use a machine with it, what each costs, and how to apply it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from loadmaster.hardware.devices import Device
from loadmaster.layouts import ddp, pipeline, sharded, single, split
from loadmaster.layouts.setting import Choice, Estimate, Setting
from loadmaster.step.objective import Objective
from loadmaster.step.stepper import Engine


@dataclass(frozen=True)
class Layout:
    choices: Callable[[Setting, tuple[Device, ...]], Iterator[Choice]]
    estimate: Callable[[Setting, Choice], Estimate]
    apply: Callable[[Objective], Engine] | None = None  # None for one that `train` cannot run.


# Of two that are equally fast, the earlier wins.
LAYOUTS = {
    "single": Layout(single.choices, single.estimate, single.Single),
    "ddp": Layout(ddp.choices, ddp.estimate, ddp.Replicated),
    "zero2": Layout(partial(sharded.choices, "zero2"), sharded.estimate),
    "zero3": Layout(partial(sharded.choices, "zero3"), sharded.estimate),
    "pipeline": Layout(pipeline.choices, pipeline.estimate),
    "split": Layout(split.choices, split.estimate),
}
RUNNABLE = {name: layout.apply for name, layout in LAYOUTS.items() if layout.apply}
