"""The catalogue as docs/faults.md. Run `python -m tests.diagnose.manual > docs/faults.md`."""

from collections.abc import Iterator

from loadmaster.diagnose.fault import Fault
from loadmaster.diagnose.faults import FAULTS

_HEAD = """\
# Faults

<!-- Made from src/loadmaster/diagnose/faults by `python -m tests.diagnose.manual > docs/faults.md`. -->

`check`, `launch`, `explain` and `rehearse` report these codes. [Launching](launching.md) describes the first three, and
[Rehearsing](rehearsing.md) the last.

| Code | The fault | `check` | `explain` |
|---|---|---|---|"""


def _section(fault: Fault) -> Iterator[str]:
    yield f"\n## {fault.code}\n\n{fault.summary}\n\n**Fix:** {fault.fix}"
    if fault.variants:
        yield "\n| Kind | Fix |\n|---|---|"
        yield from (f"| {variant.name} | {variant.fix} |" for variant in fault.variants)
    if fault.symptoms:
        yield "\nIn a log, `explain` looks around these words:\n\n```text"
        yield from dict.fromkeys(symptom.literal.strip() for symptom in fault.symptoms)
        yield "```"
    if fault.table:
        yield "\n`explain` finds it in nvidia-smi's table."


def page() -> str:
    rows = [
        f"| [`{fault.code}`](#{fault.code}) | {fault.summary} | {'yes' if fault.check else ''} "
        f"| {'yes' if fault.symptoms or fault.table else ''} |"
        for fault in FAULTS.values()
    ]
    return "\n".join([_HEAD, *rows, *(line for fault in FAULTS.values() for line in _section(fault)), ""])


if __name__ == "__main__":
    print(page(), end="")
