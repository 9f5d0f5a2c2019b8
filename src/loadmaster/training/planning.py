"""The plan that a run follows: a new one or a saved one, and another when the workers cannot follow it."""

from dataclasses import replace

from loadmaster.config.devices import AMPERE, Machine, size
from loadmaster.config.errors import InputError, Log, RunError
from loadmaster.config.plan import Overrides, Plan
from loadmaster.hardware.compatibility import torch_problem
from loadmaster.hardware.selection import Hardware
from loadmaster.kernels.registry import PACKING
from loadmaster.launch.failures import PlanMismatchError, full_disk
from loadmaster.planner.advice import plan_with_advice
from loadmaster.planner.defaults import default_plan
from loadmaster.planner.planner import Planner, PlanRequest
from loadmaster.planner.profile.tracer import TraceError

_SHRINK = 0.75  # Of what the failed plan was to hold, the room that the next one gets.


class NoFitError(RunError):
    def __init__(self, problem: str, fix: str, shortage: str | None = None) -> None:
        super().__init__(problem, fix)
        self.shortage = shortage


def check_runnable(machine: Machine) -> None:
    if machine.described:
        raise InputError(
            f"--devices describes a machine ({machine.devices[0].name}), but training needs devices of this one.",
            "give local GPUs as --devices 0,2 or CPU workers as --devices 2xcpu, or leave it out.",
        )
    if problem := torch_problem(machine.devices):
        raise problem


def plan_run(request: PlanRequest, log: Log) -> Plan:
    overrides = request.overrides
    try:
        plan = plan_with_advice(request)
    except TraceError as error:
        log(f"{error.problem}. Its memory is not predicted, and the micro-batch is a modest default.")
        unpackable = request.source.encoder_decoder or (request.data and request.data.train.processor)
        names = [name for name in request.optimizations if not (unpackable and name == PACKING)]
        return default_plan(
            replace(request.job, precision=request.precision), request.machine.devices, overrides, names
        )
    for note in plan.notes:
        log(note)
    if plan.fits:
        return plan
    if plan.shortage == "disk" and _min_disk_bytes(plan) <= (free := plan.disk_free_bytes or 0):
        log(
            f"with checkpoints and snapshots the run would take {size(plan.disk_bytes)}, and {size(free)} are free. "
            "Those that have no room are skipped, and a run that stops without a checkpoint starts again."
        )
        return plan
    sized = overrides.micro_batch or overrides.micro_batch_tokens
    if overrides.layout and overrides.recompute is not None and sized and plan.shortage != "disk":
        log(f"{plan.why} Overrides fix everything, so it is tried all the same.")
        return plan
    raise _refusal(plan, plan.why)


def require_disk(plan: Plan, free_bytes: int | None) -> None:
    if free_bytes is not None and free_bytes < (needed := _min_disk_bytes(plan)):
        raise full_disk(f"the run needs {size(needed)} under --out, and {size(free_bytes)} are free.")


