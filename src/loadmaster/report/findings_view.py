"""Findings on a terminal of any width, and in a pipe."""

import textwrap
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from loadmaster.config.errors import visible
from loadmaster.config.findings import Finding


class PlainConsole(Console):
    """What it prints is the user's text, so nothing in it is markup, and no character in it steers the terminal."""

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
    """On a terminal, lines break between words. In a pipe each stays whole, for grep. `style` is the label's."""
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
