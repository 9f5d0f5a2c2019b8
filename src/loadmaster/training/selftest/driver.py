"""The order of a selftest, and its checks of the machine. Each part runs only if what it rests on has passed."""

import functools
import json
import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from unittest import mock

from loadmaster.config.devices import Device, Machine, size
from loadmaster.config.errors import InputError, LoadmasterError, Log, RunError
from loadmaster.config.job import Job
from loadmaster.config.plan import Overrides
from loadmaster.hardware import compatibility, discovery, torch_build
from loadmaster.hardware.catalogue import save_factors
from loadmaster.hardware.compatibility import usable_gpus
from loadmaster.hardware.host import cores
from loadmaster.hardware.overhead import CONTEXT_BYTES, communicator_bytes
from loadmaster.hardware.selection import Hardware, select_machine
from loadmaster.launch.environment import find_workaround
from loadmaster.launch.failures import BrokenLinkError, StoppedError, quoting_log
from loadmaster.launch.heartbeat import Watchdog
from loadmaster.launch.supervisor import run_workers
from loadmaster.planner.cost.speed import MEMORY_EFFICIENCY, PRODUCT_EFFICIENCY
from loadmaster.planner.defaults import default_plan
from loadmaster.training.selftest.device import result_file
from loadmaster.training.selftest.results import FAIL, PASS, PLAN_FILE, SKIP, WARN, Result, Selftest
from loadmaster.training.selftest.runs import Runs

_PACKAGES = ("loadmaster", "torch", "transformers", "peft", "accelerate", "bitsandbytes", "triton")


def run_selftest(hardware: Hardware, listen: Callable[[Result], None] = lambda _: None) -> Selftest:
    """Run every check, and pass each result to `listen` as it comes."""
    started, results = time.monotonic(), []
    machine, notes = None, list[str]()
    try:
        hardware, machine = _find(hardware, notes.append)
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


def _find(hardware: Hardware, log: Log) -> tuple[Hardware, Machine]:
    """Return the hardware that names just the machine's devices, and the machine with the catalogue's rates."""
    machine = select_machine(hardware, lambda: usable_gpus(os.environ, log, named=bool(hardware.devices)), log)
    if machine.described:
        raise InputError(
            "--devices describes a machine, but a selftest proves this one.",
            "give local GPUs as --devices 0,2 or CPU workers as --devices 2xcpu, or leave it out.",
        )
    if machine.devices[0].is_gpu:
        return replace(hardware, devices=tuple(str(device.index) for device in machine.devices)), machine
    if hardware.devices:
        return hardware, machine
    return _find(replace(hardware, devices=(f"{min(cores(), 2)}xcpu",)), log)


def _results(hardware: Hardware, machine: Machine, notes: list[str]) -> Iterator[Result]:
    yield from (Result("machine", "devices", WARN, note) for note in notes)
    yield from (stack := list(check_stack([device for device in machine.devices if device.is_gpu])))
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


Found = list[dict[str, Any]]  # By rank: its rates and its kernels' outcomes.

_EFFICIENCIES = {"half_tflops": PRODUCT_EFFICIENCY, "fp32_tflops": PRODUCT_EFFICIENCY, "memory_gbps": MEMORY_EFFICIENCY}
_UNITS = {"half_tflops": "TFLOP/s in 16 bits", "fp32_tflops": "TFLOP/s in fp32", "memory_gbps": "GB/s of memory"}
_SLOW = 0.5  # Of what the catalogue leads one to expect.


def check_stack(gpus: Sequence[Device]) -> Iterator[Result]:
    """Check the driver and the GPUs' architectures against the installed torch."""
    survey, build = discovery.survey(), torch_build.installed_torch()
    if not gpus:
        yield from (Result("machine", name, SKIP, "no GPU is used") for name in ("driver", "architecture"))
        return
    newest = ", for CUDA up to {}.{}".format(*survey.cuda) if survey.cuda else ""
    needed = ", ".join(dict.fromkeys(f"sm_{round((gpu.capability or 0) * 10)}" for gpu in gpus))
    for name, problem, detail in (
        ("driver", compatibility.build_problem(survey, build, gpus), f"{survey.driver}{newest}"),
        ("architecture", compatibility.architecture_problem(survey, build, gpus), f"{needed}, on {build}"),
    ):
        yield Result.failed("machine", name, problem) if problem else Result("machine", name, PASS, detail)
    yield from (Result("machine", "lost GPU", WARN, lost, "see the Xid lines in dmesg.") for lost in survey.lost)


