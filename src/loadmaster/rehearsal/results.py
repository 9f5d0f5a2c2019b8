"""What a rehearsal is asked and what it finds: plain data, which imports no torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from loadmaster.diagnosis.findings import Finding
from loadmaster.hardware.devices import Device

_REQUEST = "request.json"


@dataclass(frozen=True, kw_only=True)
class Request:
    script: str
    arguments: list[str]
    cards: list[Device]
    compute: bool
    steps: int | None  # None runs the whole script.
    processes: int | None  # None is plain `python`.
    visible: str | None  # The user's CUDA_VISIBLE_DEVICES.

    def write(self, folder: Path) -> None:
        (folder / _REQUEST).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> "Request":
        fields = json.loads((folder / _REQUEST).read_text())
        fields["cards"] = list(map(Device.from_dict, fields["cards"]))
        return cls(**fields)


@dataclass(frozen=True)
class Use:
    """One process's use of one card."""

    peak_bytes: int
    largest_bytes: int
    phase: str
    first_use: dict[str, Any] | None
    projected_bytes: int  # If its evaluation had run to the end.
    generated_bytes: int  # If its generation had reached the full length.


@dataclass(frozen=True, kw_only=True)
class RankResult:
    rank: int
    uses: list[Use]  # By card.
    visible: list[int]
    findings: list[Finding]
    steps: int
    notes: list[str]
    failed_at: float | None = None

    def write(self, folder: Path) -> None:
        partial = folder / f"result-{self.rank}.partial"
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(partial.with_suffix(".json"))

    @classmethod
    def read(cls, path: Path) -> "RankResult":
        fields = json.loads(path.read_text())
        fields["uses"] = [Use(**use) for use in fields["uses"]]
        fields["findings"] = [Finding(**finding) for finding in fields["findings"]]
        return cls(**fields)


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
    foreign_bytes: int  # Put there by ranks whose own card is another.


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    ok: bool
    script: str
    compute: bool
    processes: int
    steps: int
    devices: list[DeviceReport]
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)  # What was not run, and what is not modelled.

    def to_json(self) -> str:
        return json.dumps({"version": 1, **asdict(self)}, indent=2) + "\n"
