"""The driver, the torch build, the kernels, the links and the rates: all that is tried without training."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from loadmaster.errors import LoadmasterError, RunError
from loadmaster.hardware import compatibility, discovery, torch_build
from loadmaster.hardware.devices import LINK_EFFICIENCY, Device, Machine
from loadmaster.hardware.measured import save_factors
from loadmaster.job import Job
from loadmaster.launching.environment import FIXED_SEGMENTS, THROUGH_THE_HOST
from loadmaster.launching.failures import AllocatorError, BrokenLinkError, StoppedError, quoting_log
from loadmaster.launching.workers import run_workers
from loadmaster.layouts.speed import MEMORY_EFFICIENCY, PRODUCT_EFFICIENCY
from loadmaster.planning.defaults import default_plan
from loadmaster.plans import Pins
from loadmaster.selftest.device import PLAN_FILE, result_file
from loadmaster.selftest.results import FAIL, PASS, SKIP, WARN, Result

Found = list[dict[str, Any]]  # By rank: its rates and its kernels' outcomes.

_EFFICIENCIES = {"half_tflops": PRODUCT_EFFICIENCY, "fp32_tflops": PRODUCT_EFFICIENCY, "memory_gbps": MEMORY_EFFICIENCY}
_UNITS = {"half_tflops": "TFLOP/s in 16 bits", "fp32_tflops": "TFLOP/s in fp32", "memory_gbps": "GB/s of memory"}
_SLOW = 0.5  # Of what the catalogue leads one to expect.
_WAYS_ROUND: dict[type, tuple[str, dict[str, str], str]] = {
    BrokenLinkError: ("links", THROUGH_THE_HOST, "`train` goes through host memory by itself, which is slower."),
    AllocatorError: ("allocator", FIXED_SEGMENTS, "`train` takes fixed segments by itself, which waste more memory."),
}


def check_stack(gpus: Sequence[Device]) -> Iterator[Result]:
    """Hold the driver and the GPUs' architectures against the installed torch."""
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
    """Start a worker on each device. What `train` gets round is got round here too, and is a warning."""
    results: list[Result] = []
    environment: dict[str, str] = {}
    while True:
        try:
            found = _run(machine.devices, folder / f"devices-{len(results)}", environment)
        except StoppedError:
            raise
        except LoadmasterError as error:
            name, change, fix = _WAYS_ROUND.get(type(error), ("workers", {}, ""))
            if change.items() <= {**os.environ, **environment}.items():
                return [*results, Result.failed("machine", name, error)], []
            results.append(Result("machine", name, WARN, error.problem, f"{fix} To mend it, {error.fix}"))
            environment |= change
        else:
            return [*results, *_rates(machine, found), *_kernels(machine.devices, found)], found


def _run(devices: Sequence[Device], folder: Path, environment: dict[str, str]) -> Found:
    folder.mkdir()
    (folder / PLAN_FILE).write_text(json.dumps(default_plan(Job(max_length=2), devices, Pins()).to_dict()))
    try:
        run_workers("loadmaster.selftest.worker", devices, folder, folder / "kept", lambda: None, environment)
    except RunError as error:
        raise quoting_log(error, folder / "kept") from None
    return [json.loads(result_file(folder, rank).read_bytes()) for rank in range(len(devices))]


def _rates(machine: Machine, found: Found) -> Iterator[Result]:
    """Compare them with the catalogue's, and save them for the planner. Of like cards, the slowest counts."""
    devices = machine.devices
    factors: dict[str, dict[str, float]] = {device.name: {} for device in devices}
    for device, each in zip(devices, found, strict=True):
        rates = {name: each["rates"][name] for name in _EFFICIENCIES if name in each["rates"]}
        own = {name: rate / _EFFICIENCIES[name] / getattr(device.rates, name) for name, rate in rates.items()}
        factors[device.name] = {name: min(own[name], factors[device.name].get(name, own[name])) for name in own}
        detail = f"{device}: " + ", ".join(f"{rate:,.4g} {_UNITS[name]}" for name, rate in rates.items())
        slow = device.kind == "cuda" and min(own.values()) < _SLOW
        fix = "that is under half of what such a card reaches; look for other users, heat or a power limit." * slow
        yield Result("machine", "rates", WARN if slow else PASS, detail, fix, rates)
    if len(devices) < 2:
        yield Result("machine", "links", SKIP, "there is one device")
    else:
        reached, expected = min(each["rates"]["link_gbps"] for each in found), machine.bandwidth(devices) / 1e9
        link = (
            "nvlink_gbps"
            if expected == min(each.rates.nvlink_gbps for each in devices) * LINK_EFFICIENCY
            else "pcie_gbps"
        )
        factors = {name: each | {link: reached / expected} for name, each in factors.items()}
        slow = devices[0].kind == "cuda" and reached < expected * _SLOW
        yield Result(
            "machine",
            "links",
            WARN if slow else PASS,
            f"sums and copies arrive whole; all-reduce at {reached:.3g} GB/s, where {expected:.3g} was expected",
            "see `nvidia-smi topo -m` for a slow path between two cards." * slow,
            {"link_gbps": reached, "expected_gbps": expected},
        )
    try:
        save_factors(factors)
    except OSError as error:
        yield Result("machine", "rates", WARN, f"they cannot be saved: {error.strerror}", "set XDG_CACHE_HOME.")


def _kernels(devices: Sequence[Device], found: Found) -> Iterator[Result]:
    for name in dict.fromkeys(name for each in found for name in each["kernels"]):
        outcomes = {device: each["kernels"].get(name) for device, each in zip(devices, found, strict=True)}
        failures = [f"on {device}, {reason}" for device, reason in outcomes.items() if reason]
        name = name.removeprefix("the ")
        if not failures:
            yield Result("kernel", name, PASS, "equals the plain path")
        elif name.startswith("compiled") and name != "compiled step":  # Most often, there is no C compiler.
            yield Result("kernel", name, WARN, failures[0], "`train` goes on without it, a little slower.")
        else:
            yield Result("kernel", name, FAIL, failures[0], "report this table; try another release of torch.")
