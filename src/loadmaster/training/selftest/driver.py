"""The order of a selftest. Each part runs only if what it rests on has passed."""

import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from unittest import mock

from loadmaster.config.devices import Machine, size
from loadmaster.config.errors import InputError, RunError
from loadmaster.hardware.compatibility import usable_gpus
from loadmaster.hardware.cpu import cores
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.training.selftest.machine import check_stack, try_devices
from loadmaster.training.selftest.results import FAIL, WARN, Result, Selftest
from loadmaster.training.selftest.runs import Runs

_PACKAGES = ("loadmaster", "torch", "transformers", "peft", "accelerate", "bitsandbytes", "triton")


def run_selftest(hardware: Hardware, listen: Callable[[Result], None] = lambda _: None) -> Selftest:
    """`listen` hears each result as it comes."""
    started, results = time.monotonic(), []
    machine = None
    try:
        hardware, machine, notes = _find(hardware)
        found = _results(hardware, machine, notes)
    except RunError as error:
        found = iter([Result.failed("machine", "driver", error)])
    for result in found:
        results.append(result)
        listen(result)
    devices = [
        f"{device}: {size(device.free_bytes)} of {size(device.capacity_bytes)} free"
        for device in (machine.devices if machine else ())
    ]
    return Selftest(versions=_versions(), devices=devices, results=results, seconds=time.monotonic() - started)


def _find(hardware: Hardware) -> tuple[Hardware, Machine, list[str]]:
    """The machine with the catalogue's rates, and the hardware that names just its devices."""
    notes: list[str] = []
    machine = select_machine(
        hardware, lambda: usable_gpus(os.environ, notes.append, named=bool(hardware.devices)), notes.append
    )
    if machine.described:
        raise InputError(
            "--devices describes a machine, but a selftest proves this one.",
            "give local GPUs as --devices 0,2 or CPU workers as --devices 2xcpu, or leave it out.",
        )
    if machine.devices[0].kind == "cuda":
        return replace(hardware, devices=tuple(str(device.index) for device in machine.devices)), machine, notes
    if hardware.devices:
        return hardware, machine, notes
    hardware, machine, _ = _find(replace(hardware, devices=(f"{min(cores(), 2)}xcpu",)))
    return hardware, machine, notes


def _results(hardware: Hardware, machine: Machine, notes: list[str]) -> Iterator[Result]:
    yield from (Result("machine", "devices", WARN, note) for note in notes)
    yield from (stack := list(check_stack([device for device in machine.devices if device.kind == "cuda"])))
    if any(result.status == FAIL for result in stack):
        return
    with tempfile.TemporaryDirectory(prefix="loadmaster-") as temporary, mock.patch.dict(os.environ):
        results, found = try_devices(machine, Path(temporary))
        yield from results
        if found:
            runs = Runs(hardware, machine.devices, Path(temporary))
            yield from runs.against_one_device()
            yield from runs.against_predictions(min(each["rates"]["fp32_tflops"] for each in found))


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform(terse=True)}
    for name in _PACKAGES:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            versions[name] = "absent"
    return versions
