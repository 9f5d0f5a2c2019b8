"""Finding the root cause of a failure in a log."""

import io
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO, Any

from loadmaster.config.errors import Finding, InputError
from loadmaster.diagnose.fault import ERROR, WARNING, Evidence, Fault, Problem, Symptom
from loadmaster.diagnose.faults import FAULTS
from loadmaster.diagnose.logs.excerpt import ERROR_CUES, LINE_CHARACTERS, Excerpt, has_own_exception, importance
from loadmaster.diagnose.logs.smi import read_table
from loadmaster.diagnose.logs.stream import AFTER_BYTES, BEFORE_BYTES, CHUNK_BYTES, CueStream, Wanted
from loadmaster.diagnose.secrets import quoted

# These bound the time for any log. A look tries a cue's patterns, and a reading takes in the text around a match.
_MAX_LOOKS = 100_000
_FREE_READINGS = 100  # After these, a cue is read only in lines that differ, in more than numbers, from those read.
_MAX_READINGS = 400
_BYTES_FOR_A_READING = 2**20  # Cues that are past their limits share one more reading for each.
_SHAPE_BYTES = 400
_MESSAGE_BYTES = 800
_STANDS_ALONE = (Evidence.RAISED, Evidence.PRINTED)


@dataclass(frozen=True)
class Explanation:
    findings: list[Finding]  # The root cause comes first.
    first_error: str | None  # As the log has it, known or not.

    @property
    def ok(self) -> bool:
        return not any(finding.severity == ERROR for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}


@dataclass(frozen=True)
class _Occurrence:
    fault: Fault
    problem: Problem
    evidence: Evidence
    position: int


class LogReader:
    """A parser that takes a log piece by piece, so that it can follow a running process."""

    def __init__(self) -> None:
        self._symptoms: dict[bytes, list[tuple[Fault, Symptom]]] = defaultdict(list)
        for fault in FAULTS.values():
            for symptom in fault.symptoms:
                self._symptoms[symptom.cue.encode()].append((fault, symptom))
        self._stream = CueStream({*self._symptoms, *ERROR_CUES}, self._on_cue)
        self._looks: Counter[bytes] = Counter()
        self._readings: Counter[bytes] = Counter()
        self._shapes: set[int] = set()
        self._late_readings = 0
        self._seen: dict[tuple[str, Evidence], _Occurrence] = {}
        self._errors: dict[int, str] = {}  # The first of each importance.

    def feed(self, data: bytes) -> None:
        self._stream.feed(data)

    def _on_cue(self, cue: bytes, text: bytes, at: int, offset: int) -> Wanted:
        self._looks[cue] += 1
        if cue in ERROR_CUES:
            if 0 not in self._errors:
                line = _excerpt(text, at, LINE_CHARACTERS, LINE_CHARACTERS)
                if not line.is_quotation:
                    self._errors.setdefault(importance(line.line), line.line)
            return (
                Wanted.NONE if 0 in self._errors else Wanted.ALL if self._looks[cue] < _MAX_LOOKS // 5 else Wanted.LAST
            )
        unseen = [(fault, each) for fault, each in self._symptoms[cue] if (fault.code, each.evidence) not in self._seen]
        # A terminal may have wrapped the message.
        start = text[at : at + _MESSAGE_BYTES].decode(errors="replace")
        start = start.replace("\n\n", "\n").replace(" \n", " ").replace("\n", " ")
        matches = [(fault, symptom, found) for fault, symptom in unseen if (found := re.match(symptom.pattern, start))]
        if matches and self._is_worth_reading(cue, text, at, offset):
            self._readings[cue] += 1
            excerpt = _excerpt(text, at, BEFORE_BYTES, AFTER_BYTES)
            for fault, symptom, found in matches if not excerpt.is_quotation else ():
                excerpt.found.update(found.groupdict())
                problem = symptom.read(excerpt)
                if problem and not (
                    symptom.evidence is Evidence.FOLLOWS and has_own_exception(excerpt.before.rpartition("\n")[0])
                ):
                    place = excerpt.place() if symptom.evidence is Evidence.RAISED else {}
                    seen = _Occurrence(fault, replace(problem, place=place), symptom.evidence, offset + at)
                    self._seen.setdefault((fault.code, symptom.evidence), seen)
        if not unseen:
            return Wanted.NONE
        return Wanted.ALL if self._looks[cue] < _MAX_LOOKS and self._readings[cue] < _MAX_READINGS else Wanted.LAST

    def _is_worth_reading(self, cue: bytes, text: bytes, at: int, offset: int) -> bool:
        lines = text[max(0, at - _SHAPE_BYTES) : at].split(b"\n")[-2:]
        lines.append(text[at : at + _SHAPE_BYTES].partition(b"\n")[0])
        shape = hash((cue, b"".join(lines).translate(None, b"0123456789")))
        if shape in self._shapes and self._readings[cue] >= _FREE_READINGS:
            return False
        if self._readings[cue] >= _MAX_READINGS and not self._stream.ended:
            if self._late_readings > offset // _BYTES_FOR_A_READING + _FREE_READINGS:
                return False
            self._late_readings += 1
        self._shapes.add(shape)
        return True

    def finish(self) -> Explanation:
        self._stream.close()
        findings = _ranked(self._seen.values())
        table = read_table(self._stream.table.decode(errors="replace"))
        seen = [(fault, problem) for fault in FAULTS.values() if fault.table for problem in fault.table(table)]
        effects = {code for fault, _ in seen for code in fault.causes} | {finding.code for finding in findings}
        for fault, each in sorted(seen, key=lambda pair: pair[1].severity != ERROR):
            if fault.code not in effects:  # Beside a failure, a table is only one moment of the run.
                alone = not findings and not self._errors
                findings.append(fault.finding(each.message, each.fix, each.severity if alone else WARNING))
        first = next((quoted(self._errors[level]) for level in sorted(self._errors)), None)
        return Explanation(findings, first)


