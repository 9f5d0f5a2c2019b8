"""One module per layout: the ways to use a machine with it, and what each costs."""

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from loadmaster.config.devices import Device
from loadmaster.parallel.engine import Engine, RankContext
from loadmaster.planner.cost import ddp, fsdp, pipeline, single, split
from loadmaster.planner.cost.context import Choice, CostContext, Estimate
from loadmaster.planner.cost.host import with_host


@dataclass(frozen=True)
class Layout:
    choices: Callable[[CostContext, tuple[Device, ...]], Iterator[Choice]]
    on_devices: Callable[[CostContext, Choice], Estimate]
    engine: str  # In `engines`. By name, since torch's engines are slow to import.

    def estimate(self, context: CostContext, choice: Choice) -> Estimate:
        return with_host(context, self.on_devices(context, choice))

    def apply(self, context: RankContext) -> Engine:
        return pkgutil.resolve_name(f"loadmaster.parallel.{self.engine}")(context)


# From the simplest. A later one must be clearly faster to win.
LAYOUTS = {
    "single": Layout(single.choices, single.estimate, "base:Engine"),
    "ddp": Layout(ddp.choices, ddp.estimate, "replicated:Replicated"),
    "zero2": Layout(partial(fsdp.choices, "zero2"), fsdp.estimate, "sharded:Sharded"),
    "zero3": Layout(partial(fsdp.choices, "zero3"), fsdp.estimate, "sharded:Sharded"),
    "pipeline": Layout(pipeline.choices, pipeline.estimate, "pipelined:Pipelined"),
    "split": Layout(split.choices, split.estimate, "split:Split"),
}
