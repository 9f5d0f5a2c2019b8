"""Findings on a terminal of any width and in a pipe, as `check` and `explain` print them."""

import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from loadmaster.config.errors import Finding, visible
from loadmaster.report.wording import count


class PlainConsole(Console):
    """A console for the user's text, in which nothing is markup and no character steers the terminal."""

    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)  # rich itself honours NO_COLOR.

    def render(self, *arguments: Any, **options: Any) -> Iterable[Segment]:
        for segment in super().render(*arguments, **options):
            yield segment if segment.control else segment._replace(text=visible(segment.text))


def location(finding: Finding) -> str:
    line = ", line ".join(str(part) for part in (finding.file, finding.line) if part)
    line += f": {finding.source}" if finding.source else ""
    return "; ".join(filter(None, (line, finding.module and f"in {finding.module}")))


def say(console: Console, text: str, indent: str = "", label: str = "", style: str = "") -> None:
    """Print a line, wrapped between words on a terminal, and whole in a pipe for grep. `style` is the label's."""
    text = indent + label + "".join(each if each.isprintable() else " " for each in text)
    if console.is_terminal:
        text = textwrap.fill(
            text, console.width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    line = Text(text)
    line.stylize(style, len(indent), len(indent + label))
    console.print(line, soft_wrap=True)


def print_findings(console: Console, findings: Iterable[Finding]) -> None:
    for finding in findings:
        colour = "bold red" if finding.severity == "error" else "yellow"
        say(console, f": {finding.message}", label=f"{finding.severity} [{finding.code}]", style=colour)
        if where := location(finding):
            say(console, where, "  ")
        say(console, f" {finding.fix}", "  ", "fix:", "bold")
        console.print()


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
