"""What a rehearsal is asked and what it finds: plain data, which imports no torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from loadmaster.config.devices import Device
from loadmaster.config.errors import Finding
from loadmaster.config.files import read_dataclass, write_dataclass
from loadmaster.config.plan import Plan

LAUNCH = "LOADMASTER_REHEARSAL"  # For one of `train`'s workers: the rehearsal's folder and the launch's number.
_REQUEST = "request.json"


@dataclass(frozen=True, kw_only=True)
class Request:
    script: str
    module: bool  # `script` is a module's name.
    arguments: list[str]
    devices: list[Device]
    host_bytes: int | None
    host_assumed: bool
    compute: bool
    steps: int | None  # None runs the whole script.
    processes: int | None  # None is plain `python`.
    visible: str | None  # The user's CUDA_VISIBLE_DEVICES.

    def write(self, folder: Path) -> None:
        write_dataclass(folder / _REQUEST, self)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return read_dataclass(cls, folder / _REQUEST)


@dataclass(frozen=True)
class Use:
    """One process's use of one GPU."""

    peak_bytes: int
    largest_bytes: int
    phase: str
    first_use: dict[str, Any] | None
    projected_bytes: int = 0  # If its evaluation had run to the end.
    generated_bytes: int = 0  # If its generation had reached the full length.


@dataclass(frozen=True, kw_only=True)
class RankResult:
    launch: int = 0  # 0 for the script's own processes. Each start of `train`'s workers has the next number.
    rank: int
    uses: list[Use]  # By GPU.
    visible: list[int]
    host_bytes: int  # The peak of its tensors there, pinned or not.
    pinned_bytes: int
    communicators: int
    expandable: bool  # Its allocator's segments.
    waits: dict[str, int] = field(default_factory=dict)
    plan: Plan | None = None  # For one of `train`'s workers.
    losses: list[float] = field(default_factory=list)
    findings: list[Finding]
    steps: int
    notes: list[str]
    failed_at: float | None = None
    out_of_memory: bool = False  # For one of `train`'s workers, whose parent may get round it.

    def write(self, folder: Path) -> None:
        write_dataclass(folder / f"result-{self.launch}-{self.rank}.json", self)


@dataclass(frozen=True, kw_only=True)
class DeviceReport:
    index: int
    name: str
    capacity_bytes: int
    free_bytes: int
    peak_allocated_bytes: int  # The sum of the peaks of the processes that used it.
    peak_total_bytes: int  # As nvidia-smi; an estimate.
    headroom_bytes: int
    phase: str
    foreign_bytes: int  # Put there by ranks whose own GPU is another.
    planned_bytes: int | None = None  # What `train` predicted of `peak_allocated_bytes`.


@dataclass(frozen=True, kw_only=True)
class HostReport:
    free_bytes: int | None
    assumed: bool  # Nobody said how much RAM the machine has.
    peak_allocated_bytes: int  # Of tensors, pinned or not: the sum of the processes' peaks.
    pinned_bytes: int  # Of those, as torch rounds and keeps them.
    peak_total_bytes: int  # With an estimate for each process itself.
    planned_bytes: int | None = None  # What `train` predicted of that total.


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    ok: bool
    script: str
    compute: bool
    processes: int
    steps: int
    devices: list[DeviceReport]
    host: HostReport
    findings: list[Finding]
    waits: dict[str, int] = field(default_factory=dict)  # Where `train`'s steps made the host wait, and how often.
    plan: Plan | None = None  # That `train` followed.
    losses: list[float] = field(default_factory=list)  # Of its steps, if they were computed.
    notes: list[str] = field(default_factory=list)  # What was not run, and what is not modelled.

    def to_json(self) -> str:
        return json.dumps({"version": 1, **asdict(self)}, indent=2) + "\n"
