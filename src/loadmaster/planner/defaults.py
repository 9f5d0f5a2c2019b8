"""What follows from the devices alone: the precision, and a modest plan for a model that cannot be traced."""

from collections.abc import Sequence

from loadmaster.config.devices import AMPERE, Device
from loadmaster.config.errors import InputError
from loadmaster.config.job import Job
from loadmaster.config.plan import DevicePlan, Overrides, Plan

_MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 2048}
_NATIVE_FP16 = 7.0  # A compute capability.


def default_plan(job: Job, devices: Sequence[Device], overrides: Overrides) -> Plan:
    assert job.max_length is not None
    layout = overrides.layout or ("zero3" if overrides.offload else "ddp" if len(devices) > 1 else "single")
    if layout in {"pipeline", "split"}:
        raise InputError(
            f"--layout {layout} needs a trace to choose its cuts, and this model cannot be run without weights.",
            "use --layout zero3.",
        )
    if layout == "single":
        devices = (max(devices, key=lambda device: device.free_bytes),)
    tokens = overrides.micro_batch * job.max_length if overrides.micro_batch else _MICRO_BATCH_TOKENS[devices[0].kind]
    return Plan(
        layout=layout,
        devices=tuple(DevicePlan(**vars(device), share=1 / len(devices)) for device in devices),
        precision=native_precision(job.precision, devices),
        replicas=1 if layout.startswith("zero") else len(devices),
        offload=bool(overrides.offload),
        micro_batch=overrides.micro_batch,
        micro_batch_tokens=overrides.micro_batch_tokens or tokens,
        recompute=overrides.recompute or "none",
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
