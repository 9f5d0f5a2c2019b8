"""What `check` and `explain` print."""

from typing import TYPE_CHECKING

from loadmaster.report.findings_view import PlainConsole, print_findings, say
from loadmaster.report.wording import count

if TYPE_CHECKING:
    from loadmaster.diagnose.checking import Check
    from loadmaster.diagnose.explaining import Explanation


def print_check(check: "Check") -> None:
    console = PlainConsole()
    for line in check.machine:
        say(console, line)
    if check.machine:
        console.print()
    print_findings(console, check.findings)
    for command in check.corrected:  # Never wrapped, so that it can be copied.
        console.print(f"corrected command:\n  {command}\n", soft_wrap=True)
    errors = sum(finding.severity == "error" for finding in check.findings)
    totals = f"{count(errors, 'error')}, {count(len(check.findings) - errors, 'warning')}."
    console.print(totals if check.findings else "No faults found.", style="bold")


def print_explanation(explanation: "Explanation", stderr: bool = False) -> None:
    console = PlainConsole(stderr=stderr)
    print_findings(console, explanation.findings)
    if explanation.ok and explanation.first_error:
        say(console, "No known fault explains this log. Its first error is:")
        say(console, explanation.first_error, indent="  ")
    elif not explanation.findings:
        say(console, "No known fault and no error was found in this log.")
