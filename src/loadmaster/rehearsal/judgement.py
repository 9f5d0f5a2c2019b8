"""From what each process saw to the report: each card's peak, and what is wrong with how they compare."""

from collections.abc import Iterator, Sequence
from typing import Any

from loadmaster.diagnosis.faults.memory import CROWDED_FIRST_GPU, OUT_OF_MEMORY, UNEVEN_MEMORY
from loadmaster.diagnosis.faults.ranks import TOO_MANY_PROCESSES
from loadmaster.diagnosis.findings import Finding
from loadmaster.hardware.devices import Device, size
from loadmaster.hardware.overhead import Footprint
from loadmaster.rehearsal.results import DeviceReport, RankResult, Rehearsal, Request

_UNEVEN = 1.25  # The fullest card over the emptiest.
_WORTH_EVENING = 2**28  # Bytes between them.
_NOT_MODELLED = (
    "Not modelled: speed, NCCL and the links, custom CUDA kernels, torch.compile, "
    "and fragmentation beyond a usual share."
)
_SHAPE_ONLY = (
    "This was shape-only: losses, metrics and generated text mean nothing. "
    "Only the first batches ran, so a longer one later may need more; generation stopped after a few tokens."
)


def judge(request: Request, results: Sequence[RankResult], crash: Finding | None) -> Rehearsal:
    # When a rank fails, the others only lose their peer.
    failed = sorted((each for each in results if each.failed_at), key=lambda each: each.failed_at or 0)
    findings = [finding for result in results if result not in failed[1:] for finding in result.findings]
    findings += [crash] if crash and not failed else []
    devices = [_device(card, results, (request.processes or 1) > 1) for card in request.cards]
    findings += [*_crowding(request, results), *_too_full(devices, results, findings)]
    findings = [each for each in findings if each.code == "too-many-processes"][-1:] or findings  # The rest follows.
    if not any(finding.severity == "error" for finding in findings):
        findings += _unevenness(devices, results)
    findings = sorted({(each.code, each.message): each for each in findings}.values(), key=lambda each: each.severity)
    steps = max((result.steps for result in results), default=0)
    notes = [note for result in results for note in result.notes]
    notes += ["No optimizer step ran, so the peaks are not those of training."] * (not steps and not failed)
    return Rehearsal(
        ok=not any(finding.severity == "error" for finding in findings),
        script=request.script,
        compute=request.compute,
        processes=request.processes or 1,
        steps=steps,
        devices=devices,
        findings=findings,
        notes=list(dict.fromkeys([*notes, *[_SHAPE_ONLY] * (not request.compute), _NOT_MODELLED])),
    )


def _home(result: RankResult) -> int:
    """The card that a rank works on. If it has put as much on another, the later one: ranks stray to the first."""
    return max(range(len(result.uses)), key=lambda index: (result.uses[index].peak_bytes, index))


def _device(card: Device, results: Sequence[RankResult], several: bool) -> DeviceReport:
    uses = [(result, result.uses[card.index]) for result in results if result.uses[card.index].peak_bytes]
    footprints = [
        (Footprint(on_gpu=True, stock=True, communicates=several, largest_bytes=use.largest_bytes), use)
        for _, use in uses
    ]
    total = round(sum(footprint.total(float(use.peak_bytes)) for footprint, use in footprints))
    return DeviceReport(
        index=card.index,
        name=card.name,
        capacity_bytes=card.capacity_bytes,
        free_bytes=card.free_bytes,
        peak_allocated_bytes=sum(use.peak_bytes for _, use in uses),
        peak_total_bytes=total,
        headroom_bytes=card.free_bytes - total,
        phase=max((use for _, use in uses), key=lambda use: use.peak_bytes).phase if uses else "unused",
        foreign_bytes=sum(
            use.peak_bytes for result, use in uses if several and _strays_to(result, card.index, results)
        ),
    )


def _strays_to(result: RankResult, index: int, results: Sequence[RankResult]) -> bool:
    """A rank may have a group of cards, but not one that is another rank's own."""
    return index != _home(result) and any(_home(other) == index for other in results)


def _crowding(request: Request, results: Sequence[RankResult]) -> Iterator[Finding]:
    working = [result for result in results if any(use.peak_bytes for use in result.uses)]
    visible = max((len(result.visible) for result in results), default=0)
    if 0 < visible < (request.processes or 1):
        yield TOO_MANY_PROCESSES.finding(
            message=f"{request.processes} processes, but only {visible} GPUs are visible. "
            "Ranks that share a card crash when NCCL starts.",
            fix=f"start {visible} processes, and accumulate more to keep the batch size.",
        )
        return
    for card in request.cards:
        sharing = [result for result in working if _home(result) == card.index][1:]
        strays = [
            each for each in working if each.uses[card.index].peak_bytes and _strays_to(each, card.index, results)
        ]
        if others := sharing + strays:
            uses = [result.uses[card.index] for result in others]
            where: dict[str, Any] = uses[0].first_use or {}
            yield CROWDED_FIRST_GPU.finding(
                severity="error" if sharing else "warning",
                message=f"Other ranks ({', '.join(str(result.rank) for result in others)}) hold "
                f"{size(sum(use.peak_bytes for use in uses))} on GPU {card.index}, and a CUDA context each.",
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
    compared = seen if len(results) == 1 else used  # A launch leaves cards out on purpose.
    if len(used) < 2:
        return []
    emptiest, *_, fullest = sorted(compared, key=lambda device: device.peak_allocated_bytes / max(device.free_bytes, 1))
    ratio_holds = (
        fullest.peak_allocated_bytes * emptiest.free_bytes
        > _UNEVEN * emptiest.peak_allocated_bytes * fullest.free_bytes
    )
    if not ratio_holds or abs(fullest.peak_allocated_bytes - emptiest.peak_allocated_bytes) < _WORTH_EVENING:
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
