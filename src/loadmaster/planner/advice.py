"""When nothing fits: the smallest changes that would. Each is itself planned, on the rest of the machine as it is."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from loadmaster.config.devices import GIB, MARGIN, Device, size
from loadmaster.config.errors import InputError, LoadmasterError
from loadmaster.config.plan import Overrides, Plan
from loadmaster.data.store import Examples
from loadmaster.hardware.catalogue import described_gpu
from loadmaster.hardware.selection import usual_host_bytes
from loadmaster.models.lora import resolve_lora
from loadmaster.models.quantization import check_stored_format
from loadmaster.planner.planner import Planner, PlanRequest
from loadmaster.planner.search import CLEARLY_FASTER

_GPUS_A_NODE = 8
_MAX_GPUS = 1024
MIN_LENGTH = 64
_LARGEST_GPU = "B200"


def plan_with_advice(request: PlanRequest) -> Plan:
    plan, overrides = Planner(request).plan(), request.overrides
    # One old GPU would hold the others to its precision and its attention kernels.
    newer = tuple(device for device in request.machine.devices if device.has_bf16)
    if 0 < len(newer) < len(request.machine.devices) and not (overrides.layout or overrides.pipeline_parallel):
        with contextlib.suppress(InputError):  # --replicas may not divide so few.
            without = Planner(_on(request, devices=newer)).plan()
            if without.fits and (not plan.fits or without.step_seconds <= plan.step_seconds * CLEARLY_FASTER):
                return without
    if plan.fits:
        return plan
    return replace(plan, advice=tuple(_alone(request) or _together(request)))


class _Change(NamedTuple):
    text: str
    request: PlanRequest  # With the change made.
    plan: Plan  # For that request, and it fits.


def _alone(request: PlanRequest) -> list[str]:
    changes = [*_more_room(request), *_changes(request)]
    return [f"{change.text} fits with {change.plan.name}" for change in changes]


def _together(request: PlanRequest) -> list[str]:
    """Try each change on top of ever more others, with the RAM and disk that it needs, when no one is enough."""
    for texts, relaxed in _relaxations(request):
        unlimited = _on(relaxed, host_bytes=None, disk_bytes=None)
        found = itertools.chain(_tried("", unlimited) if texts else (), _changes(unlimited))
        for change in found:
            machine = relaxed.machine
            host_bytes = machine.host_bytes
            if machine.host_assumed:
                host_bytes = usual_host_bytes([each for each in change.request.machine.devices if not each.node])
            limited = _on(change.request, host_bytes=host_bytes, disk_bytes=machine.disk_bytes)
            for whole in _tried("", limited) or _more_room(limited):
                return [f"{' and '.join(filter(None, (*texts, change.text, whole.text)))} fits with {whole.plan.name}"]
    return []


def _relaxations(request: PlanRequest) -> Iterator[tuple[list[str], PlanRequest]]:
    texts: list[str] = []
    yield texts, request
    if request.overrides != Overrides():
        yield (texts := [*texts, "leaving the overrides out"]), (request := replace(request, overrides=Overrides()))
    if request.job.method != "qlora":
        with contextlib.suppress(LoadmasterError):  # The model may take no adapter.
            Planner(adapted := _with_job(request, method="qlora"))
            yield [*texts, "--method qlora"], adapted
    largest = _described(request, described_gpu(_LARGEST_GPU), _GPUS_A_NODE)
    yield [*texts, f"nodes of {_GPUS_A_NODE} × {_LARGEST_GPU}"], largest


def _changes(request: PlanRequest) -> Iterator[_Change]:
    if request.overrides != Overrides():
        yield from _tried("leaving the overrides out", replace(request, overrides=Overrides()))
    yield from _methods(request)
    yield from _shorter(request)
    yield from _more_gpus(request) if request.machine.devices[0].is_gpu else _larger_workers(request)


def _tried(text: str, request: PlanRequest) -> list[_Change]:
    """Return the change if it fits, planned as the command would. A quick estimate comes first, since most do not."""
    with contextlib.suppress(LoadmasterError):
        if (planner := Planner(request)).estimates()[0].fits and (plan := planner.plan()).fits:
            return [_Change(text, request, plan)]
    return []


def _on(request: PlanRequest, **changes: Any) -> PlanRequest:
    return replace(request, machine=replace(request.machine, **changes))


def _with_job(request: PlanRequest, **changes: Any) -> PlanRequest:
    check_stored_format(request.source, job := replace(request.job, **changes))
    return replace(request, job=resolve_lora(job, request.source))


def _more_room(request: PlanRequest) -> list[_Change]:
    """Find the least host RAM and disk, in whole GiB, with which the devices are enough."""
    machine = request.machine
    for roomy in _tried("", _on(request, host_bytes=None, disk_bytes=None)):
        plans = [each for each in (roomy.plan, *roomy.plan.alternatives) if each.fits]
        for plan in sorted(plans, key=lambda each: each.host_bytes):
            needed, texts = {}, []
            host_gib, disk_gib = math.ceil(plan.host_bytes * (1 + MARGIN) / GIB), math.ceil(plan.disk_bytes / GIB)
            if machine.host_bytes is not None and plan.host_bytes * (1 + MARGIN) > machine.host_bytes:
                needed["host_bytes"] = host_gib * GIB
                texts.append(f"{host_gib} GiB of free host RAM, in place of {size(machine.host_bytes)},")
            if machine.disk_bytes is not None and plan.disk_bytes > machine.disk_bytes:
                needed["disk_bytes"] = disk_gib * GIB
                texts.append(f"an --out with {disk_gib} GiB free, in place of {size(machine.disk_bytes)},")
            if needed and (found := _tried(" and ".join(texts), _on(request, **needed))):
                return found
    return []


def _methods(request: PlanRequest) -> Iterator[_Change]:
    changes = {
        "full": [("optimizer", "adamw-8bit"), ("method", "lora"), ("method", "qlora")],
        "lora": [("method", "qlora")],
    }
    for name, value in changes.get(request.job.method, []):
        with contextlib.suppress(LoadmasterError):
            for change in _tried(f"--{name} {value}", _with_job(request, **{name: value})):
                yield change
                if name == "method":
                    return


def shorter_lengths(length: int) -> list[int]:
    """List the powers of two below `length` that are worth advising, from the shortest."""
    return [1 << power for power in range(length.bit_length()) if MIN_LENGTH <= 1 << power < length]


def _shorter(request: PlanRequest) -> Iterator[_Change]:
    """Find the longest --max-length that fits, judged as if every example were of that length."""

    def at(length: int) -> Iterator[_Change]:
        shorter = replace(request, job=replace(request.job, max_length=length), data=None)
        for change in _tried(f"--max-length {length}", shorter):
            yield change._replace(text=change.text + _cost_of_cutting(request, length))

    lengths = shorter_lengths(request.job.max_length or 1)
    # Below some length, an image leaves no room for text. So the shortest may fail where a longer one fits.
    if any(any(at(length)) for length in lengths[:1] + lengths[5:6]):
        yield from itertools.islice(itertools.chain.from_iterable(map(at, reversed(lengths))), 1)


def _cost_of_cutting(request: PlanRequest, length: int) -> str:
    if request.data is None:
        return ""
    share = Examples(request.data.train).lost_share(length, windows_too=request.job.truncate)
    lost = "none" if not share else f"{share:.1%}" if share >= 0.001 else "under 0.1%"
    return f", which loses {lost} of the labelled tokens,"


def _more_gpus(request: PlanRequest) -> list[_Change]:
    """Find the fewest GPUs that fit, on a machine with the same RAM unless that was only assumed."""
    devices = request.machine.devices
    gpu = max(devices, key=lambda device: device.capacity_bytes)
    emptied = tuple(replace(each, free_bytes=each.capacity_bytes) for each in devices)
    freeing = "freeing the memory that is taken or reserved"
    if emptied != devices and (found := _tried(freeing, _on(request, devices=emptied))):
        return found
    count, planner = len(devices), Planner(_described(request, gpu, len(devices)))
    while (count := count + 1 if count < _GPUS_A_NODE else 2 * count // _GPUS_A_NODE * _GPUS_A_NODE) <= _MAX_GPUS:
        larger = _described(request, gpu, count)
        nodes = f", in {count // _GPUS_A_NODE} nodes," if count > _GPUS_A_NODE else ""
        with contextlib.suppress(LoadmasterError):  # An override may not divide so many.
            text = f"a machine of {count} × {gpu.name}{nodes}"
            if planner.estimates(larger.machine)[0].fits and (found := _tried(text, larger)):
                return found
    return []


def _larger_workers(request: PlanRequest) -> list[_Change]:
    """Find the least power of two of bytes that is enough for each CPU worker, within the machine's RAM."""
    machine, planner = request.machine, Planner(request)
    max_bytes = (machine.host_bytes or 0) // len(machine.devices)
    for power in range(machine.devices[0].capacity_bytes.bit_length(), max_bytes.bit_length()):
        workers = tuple(replace(each, capacity_bytes=1 << power, free_bytes=1 << power) for each in machine.devices)
        text, larger = f"{size(1 << power)} for each CPU worker", _on(request, devices=workers)
        if planner.estimates(larger.machine)[0].fits and (found := _tried(text, larger)):
            return found
    return []


def _described(request: PlanRequest, gpu: Device, count: int) -> PlanRequest:
    gpus = tuple(
        replace(gpu, node=place // _GPUS_A_NODE, index=place % _GPUS_A_NODE, free_bytes=gpu.capacity_bytes)
        for place in range(count)
    )
    machine = request.machine
    assumed = machine.host_assumed and machine.host_bytes is not None
    return _on(
        request, devices=gpus, host_bytes=usual_host_bytes(gpus[:_GPUS_A_NODE]) if assumed else machine.host_bytes
    )
