"""The report, from what each process saw: each GPU's peak, and what is wrong with how they compare."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from loadmaster.config.devices import BACKENDS, Device, size
from loadmaster.config.errors import Finding
from loadmaster.diagnose.faults.memory import CROWDED_FIRST_GPU, HOST_OUT_OF_MEMORY, OUT_OF_MEMORY, UNEVEN_MEMORY
from loadmaster.diagnose.faults.ranks import TOO_MANY_PROCESSES
from loadmaster.hardware.overhead import Footprint, communicator_bytes
from loadmaster.rehearsal.results import DeviceReport, HostReport, RankResult, Rehearsal, Request

_UNEVEN = 1.25  # The fullest GPU over the emptiest.
_PLAN_TOLERANCE = 1.03
_NOTABLE_BYTES = 2**28  # Of a difference.
_NOT_MODELLED = (
    "Not modelled: speed, the links, disk space, custom CUDA kernels, torch.compile, "
    "and fragmentation beyond a usual share."
)
_FIRST_BATCHES = "Only the first batches ran, so a longer one later may need more."
_SHAPE_ONLY = (
    "This was shape-only: losses, metrics and generated text mean nothing, and generation stopped after a few tokens."
)


def build_report(request: Request, everything: Sequence[RankResult], crash: Finding | None) -> Rehearsal:
    results = [each for each in everything if not each.launch]
    launches = [
        [each for each in everything if each.launch == launch]
        for launch in sorted({each.launch for each in everything} - {0})
    ]
    # When a rank fails, the others only lose their peer.
    failed = sorted((each for each in results if each.failed_at), key=lambda each: each.failed_at or 0)
    findings = [finding for result in everything if result not in failed[1:] for finding in result.findings]
    findings += [crash] if crash and not failed else []
    own = [_device(gpu, results, (request.processes or 1) > 1) for gpu in request.devices]
    # A run's workers come and go, and what the script holds lies beside each set of them.
    devices = [
        max([alone, *(_with_workers(gpu, results, each) for each in launches)], key=lambda each: each.peak_total_bytes)
        for gpu, alone in zip(request.devices, own, strict=True)
    ]
    host = max((_host(request, results, each) for each in launches or [[]]), key=lambda each: each.peak_total_bytes)
    findings += [*_crowding(request, results), *_too_full(devices, results, findings), *_host_too_full(host)]
    findings += [] if failed else _retries(launches)
    findings = [each for each in findings if each.code == "too-many-processes"][-1:] or findings  # The rest follows.
    if not any(finding.severity == "error" for finding in findings):
        findings += _unevenness(own, results)
    findings = sorted({(each.code, each.message): each for each in findings}.values(), key=lambda each: each.severity)
    steps = sum(max((each.steps for each in group), default=0) for group in (results, *launches))
    notes = [note for result in everything for note in result.notes]
    notes += [] if steps or failed else ["No optimizer step ran, so the peaks are not those of training."]
    notes += [_FIRST_BATCHES] if steps and not request.compute and not launches else []
    notes += [] if request.compute else [*_past_the_plan(launches), _SHAPE_ONLY]  # Computed attention is the CPU's.
    return Rehearsal(
        ok=not any(finding.severity == "error" for finding in findings),
        script=" ".join([request.script, *request.arguments[:1]]) if request.script == "loadmaster" else request.script,
        compute=request.compute,
        processes=max([request.processes or 1, *map(len, launches)]),
        steps=steps,
        devices=devices,
        host=host,
        findings=findings,
        waits=dict(sum((Counter(each.waits) for each in everything), Counter())),
        plan=launches[-1][0].plan if launches else None,
        losses=[loss for workers in launches for loss in workers[0].losses],
        notes=list(dict.fromkeys([*notes, _NOT_MODELLED])),
    )


def _with_workers(gpu: Device, results: Sequence[RankResult], workers: Sequence[RankResult]) -> DeviceReport:
    plan = workers[0].plan
    planned = (each.peak_allocated_bytes for each in (plan.devices if plan else ()) if each.index == gpu.index)
    return replace(_device(gpu, [*results, *workers], several=False), planned_bytes=next(planned, None) or None)


def _host(request: Request, results: Sequence[RankResult], workers: Sequence[RankResult]) -> HostReport:
    processes = [*results, *workers]
    tensors = sum(each.host_bytes for each in processes)
    kinds = ("cuda" if any(use.peak_bytes for use in each.uses) else "cpu" for each in processes)
    shared = sum(
        _device(gpu, processes, several=False).peak_total_bytes for gpu in request.devices if gpu.uses_host_memory
    )
    plan = workers[0].plan if workers else None
    return HostReport(
        free_bytes=request.host_bytes,
        assumed=request.host_assumed,
        peak_allocated_bytes=tensors,
        pinned_bytes=sum(each.pinned_bytes for each in processes),
        peak_total_bytes=tensors + shared + sum(BACKENDS[kind].process_bytes for kind in kinds),
        planned_bytes=(plan and plan.host_bytes) or None,
    )


def _host_too_full(host: HostReport) -> Iterator[Finding]:
    if host.free_bytes is not None and host.peak_total_bytes > host.free_bytes:
        yield HOST_OUT_OF_MEMORY.finding(
            severity="error" if host.peak_allocated_bytes > host.free_bytes and not host.assumed else "warning",
            message=f"The processes hold up to {size(host.peak_total_bytes)} of host RAM, and the machine "
            f"{'is assumed to have' if host.assumed else 'has'} {size(host.free_bytes)}.",
        )


def _past_the_plan(launches: Sequence[Sequence[RankResult]]) -> Iterator[str]:
    for workers in launches:
        for device in plan.devices if (plan := workers[0].plan) else ():
            held, planned = sum(each.uses[device.index].peak_bytes for each in workers), device.peak_allocated_bytes
            if planned and held > planned * _PLAN_TOLERANCE + _NOTABLE_BYTES:
                yield (
                    f"GPU {device.index} held {size(held - planned)} more than was planned. "
                    "Keep that room with train's --reserve, and please report it."
                )


def _retries(launches: Sequence[Sequence[RankResult]]) -> list[Finding]:
    """Warn of each plan that ran out of memory. `train` gets round that, but loses the steps since its checkpoint."""
    return [
        OUT_OF_MEMORY.finding(
            severity="warning",
            message=f"The plan {plan.name} ran out of memory, and the run went on with a smaller one.",
            fix="keep some room with --reserve, to start with a smaller plan.",
        )
        for workers in launches
        if any(each.out_of_memory for each in workers) and (plan := workers[0].plan)
    ]


def _home(result: RankResult) -> int:
    """Return the GPU that a rank works on. Of two with as much on them, the later: ranks stray to the first."""
    return max(range(len(result.uses)), key=lambda index: (result.uses[index].peak_bytes, index))


def _device(gpu: Device, results: Sequence[RankResult], several: bool) -> DeviceReport:
    uses = [(result, result.uses[gpu.index]) for result in results if result.uses[gpu.index].peak_bytes]
    total = round(
        sum(
            Footprint(
                on_gpu=True,
                fixed_segments=not result.expandable,
                nccl_bytes=max(result.communicators, several) * communicator_bytes(gpu),
                largest_bytes=use.largest_bytes,
            ).total(float(use.peak_bytes))
            for result, use in uses
        )
    )
    return DeviceReport(
        index=gpu.index,
        name=gpu.name,
        capacity_bytes=gpu.capacity_bytes,
        free_bytes=gpu.free_bytes,
        peak_allocated_bytes=sum(use.peak_bytes for _, use in uses),
        peak_total_bytes=total,
        headroom_bytes=gpu.free_bytes - total,
        phase=max((use for _, use in uses), key=lambda use: use.peak_bytes).phase if uses else "unused",
        foreign_bytes=sum(use.peak_bytes for result, use in uses if several and _strays_to(result, gpu.index, results)),
    )


def _strays_to(result: RankResult, index: int, results: Sequence[RankResult]) -> bool:
    """Say whether a GPU is another rank's own. A rank may have a group of GPUs, but not such a one."""
    return index != _home(result) and any(_home(other) == index for other in results)