def try_devices(machine: Machine, folder: Path) -> tuple[list[Result], Found]:
    """Start a worker on each device. What `train` gets round is a warning, and stays got round in `os.environ`."""
    results: list[Result] = []
    while True:
        try:
            found = _run(machine.devices, folder / f"devices-{len(results)}")
        except StoppedError:
            raise
        except LoadmasterError as error:
            if (workaround := find_workaround(error, os.environ)) is None:
                name = "links" if isinstance(error, BrokenLinkError) else "workers"
                return [*results, Result.failed("machine", name, error)], []
            fix = f"`train` goes on {workaround.text}. To mend it, {error.fix}"
            results.append(Result("machine", workaround.name, WARN, error.problem, fix))
            os.environ |= workaround.variables
        else:
            devices = machine.devices
            return [*results, *_rates(machine, found), *_overhead(devices, found), *_kernels(devices, found)], found


def _run(devices: Sequence[Device], folder: Path) -> Found:
    folder.mkdir()
    (folder / PLAN_FILE).write_text(json.dumps(default_plan(Job(max_length=2), devices, Overrides()).to_dict()))
    poll = functools.partial(Watchdog(folder, devices, lambda _: None).poll, 0, on_disk=False)
    try:
        run_workers("loadmaster.training.worker", devices, folder, folder / "kept", poll, {})
    except RunError as error:
        raise quoting_log(error, folder / "kept") from None
    return [json.loads(result_file(folder, rank).read_bytes()) for rank in range(len(devices))]


def _rates(machine: Machine, found: Found) -> Iterator[Result]:
    """Compare the rates with the catalogue's, and save them for plans. Of like GPUs, the slowest sound one counts."""
    devices = machine.devices
    factors: dict[str, dict[str, float]] = {}
    for device, each in zip(devices, found, strict=True):
        rates = {name: each["rates"][name] for name in _EFFICIENCIES if name in each["rates"]}
        own = {name: rate / _EFFICIENCIES[name] / getattr(device.rates, name) for name, rate in rates.items()}
        detail = f"{device}: " + ", ".join(f"{rate:,.4g} {_UNITS[name]}" for name, rate in rates.items())
        if device.is_gpu and min(own.values()) < _SLOW:
            fix = "that is under half of what such a GPU reaches, so it is not saved; look for other users or heat."
            yield Result("machine", "rates", WARN, detail, fix, rates)
        else:
            factors[device.name] = {name: min(own[name], factors.get(device.name, own)[name]) for name in own}
            yield Result("machine", "rates", PASS, detail, figures=rates)
    if len(devices) < 2:
        yield Result("machine", "links", SKIP, "there is one device")
    else:
        reached, expected = min(each["rates"]["link_gbps"] for each in found), machine.bandwidth(devices) / 1e9
        factors = {name: each | {"link_factor": reached / expected} for name, each in factors.items()}
        slow = devices[0].is_gpu and reached < expected * _SLOW
        yield Result(
            "machine",
            "links",
            WARN if slow else PASS,
            f"sums and copies arrive whole; all-reduce at {reached:.3g} GB/s, where {expected:.3g} was expected",
            "see `nvidia-smi topo -m` for a slow link between two GPUs." if slow else "",
            {"link_gbps": reached, "expected_gbps": expected},
        )
    try:
        save_factors(factors)
    except OSError as error:
        yield Result("machine", "rates", WARN, f"they cannot be saved: {error.strerror}", "set XDG_CACHE_HOME.")


def _overhead(devices: Sequence[Device], found: Found) -> Iterator[Result]:
    """Check what a worker takes besides its tensors against what plans allow for it."""
    on_gpu = CONTEXT_BYTES + (communicator_bytes(devices[0]) if len(devices) > 1 else 0)
    for name, key, allowed, fix in (
        ("context and NCCL", "gpu_bytes", on_gpu, "keep the difference free with --reserve."),
        ("a worker's own RAM", "host_bytes", devices[0].backend.process_bytes, "leave the difference spare."),
    ):
        if key in found[0]["overhead"]:
            real = max(each["overhead"][key] for each in found)
            status, advice = (PASS, "") if real <= allowed else (WARN, fix)
            detail = f"{size(real)}, where plans allow {size(allowed)}"
            yield Result("prediction", name, status, detail, advice, {"bytes": real, "allowed_bytes": allowed})


def _kernels(devices: Sequence[Device], found: Found) -> Iterator[Result]:
    for name in dict.fromkeys(name for each in found for name in each["kernels"]):
        outcomes = {device: each["kernels"].get(name) for device, each in zip(devices, found, strict=True)}
        failures = [f"on {device}, {reason}" for device, reason in outcomes.items() if reason]
        name = name.removeprefix("the ")
        if not failures:
            yield Result("kernel", name, PASS, "equals plain PyTorch")
        elif name.startswith("compiled") and name != "compiled step":  # Most often, there is no C compiler.
            yield Result("kernel", name, WARN, failures[0], "`train` goes on without it, a little slower.")
        else:
            yield Result("kernel", name, FAIL, failures[0], "report this table; try another release of torch.")
