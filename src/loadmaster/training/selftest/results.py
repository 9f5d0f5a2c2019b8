"""What a selftest finds: plain data, which imports no torch."""

from dataclasses import asdict, dataclass, field
from typing import Any

from loadmaster.config.errors import LoadmasterError

PASS, WARN, FAIL, SKIP = "pass", "warn", "fail", "skip"


@dataclass(frozen=True)
class Result:
    group: str  # "machine", "kernel", "layout", "checkpoint" or "prediction".
    name: str
    status: str
    detail: str
    fix: str = ""
    figures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def failed(cls, group: str, name: str, error: LoadmasterError) -> "Result":
        return cls(group, name, FAIL, error.problem, error.fix)


@dataclass(frozen=True, kw_only=True)
class Selftest:
    versions: dict[str, str]
    devices: list[str]
    results: list[Result]
    seconds: float

    @property
    def ok(self) -> bool:
        return not any(result.status == FAIL for result in self.results)

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, "ok": self.ok, **asdict(self)}
