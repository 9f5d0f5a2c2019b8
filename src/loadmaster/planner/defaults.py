"""What follows from the devices alone: the precision, and a modest plan for a model that cannot be traced."""

from collections.abc import Iterable, Sequence

from loadmaster.config.devices import AMPERE, Device
from loadmaster.config.errors import InputError
from loadmaster.config.job import Job
from loadmaster.config.parallelism import Parallelism
from loadmaster.config.plan import DevicePlan, Overrides, Plan
from loadmaster.kernels.registry import COMPILE, OPTIMIZATIONS

_NATIVE_FP16 = 7.0  # A compute capability.


def default_plan(
    job: Job, devices: Sequence[Device], overrides: Overrides, optimizations: Iterable[str] = OPTIMIZATIONS
) -> Plan:
    assert job.max_length is not None
    layout = overrides.layout or ("zero3" if overrides.offload else "ddp" if len(devices) > 1 else "single")
    parallel = Parallelism.over(layout, len(devices), bool(overrides.offload))
    if parallel.staged or parallel.device_mapped or overrides.pipeline_parallel:
        asked = "--pipeline-parallel" if overrides.pipeline_parallel else f"--layout {layout}"
        raise InputError(
            f"{asked} needs a trace to choose its cuts, and this model cannot be run without weights.",
            "use --layout zero3.",
        )
    if not parallel.distributed:
        devices = (max(devices, key=lambda device: device.free_bytes),)
    tokens = overrides.micro_batch * job.max_length if overrides.micro_batch else devices[0].backend.untraced_tokens
    return Plan(
        parallel=parallel,
        devices=tuple(DevicePlan(**vars(device), share=1 / len(devices)) for device in devices),
        precision=native_precision(job.precision, devices),
        micro_batch=overrides.micro_batch,
        micro_batch_tokens=overrides.micro_batch_tokens or tokens,
        recompute=overrides.recompute or "none",
        optimizations=tuple(name for name in optimizations if name != COMPILE),
    )


def native_precision(asked: str, devices: Sequence[Device], fp16_overflows: bool = False) -> str:
    oldest = min(devices, key=lambda device: device.capability or 0)
    if oldest.capability is None:
        return "fp32" if asked == "auto" else asked
    if oldest.capability >= AMPERE:
        return "bf16-mixed" if asked == "auto" else asked
    native = "fp16-mixed" if oldest.capability >= _NATIVE_FP16 and not fp16_overflows else "fp32"
    if asked.startswith("bf16"):
        raise InputError(
            f"--precision {asked} needs compute capability {AMPERE}, but {oldest} has {oldest.capability}.",
            f"use --precision {native}, or leave the flag out.",
        )
    return native if asked == "auto" else asked
