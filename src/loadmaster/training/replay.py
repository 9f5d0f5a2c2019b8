"""`--plan`: a saved plan as devices and overrides. Whether it fits is worked out again for the job at hand."""

from dataclasses import replace

from loadmaster.config.errors import InputError
from loadmaster.config.plan import Overrides, Plan
from loadmaster.hardware.selection import Hardware
from loadmaster.planner.planner import PlanRequest


def replay(saved: Plan, hardware: Hardware, overrides: Overrides) -> tuple[Hardware, Overrides]:
    if saved.loop.stock:
        raise InputError("--plan is a plan for a stock loop, not for ours.", "plan again without --stock or --emit.")
    if overrides != Overrides():
        raise InputError(
            "--plan pins everything, but other overrides are given too.", "give the plan or the overrides."
        )
    own = [device for device in saved.devices if device.node == saved.devices[0].node]
    count = len(own)
    if hardware.devices is None and saved.devices[0].kind == "cpu":
        first = saved.devices[0]
        budget = f":{first.free_bytes / 1024}KiB" if first.free_bytes == first.capacity_bytes else ""
        hardware = replace(hardware, devices=(f"{count}xcpu{budget}",))
    elif hardware.devices is None:
        hardware = replace(hardware, devices=tuple(str(device.index) for device in own))
    return hardware, Overrides(
        layout=saved.layout,
        offload=saved.offload,
        replicas=saved.replicas if saved.layout in {"pipeline", "zero2", "zero3"} else None,
        micro_batch=saved.micro_batch,
        micro_batch_tokens=saved.micro_batch_tokens,
        recompute=saved.recompute,
    )


def as_saved(request: PlanRequest, saved: Plan) -> PlanRequest:
    """Keep a saved plan's rates and cuts, so that a later selftest does not change who gets which example.

    On the same kinds of device, `auto` is its precision.
    """
    rates, job = {device.name: device.rates for device in saved.devices}, request.job
    devices = tuple(replace(each, rates=rates.get(each.name, each.rates)) for each in request.machine.devices)
    if job.precision == "auto" and all(device.name in rates for device in devices):
        job = replace(job, precision=saved.precision)
    return replace(request, job=job, machine=replace(request.machine, devices=devices), stages=saved.stages)
