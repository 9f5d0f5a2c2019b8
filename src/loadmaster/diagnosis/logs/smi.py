"""nvidia-smi's table and its list of processes, in the layouts of old and new drivers."""

import re
from dataclasses import dataclass

from loadmaster.diagnosis.logs.excerpt import LINE_CHARACTERS, split_prefix

MEMORY_CUE = b"MiB /"
_CARD = re.compile(r"\|\s*(\d{1,3})\s+(\S[^|]{0,60}?)\s+(?:On|Off|WDDM|TCC|N/A)\s*\|\s*[\dA-Fa-f]{4,8}:")
_MEMORY = re.compile(r"(\d{1,7})MiB\s*/\s*(\d{1,7})MiB\s*\|\s*(?:(\d{1,3})%)?")
_PROCESS = re.compile(
    r"\|\s*(\d{1,3})\s+(?:(?:N/A|\d{1,3})\s+(?:N/A|\d{1,3})\s+)?(\d{1,10})\s+(C\+G|M\+C|C|G)\s+(\S.{0,120}?)\s+(\d{1,7})MiB\s*\|"
)


@dataclass(frozen=True)
class Process:
    index: int
    pid: int
    name: str
    used_mib: int
    computes: bool  # Or else it only draws the desktop.


@dataclass(frozen=True)
class Card:
    index: int
    name: str
    used_mib: int
    total_mib: int
    utilisation: int | None  # Percent.

    @property
    def share(self) -> float:
        return self.used_mib / max(self.total_mib, 1)

    def __str__(self) -> str:
        busy = "" if self.utilisation is None else f" at {self.utilisation}% utilisation"
        return f"GPU {self.index} holds {self.used_mib:,} of {self.total_mib:,} MiB{busy}"


@dataclass(frozen=True)
class Table:
    cards: list[Card]
    processes: list[Process]

    def on(self, card: Card) -> list[Process]:
        return [each for each in self.processes if each.index == card.index and each.computes]

    def of(self, pid: int) -> list[Process]:
        return [each for each in self.processes if each.pid == pid]


def read_table(text: str) -> Table:
    """The last table in `text`."""
    table, heading = Table([], []), None
    for line in text.split("\n"):
        line = split_prefix(line[:LINE_CHARACTERS])[2]
        if found := _CARD.search(line):
            heading = found
            if table.cards and int(found[1]) <= table.cards[-1].index:
                table = Table([], [])
        elif heading and (found := _MEMORY.search(line)):  # MIG instances have rows of memory too, with no heading.
            utilisation = int(found[3]) if found[3] else None
            table.cards.append(Card(int(heading[1]), heading[2], int(found[1]), int(found[2]), utilisation))
            heading = None
        elif found := _PROCESS.search(line):
            table.processes.append(Process(int(found[1]), int(found[2]), found[4], int(found[5]), "C" in found[3]))
    return table