def _min_disk_bytes(plan: Plan) -> int:
    """Count the result alone, since checkpoints and snapshots that have no room are skipped."""
    return plan.disk_breakdown.get("result", plan.disk_bytes // 2)  # Left out, it is smaller than one checkpoint.


def wider_plan(request: PlanRequest, failed: Plan, problem: str) -> Plan:
    """Plan again after fp16 overflowed, in the fastest precision of the same devices that has fp32's range."""
    has_bf16 = all(device.has_bf16 for device in failed.devices)
    precision = "bf16-mixed" if has_bf16 else "fp32"
    if not failed.step_seconds:  # It could not be traced.
        return replace(failed, precision=precision)
    plan = plan_with_advice(_again(request, precision))
    if not plan.fits:
        refusal = _refusal(plan, f"{problem} The run has to go on in {precision}. {plan.why}")
        fix = f"{refusal.fix} On a larger machine the same command resumes; another job needs --overwrite."
        raise NoFitError(refusal.problem, fix, plan.shortage)
    return plan


def plan_without(request: PlanRequest, failed: Plan, mismatch: PlanMismatchError) -> tuple[PlanRequest, Plan]:
    """Plan again without the optimizations that a worker found not to be exact."""
    left = tuple(name for name in request.optimizations if name not in mismatch.optimizations)
    request = replace(request, optimizations=left)
    try:
        return request, plan_run(replace(_again(request, failed.precision), saved=request.saved), lambda _: None)
    except NoFitError as error:
        raise NoFitError(f"{mismatch.problem} {error.problem}", error.fix, error.shortage) from None


def same_job_plan(request: PlanRequest, earlier: Plan) -> Plan:
    """Plan again for a machine that has turned out otherwise. If nothing fits now, the earlier plan is tried."""
    if not earlier.step_seconds:
        return earlier
    plan = Planner(_again(request, earlier.precision)).plan()
    return plan if plan.fits else earlier


def _refusal(plan: Plan, problem: str) -> NoFitError:
    return NoFitError(problem, f"{'; or '.join(plan.advice) or 'use devices with more free memory'}.", plan.shortage)


def _again(request: PlanRequest, precision: str) -> PlanRequest:
    """Repeat the request in a given precision, for the devices that have it. The disk was judged at the start."""
    devices = tuple(
        each
        for each in request.machine.devices
        if not precision.startswith("bf16") or (each.capability or AMPERE) >= AMPERE
    )
    machine = replace(request.machine, devices=devices, disk_bytes=None)
    return replace(request, job=replace(request.job, precision=precision), machine=machine, saved=None)


def smaller_plan(request: PlanRequest, failed: Plan) -> Plan | None:
    """Plan again after `failed` ran out of memory, with its precision and overrides. None if nothing needs less."""
    overrides = request.overrides
    needed = max(device.peak_total_bytes / max(device.free_bytes, 1) for device in failed.devices)
    if not needed:  # It could not be traced.
        tokens = failed.micro_batch_tokens if overrides.micro_batch_tokens else max(1, failed.micro_batch_tokens // 4)
        plan = replace(
            failed, micro_batch_tokens=tokens, recompute="all" if overrides.recompute is None else overrides.recompute
        )
        return plan if plan != failed else None
    request = _again(request, failed.precision)
    free = {(device.node, device.index): device.free_bytes for device in failed.devices}
    devices = tuple(
        replace(each, free_bytes=int(free.get((each.node, each.index), each.free_bytes) * needed * _SHRINK))
        for each in request.machine.devices
    )
    plan = Planner(replace(request, machine=replace(request.machine, devices=devices))).plan()
    before, after = (max(device.peak_total_bytes for device in each.devices) for each in (failed, plan))
    return plan if plan.fits or after < before else None


def replay(saved: Plan, hardware: Hardware, overrides: Overrides) -> tuple[Hardware, Overrides]:
    """Turn a saved plan into devices and overrides. Whether it fits is worked out again for the job at hand."""
    if saved.loop.stock:
        raise InputError("--plan is a plan for a stock loop, not for `train`.", "plan again without --stock or --emit.")
    if overrides != Overrides():
        raise InputError(
            "--plan fixes everything, but other overrides are given too.", "give the plan or the overrides."
        )
    own = [device for device in saved.devices if device.node == saved.devices[0].node]
    if hardware.devices is None and not saved.devices[0].is_gpu:
        first = saved.devices[0]
        budget = f":{first.free_bytes / 1024}KiB" if first.free_bytes == first.capacity_bytes else ""
        hardware = replace(hardware, devices=(f"{len(own)}xcpu{budget}",))
    elif hardware.devices is None:
        hardware = replace(hardware, devices=tuple(str(device.index) for device in own))
    return hardware, Overrides(
        layout=saved.layout,
        offload=saved.offload,
        replicas=None if saved.parallel.holds_whole_model else saved.replicas,
        pipeline_parallel=saved.parallel.pipeline if saved.parallel.staged and saved.parallel.sharded else None,
        micro_batch=saved.micro_batch,
        micro_batch_tokens=saved.micro_batch_tokens,
        recompute=saved.recompute,
    )


def as_saved(request: PlanRequest, saved: Plan) -> PlanRequest:
    """Keep a saved plan's rates and cuts, so that a later selftest does not change who gets which example.

    On the same kinds of device, `auto` is its precision. Its optimizations are kept too, unless it is for another
    method, whose layers take other kernels.
    """
    rates, job = {device.name: device.rates for device in saved.devices}, request.job
    devices = tuple(replace(each, rates=rates.get(each.name, each.rates)) for each in request.machine.devices)
    request = replace(request, machine=replace(request.machine, devices=devices), saved=saved)
    if not all(device.name in rates for device in devices):
        return request
    job = replace(job, precision=saved.precision) if job.precision == "auto" else job
    if saved.optimizations is None or saved.job.get("method") != job.method:
        return replace(request, job=job)
    return replace(request, job=job, optimizations=saved.optimizations)
