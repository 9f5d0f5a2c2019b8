"""nvidia-smi's table and its list of processes, in the layouts of old and new drivers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from loadmaster.diagnose.logs.excerpt import LINE_CHARACTERS, split_prefix

MEMORY_CUE = b"MiB /"
PARTIAL_CUES = (b"MiB |", b"MiB,", b" MiB\n")  # The list of processes alone, and --format=csv.
_GPU = re.compile(r"\|\s*(\d{1,3})\s+(\S[^|]{0,60}?)\s+(?:(?:On|Off|WDDM|TCC)\s*\||N/A\s*\|\s*[\dA-Fa-f]{4,8}:)")
_POWER = re.compile(r"\|\s*(?:\d{1,3}%|N/A)\s+\d{1,3}C\s")
_BETWEEN_ROWS = re.compile(r"(?<=[|+]) (?=[|+])")
_MEMORY = re.compile(r"(\d{1,7}) ?MiB\s*/\s*(\d{1,7}) ?MiB\s*\|\s*(?:(\d{1,3})%)?")
_PROCESS = re.compile(
    r"\|\s*(\d{1,3})\s+(?:(?:N/A|\d{1,3})\s+(?:N/A|\d{1,3})\s+)?(\d{1,10})\s+(C\+G|M\+C|C|G)\s+"
    r"(\S.{0,120}?)\s+(\d{1,7}) ?MiB\s*\|"
)


@dataclass(frozen=True)
class Process:
    index: int
    pid: int
    name: str
    used_mib: int
    computes: bool  # Or else it only draws the desktop.


@dataclass(frozen=True)
class GpuRow:
    index: int
    name: str
    used_mib: int
    total_mib: int  # 0 if the text does not say.
    utilisation: int | None  # Percent.

    @property
    def share(self) -> float:
        return self.used_mib / max(self.total_mib, 1)

    def __str__(self) -> str:
        busy = "" if self.utilisation is None else f" at {self.utilisation}% utilisation"
        total = f" of {self.total_mib:,}" if self.total_mib else ""
        return f"GPU {self.index} holds {self.used_mib:,}{total} MiB{busy}"


@dataclass(frozen=True)
class Table:
    gpus: list[GpuRow]
    processes: list[Process]

    def on(self, gpu: GpuRow) -> list[Process]:
        return [each for each in self.processes if each.index == gpu.index and each.computes]

    def of(self, pid: int) -> list[Process]:
        return [each for each in self.processes if each.pid == pid]


def read_table(text: str) -> Table:
    """Read the last table in `text`."""
    table, heading = Table([], []), None
    columns: list[str] = []
    for line in _rows(text):
        if "memory.used" in line:
            table, columns = Table([], []), [name.strip().partition(" ")[0] for name in line.split(",")]
        elif columns and (gpu := _from_csv(columns, line, len(table.gpus))):
            table = Table([], []) if table.gpus and gpu.index <= table.gpus[-1].index else table
            table.gpus.append(gpu)
        elif found := _GPU.search(line):
            heading = found
            if table.gpus and int(found[1]) <= table.gpus[-1].index:
                table = Table([], [])
        # MIG instances have rows of memory too, with neither a heading nor a temperature.
        elif (heading or _POWER.search(line)) and (found := _MEMORY.search(line)):
            utilisation = int(found[3]) if found[3] else None
            index, name = (int(heading[1]), heading[2]) if heading else (len(table.gpus), "")
            table.gpus.append(GpuRow(index, name, int(found[1]), int(found[2]), utilisation))
            heading = None
        elif (found := _PROCESS.search(line)) and int(found[5]):  # Some drivers list each rank on every GPU, with 0.
            table.processes.append(Process(int(found[1]), int(found[2]), found[4], int(found[5]), "C" in found[3]))
    for index in sorted({each.index for each in table.processes}) if not table.gpus else ():
        used = sum(each.used_mib for each in table.processes if each.index == index)
        table.gpus.append(GpuRow(index, "", used, 0, None))
    return table


def _rows(text: str) -> Iterator[str]:
    """Yield a table's rows, also if it was pasted onto one line."""
    for line in text.replace("│", "|").split("\n"):
        for row in _BETWEEN_ROWS.split(line) if len(line) > 200 else [line]:
            yield split_prefix(row[:LINE_CHARACTERS])[2]


def _from_csv(columns: list[str], line: str, place: int) -> GpuRow | None:
    cells = dict(zip(columns, line.split(","), strict=False))
    numbers = {name: int(found[1]) for name, cell in cells.items() if (found := re.match(r"\s*(\d{1,7})\b", cell))}
    if line.count(",") + 1 != len(columns) or "memory.used" not in numbers:
        return None
    used, total, busy = numbers["memory.used"], numbers.get("memory.total", 0), numbers.get("utilization.gpu")
    return GpuRow(numbers.get("index", place), cells.get("name", "").strip(), used, total, busy)
