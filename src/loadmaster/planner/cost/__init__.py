"""The cost model: the ways to use a machine, and the memory and time of each. It needs NumPy, and no torch."""

from collections.abc import Iterator
from typing import Any

from loadmaster.config.devices import Device
from loadmaster.config.parallelism import LAYOUTS, Parallelism
from loadmaster.config.plan import Overrides
from loadmaster.planner.cost import fsdp, pipeline, replica, split
from loadmaster.planner.cost.context import Choice, CostContext, Estimate
from loadmaster.planner.cost.host import with_host


def choices(context: CostContext, devices: tuple[Device, ...], overrides: Overrides) -> Iterator[Choice]:
    """List the parallel degrees to try on these devices."""
    for layout in [overrides.layout] if overrides.layout else LAYOUTS:
        preset = Parallelism(layout)
        if preset.staged or (overrides.pipeline_parallel and preset.distributed):
            yield from pipeline.choices(layout if preset.sharded else "pipeline", context, devices, overrides)
        elif not overrides.pipeline_parallel:
            yield from _model_of(preset).choices(layout, context, devices)


def estimate(context: CostContext, choice: Choice) -> Estimate:
    return with_host(context, _model_of(choice.parallel).estimate(context, choice))


def _model_of(parallel: Parallelism) -> Any:
    if parallel.staged:
        return pipeline
    return fsdp if parallel.sharded else split if parallel.device_mapped else replica