def _crowding(request: Request, results: Sequence[RankResult]) -> Iterator[Finding]:
    working = [result for result in results if any(use.peak_bytes for use in result.uses)]
    visible = max((len(result.visible) for result in results), default=0)
    if 0 < visible < (request.processes or 1):
        yield TOO_MANY_PROCESSES.finding(
            message=f"{request.processes} processes, but only {visible} GPUs are visible. "
            "Ranks that share a GPU crash when NCCL starts.",
            fix=f"start {visible} processes, and accumulate more to keep the batch size.",
        )
        return
    for gpu in request.devices:
        sharing = [result for result in working if _home(result) == gpu.index][1:]
        strays = [each for each in working if each.uses[gpu.index].peak_bytes and _strays_to(each, gpu.index, results)]
        if others := sharing + strays:
            uses = [result.uses[gpu.index] for result in others]
            where: dict[str, Any] = uses[0].first_use or {}
            yield CROWDED_FIRST_GPU.finding(
                severity="error" if sharing else "warning",
                message=f"Other ranks ({', '.join(str(result.rank) for result in others)}) hold "
                f"{size(sum(use.peak_bytes for use in uses))} on GPU {gpu.index}, and a CUDA context each.",
                **where,
            )


def _too_full(devices: list[DeviceReport], results: Sequence[RankResult], found: list[Finding]) -> Iterator[Finding]:
    if any(finding.code == "out-of-memory" for finding in found):
        return
    for device in devices:
        projected = sum(result.uses[device.index].projected_bytes for result in results)
        room = f"GPU {device.index}, which has {size(device.free_bytes)}"
        if projected > device.free_bytes:
            yield OUT_OF_MEMORY.finding(
                message=f"Evaluation gathers more with each batch, and would end with {size(projected)} on {room}.",
                fix=OUT_OF_MEMORY.variant("gathered logits").fix,
            )
        elif (generated := sum(result.uses[device.index].generated_bytes for result in results)) > device.free_bytes:
            yield OUT_OF_MEMORY.finding(
                severity="warning",
                message=f"If generation reaches its full length, it will hold {size(generated)} on {room}.",
                fix="generate in smaller batches, or with fewer beams or new tokens.",
            )
        elif device.headroom_bytes < 0:
            yield OUT_OF_MEMORY.finding(
                severity="error" if device.peak_allocated_bytes > device.free_bytes else "warning",
                message=f"In {device.phase}, {size(device.peak_allocated_bytes)} is allocated on {room}. "
                f"With contexts and the allocator's slack that is about {size(device.peak_total_bytes)}.",
                fix="use less memory, or set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to shrink the slack.",
            )


def _unevenness(devices: list[DeviceReport], results: Sequence[RankResult]) -> list[Finding]:
    seen = [device for device in devices if any(device.index in result.visible for result in results)]
    used = [device for device in seen if device.peak_allocated_bytes]
    compared = seen if len(results) == 1 else used  # A launch leaves GPUs out on purpose.
    if len(used) < 2:
        return []
    emptiest, *_, fullest = sorted(compared, key=lambda device: device.peak_allocated_bytes / max(device.free_bytes, 1))
    ratio_holds = (
        fullest.peak_allocated_bytes * emptiest.free_bytes
        > _UNEVEN * emptiest.peak_allocated_bytes * fullest.free_bytes
    )
    if not ratio_holds or abs(fullest.peak_allocated_bytes - emptiest.peak_allocated_bytes) < _NOTABLE_BYTES:
        return []
    where = next(filter(None, (result.uses[fullest.index].first_use for result in results)), {})
    return [
        UNEVEN_MEMORY.finding(
            severity="warning",
            message=f"GPU {fullest.index} peaks at {size(fullest.peak_allocated_bytes)} in {fullest.phase}, "
            f"and GPU {emptiest.index} at {size(emptiest.peak_allocated_bytes)}.",
            **where,
        )
    ]
