"""A plan on the terminal: a stacked bar for each device, and the alternatives."""

import itertools

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from loadmaster.config.plan import DevicePlan, Plan
from loadmaster.report import wording
from loadmaster.report.findings import PlainConsole

# Each part has a mark of its own, so the bars read without colour.
_MARKS = {
    "weights": ("█", "blue"),
    "gradients": ("▓", "cyan"),
    "optimizer": ("▒", "magenta"),
    "activations": ("▚", "green"),
    "logits": ("▞", "yellow"),
    "overhead": ("░", "bright_black"),
}
_FIGURE_COLUMNS = 24


def show(plan: Plan) -> None:
    """Print a plan as the command does."""
    print_plan(plan, PlainConsole())


def print_plan(plan: Plan, console: Console) -> None:
    console.print(f"{plan.model}\n{wording.job(plan)}\n")
    console.print(wording.headline(plan) + ("" if plan.fits else f" {wording.verdict(plan, plan)}"), style="bold")
    if plan.fits:
        console.print(f"Time      {wording.speed(plan)}; {wording.total_time(plan)}")
    console.print(f"Step      {wording.step(plan)}\n")
    _print_devices(console, plan)
    console.print(f"Host RAM  {wording.host(plan)}", style="red" if plan.shortage == "host RAM" else "")
    if plan.disk_bytes:
        console.print(f"Disk      {wording.disk(plan)}", style="red" if plan.shortage == "disk" else "")
    console.print()
    if plan.alternatives:
        console.print(_alternatives(plan), "")
    console.print(plan.why)
    for change in plan.advice:
        console.print(f"  try: {change}")
    for note in wording.caveats(plan):
        console.print(note, style="dim")
    if plan.fits and plan.command:  # Never wrapped, so that it can be copied.
        console.print(f"\nTo run it:\n  {plan.command}", soft_wrap=True)


def _print_devices(console: Console, plan: Plan) -> None:
    rows = wording.rows(plan)
    label_width = max(len(row.label) for row in rows)
    width = max(10, min(console.width, 110) - label_width - _FIGURE_COLUMNS)
    scale = max(max(row.device.capacity_bytes, row.device.peak_total_bytes) for row in rows) / width
    for row, following in itertools.zip_longest(rows, rows[1:]):
        device = row.device
        figures = f"{wording.size(device.peak_total_bytes)} of {wording.size(device.free_bytes)}"
        style = "red" if device.spare_bytes < 0 else ""
        console.print(
            Text.assemble(row.label.ljust(label_width), " ", _bar(device, scale, width), " ", (figures, style))
        )
        room = console.width - label_width - 1
        details = _details(device, plan, room)
        if following is None or _details(following.device, plan, room) != details:
            console.print(Padding(details, (0, 0, 0, label_width + 1), expand=False))
    console.print()


def _details(device: DevicePlan, plan: Plan, width: int) -> Text:
    lines = [Text()]
    for name, size_bytes in device.breakdown.items():
        if size_bytes:
            part = Text.assemble(_MARKS[name], f" {name} {wording.size(size_bytes)}")
            if len(lines[-1]) + len(part) > width:  # rich would break a line between a mark and its name.
                lines.append(Text())
            lines[-1] += part + "  "
    unequal = len({round(each.share, 3) for each in plan.devices}) > 1
    share = f"; {device.share:.0%} of each step" if unequal else ""
    summary = (
        f"holds {device.holds}{share}; {wording.size(device.peak_allocated_bytes)} allocated in {device.peak_phase}"
    )
    return Text.assemble(Text("\n").join(line[:-2] for line in lines), "\n", (summary, "dim"))


def _bar(device: DevicePlan, scale: float, width: int) -> Text:
    """Draw a device's bar. Dots are free memory, crosses what is taken or reserved, and a line the overflow."""
    cells: list[tuple[str, str]] = []
    for name, end in zip(device.breakdown, itertools.accumulate(device.breakdown.values()), strict=True):
        cells += [_MARKS[name]] * (round(end / scale) - len(cells))
    free, capacity = round(device.free_bytes / scale), round(device.capacity_bytes / scale)
    if len(cells) > free:
        cells[free] = ("┃", "red")
    cells += [("·", "dim")] * (free - len(cells))
    cells += [("×", "dim")] * (capacity - len(cells))
    return Text.assemble(*cells, " " * (width - len(cells)))


def _alternatives(plan: Plan) -> Table:
    table = Table(
        "Alternative", "Micro-batches", "Checkpointing", "Fullest", "Step, tokens/s", box=None, pad_edge=False
    )
    for other in plan.alternatives:
        table.add_row(
            other.name,
            f"{other.passes} of {wording.micro_batch(other)}",
            wording.recomputed(other),
            wording.size(wording.fullest(other).peak_total_bytes),
            f"{other.step_seconds:.3g} s, {other.tokens_per_second:,.0f}"
            if other.fits
            else wording.verdict(other, plan),
            style=None if other.fits else "dim",
        )
    return table
