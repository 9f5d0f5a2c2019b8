"""A rehearsal's report, on the terminal and as a page."""

import json

from rich.table import Table
from rich.text import Text

from loadmaster.rehearsal.results import HostReport, Rehearsal
from loadmaster.report import wording
from loadmaster.report.findings import PlainConsole, location, print_findings
from loadmaster.report.page import render

_BAR_WIDTH = 20


def headline(rehearsal: Rehearsal) -> str:
    verdict = "will not work" if not rehearsal.ok else "works, with warnings" if rehearsal.findings else "works"
    ran = f"{wording.count(rehearsal.steps, 'optimizer step')} in {wording.count(rehearsal.processes, 'process')}"
    return f"{rehearsal.script} {verdict} ({ran}, on virtual GPUs)"


def host_line(host: HostReport) -> str:
    assumed = " (assumed)" if host.assumed else ""
    free = "" if host.free_bytes is None else f" of {wording.size(host.free_bytes)}{assumed}"
    planned = f"; {wording.size(host.planned_bytes)} planned" if host.planned_bytes else ""
    return (
        f"Host RAM: {wording.size(host.peak_total_bytes)}{free}, with {wording.size(host.peak_allocated_bytes)} of "
        f"tensors, {wording.size(host.pinned_bytes)} of them pinned{planned}"
    )


def is_our_report(text: str) -> bool:
    """Say whether `text` is the JSON of a rehearsal, of this release or an earlier one."""
    try:
        names = json.loads(text).keys()
    except (ValueError, AttributeError, RecursionError):
        return False
    return {"version", "ok", "script", "compute", "findings"} <= names <= {"version", *Rehearsal.__annotations__}


def print_rehearsal(rehearsal: Rehearsal) -> None:
    console = PlainConsole()
    console.print(f"\n{headline(rehearsal)}\n", style="bold" if rehearsal.ok else "bold red", soft_wrap=True)
    planned = ["Planned"] if rehearsal.plan else []
    table = Table("GPU", "", "Allocated", *planned, "Peak in", "Headroom", box=None, pad_edge=False)
    for device in rehearsal.devices:
        filled = min(_BAR_WIDTH, round(_BAR_WIDTH * device.peak_total_bytes / device.capacity_bytes))
        table.add_row(
            f"{device.index} {device.name}",
            Text.assemble(("█" * filled, "red" if device.headroom_bytes < 0 else "blue"), "·" * (_BAR_WIDTH - filled)),
            wording.size(device.peak_allocated_bytes),
            *(wording.size(device.planned_bytes) if device.planned_bytes else "" for _ in planned),
            device.phase,
            wording.size(device.headroom_bytes),
        )
    if rehearsal.ok or any(device.peak_allocated_bytes for device in rehearsal.devices):
        console.print(table)
        console.print(f"{host_line(rehearsal.host)}\n", soft_wrap=True)
    print_findings(console, rehearsal.findings)
    for note in rehearsal.notes:
        console.print(note, style="dim")


def render_rehearsal(rehearsal: Rehearsal) -> str:
    scale = max(max(device.capacity_bytes, device.peak_total_bytes) for device in rehearsal.devices)
    return render(
        "rehearsal.html",
        rehearsal=rehearsal,
        headline=headline(rehearsal),
        host=host_line(rehearsal.host),
        location=location,
        scale=scale,
    )
