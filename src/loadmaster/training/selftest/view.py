"""A selftest as plain text, to paste into a bug report."""

from collections import Counter

from loadmaster.report.wording import count
from loadmaster.training.selftest.results import FAIL, PASS, SKIP, WARN, Result, Selftest

_GROUP_WIDTH, _NAME_WIDTH = 11, 37


def row(result: Result) -> str:
    status = result.status.upper() if result.status == FAIL else result.status
    line = f"{status}  {result.group:<{_GROUP_WIDTH}}{result.name:<{_NAME_WIDTH}} {result.detail}"
    return line + f"\n      fix: {result.fix}" * bool(result.fix)


def summary(selftest: Selftest) -> str:
    counts = Counter(result.status for result in selftest.results)
    verdict = (
        f"{'This machine passes' if selftest.ok else 'This machine FAILS'}: {counts[PASS]} passed, {counts[FAIL]} "
        f"failed, {count(counts[WARN], 'warning')}, {counts[SKIP]} skipped, in {selftest.seconds:.0f} s."
    )
    versions = ", ".join(f"{name} {version}" for name, version in selftest.versions.items())
    return "\n".join(["", *selftest.devices, versions, verdict])
