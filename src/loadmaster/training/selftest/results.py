"""What a selftest finds, and its table. It imports no torch."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from loadmaster.config.errors import LoadmasterError
from loadmaster.report.wording import count

PLAN_FILE = "selftest-plan.json"  # A worker that finds it in its folder tests its device, and trains nothing.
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


_GROUP_WIDTH, _NAME_WIDTH = 11, 37


def row(result: Result) -> str:
    status = result.status.upper() if result.status == FAIL else result.status
    line = f"{status}  {result.group:<{_GROUP_WIDTH}}{result.name:<{_NAME_WIDTH}} {result.detail}"
    return f"{line}\n      fix: {result.fix}" if result.fix else line


def summary(selftest: Selftest) -> str:
    counts = Counter(result.status for result in selftest.results)
    verdict = (
        f"{'This machine passes' if selftest.ok else 'This machine FAILS'}: {counts[PASS]} passed, {counts[FAIL]} "
        f"failed, {count(counts[WARN], 'warning')}, {counts[SKIP]} skipped, in {selftest.seconds:.0f} s."
    )
    versions = ", ".join(f"{name} {version}" for name, version in selftest.versions.items())
    return "\n".join(["", *selftest.devices, versions, verdict])
