"""The shape of an entry in the catalogue."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from loadmaster.config.errors import Finding
from loadmaster.diagnose.commands.words import shown
from loadmaster.diagnose.context import LaunchContext
from loadmaster.diagnose.logs.excerpt import Excerpt
from loadmaster.diagnose.logs.smi import Table
from loadmaster.diagnose.secrets import scrub

ERROR, WARNING = "error", "warning"
_CUE_CHARACTERS = 24  # A longer one is likelier to be cut by the end of a line.


@dataclass(frozen=True)
class Edit:
    """A change to a command. None removes a flag or a variable, and an empty value makes a switch."""

    flags: dict[str, str | None] = field(default_factory=dict)  # The launcher's, by their spelling.
    arguments: dict[str, str | None] = field(default_factory=dict)  # The script's.
    variables: dict[str, str | None] = field(default_factory=dict)
    launcher: tuple[str, ...] = ()  # To stand in place of `python`.


@dataclass(frozen=True)
class Problem:
    """One occurrence of a fault."""

    message: str
    fix: str = ""  # The fault's own, if empty.
    severity: str = ERROR
    edit: Edit | None = None
    place: dict[str, Any] = field(default_factory=dict)


class Evidence(IntEnum):
    """What a message proves. The root cause is the first message of the strongest kind."""

    RAISED = 0
    FOLLOWS = 1  # It ended the run, but is only an effect if anything else failed.
    PRINTED = 2  # The run went on, and is wrong.
    NOTICE = 3  # Never more than a warning.


@dataclass(frozen=True)
class Symptom:
    """One wording of a fault in a log.

    `pattern` starts with literal text, by which a large log is searched. `message` is a template over its named groups,
    or a function that may also decline.
    """

    pattern: str
    message: str | Callable[[Excerpt], Problem | None]
    fix: str = ""
    evidence: Evidence = Evidence.RAISED
    within: str = ""  # A pattern that the traceback or the message must hold.
    unless: str = ""  # One that neither may hold.

    @property
    def cue(self) -> str:
        return self.literal[:_CUE_CHARACTERS]

    @property
    def literal(self) -> str:
        literal = re.match(r"(?:(?:[^\\.^$*+?{}\[\]|()]|\\\W)(?![*+?{]))+", self.pattern)
        return re.sub(r"\\(.)", r"\1", literal[0]) if literal else ""

    def read(self, excerpt: Excerpt) -> Problem | None:
        if self.within or self.unless:
            text = f"{excerpt.trace}\n{excerpt.message}"
            if not re.search(self.within, text) or (self.unless and re.search(self.unless, text)):
                return None
        if isinstance(self.message, str):
            return Problem(self.message.format_map(excerpt.found), self.fix)
        return self.message(excerpt)


@dataclass(frozen=True)
class Variant:
    """One of the ways in which a fault comes about, known by its traceback."""

    name: str
    pattern: str
    message: str
    fix: str


def first_variant(variants: Sequence[Variant], text: str) -> Variant | None:
    return next((variant for variant in variants if variant.pattern and re.search(variant.pattern, text)), None)


@dataclass(frozen=True, kw_only=True)
class Fault:
    code: str
    summary: str
    fix: str
    check: Callable[[LaunchContext], Iterable[Problem]] | None = None
    symptoms: tuple[Symptom, ...] = ()
    table: Callable[[Table], Iterable[Problem]] | None = None  # For nvidia-smi's output.
    variants: tuple[Variant, ...] = ()
    causes: tuple[str, ...] = ()  # The codes of faults that are its effects, wherever they stand in a log.

    def variant(self, name: str) -> Variant:
        """Find a variant by name, or else make one with the fault's own fix."""
        return next((each for each in self.variants if each.name == name), Variant(name, "", "", self.fix))

    def finding(self, message: str, fix: str = "", severity: str = ERROR, **place: Any) -> Finding:
        """Make a finding of this fault, with every secret taken out of its text."""
        place |= {"source": scrub(place["source"])} if place.get("source") else {}
        return Finding(
            code=self.code, severity=severity, message=scrub(shown(message)), fix=scrub(shown(fix or self.fix)), **place
        )


def severity_if(certain: object) -> str:
    return ERROR if certain else WARNING
