"""A plan from the user's pins, with modest defaults for the rest. Nothing is measured."""

from loadmaster.errors import InputError
from loadmaster.hardware.devices import Device
from loadmaster.job import Job
from loadmaster.plans import Pins, Plan

# About where a forward pass stops getting faster per token, so more would only cost memory.
_MICRO_BATCH_TOKENS = {"cpu": 512, "cuda": 2048}
_NATIVE_BF16 = 8.0  # Compute capabilities.
_NATIVE_FP16 = 7.0


def default_plan(job: Job, devices: tuple[Device, ...], pins: Pins) -> Plan:
    assert job.max_length is not None
    layout = pins.layout or ("ddp" if len(devices) > 1 else "single")
    if layout == "single":
        devices = (max(devices, key=lambda device: device.free_bytes or 0),)
    tokens = pins.micro_batch * job.max_length if pins.micro_batch else _MICRO_BATCH_TOKENS[devices[0].kind]
    return Plan(
        layout=layout,
        devices=devices,
        precision=_precision(job.precision, devices),
        micro_batch=pins.micro_batch,
        micro_batch_tokens=tokens,
        recompute=pins.recompute or "none",
    )


def _precision(asked: str, devices: tuple[Device, ...]) -> str:
    oldest = min(devices, key=lambda device: device.capability or 0)
    if oldest.capability is None:
        return "fp32" if asked == "auto" else asked
    if oldest.capability >= _NATIVE_BF16:
        return "bf16-mixed" if asked == "auto" else asked
    native = "fp16-mixed" if oldest.capability >= _NATIVE_FP16 else "fp32"
    if asked.startswith("bf16"):
        raise InputError(
            f"--precision {asked} needs compute capability {_NATIVE_BF16}, but {oldest} has {oldest.capability}.",
            f"use --precision {native}, or leave the flag out.",
        )
    return native if asked == "auto" else asked
