"""One module per layout: the ways to use a machine with it, and what each costs."""

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from loadmaster.parallel.engine import Engine, Site
from loadmaster.config.devices import Device
from loadmaster.planner.cost import ddp
from loadmaster.planner.cost import pipeline
from loadmaster.planner.cost import fsdp
from loadmaster.planner.cost import single
from loadmaster.planner.cost import split
from loadmaster.planner.cost.host import with_host
from loadmaster.planner.cost.context import Choice, Estimate, Setting


@dataclass(frozen=True)
class Layout:
    choices: Callable[[Setting, tuple[Device, ...]], Iterator[Choice]]
    on_devices: Callable[[Setting, Choice], Estimate]
    engine: str  # In `engines`. By name, since torch's engines are slow to import.

    def estimate(self, setting: Setting, choice: Choice) -> Estimate:
        return with_host(setting, self.on_devices(setting, choice))

    def apply(self, site: Site) -> Engine:
        return pkgutil.resolve_name(f"loadmaster.parallel.{self.engine}")(site)


# From the simplest. A later one must be clearly faster to win.
LAYOUTS = {
    "single": Layout(single.choices, single.estimate, "base:Engine"),
    "ddp": Layout(ddp.choices, ddp.estimate, "replicated:Replicated"),
    "zero2": Layout(partial(fsdp.choices, "zero2"), fsdp.estimate, "sharded:Sharded"),
    "zero3": Layout(partial(fsdp.choices, "zero3"), fsdp.estimate, "sharded:Sharded"),
    "pipeline": Layout(pipeline.choices, pipeline.estimate, "pipelined:Pipelined"),
    "split": Layout(split.choices, split.estimate, "split:Split"),
}