def _excerpt(text: bytes, at: int, before: int, after: int) -> Excerpt:
    parts = text[max(0, at - before) : at], text[at : at + after]
    return Excerpt(parts[0].decode(errors="replace"), parts[1].decode(errors="replace"), {})


def _ranked(occurrences: Iterable[_Occurrence]) -> list[Finding]:
    """Rank the root cause first, as the one error. Whatever else is more than its echo follows as a warning."""
    by_code: dict[str, _Occurrence] = {}
    for seen in sorted(occurrences, key=lambda each: (each.evidence, each.position)):
        by_code.setdefault(seen.fault.code, seen)
    ordered = list(by_code.values())
    if not ordered:
        return []
    root = ordered[0]
    for _ in ordered:  # A cause may have a cause.
        root = next(
            (each for each in ordered if root.fault.code in each.fault.causes and each.evidence in _STANDS_ALONE), root
        )
    rest = [each for each in ordered if each is not root and each.evidence is not Evidence.FOLLOWS]
    return [
        each.fault.finding(
            each.problem.message,
            each.problem.fix,
            ERROR if each is root and each.evidence < Evidence.NOTICE else WARNING,
            **each.problem.place,
        )
        for each in (root, *rest)
    ]


def explain_log(log: IO[bytes]) -> Explanation:
    reader = LogReader()
    while data := log.read(CHUNK_BYTES):
        reader.feed(data)
    return reader.finish()


def explain(log: str | os.PathLike[str]) -> Explanation:
    """Name the root cause in a log, a traceback or nvidia-smi's output. `log` is the text itself, or a path."""
    if isinstance(log, str) and not os.path.isfile(log):  # noqa: PTH113 (Path's raises for a long name)
        return explain_text(log)
    try:
        with Path(log).open("rb") as file:
            return explain_log(file)
    except OSError as error:
        raise InputError(
            f"the log {log} cannot be read: {error.strerror}.", "check the path, or pipe the log in."
        ) from None


def explain_text(text: str) -> Explanation:
    return explain_log(io.BytesIO(text.encode(errors="replace")))
