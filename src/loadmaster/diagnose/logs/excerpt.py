"""The part of a log around one message: its rank, its line and the traceback above it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from loadmaster.diagnose.secrets import quoted

LINE_CHARACTERS = 2000  # More of a line than this is never looked at.
# torch's own, torchrun's --tee, srun's --label, pdsh's host, mpirun's --tag-output, Ray's, Compose's and a
# timestamp with its level.
_PREFIX = re.compile(
    r"(?:\[(?:rank|default) ?(?P<rank>\d{1,6})\]: ?| {0,3}(?P<task>\d{1,5}): |\[\d+,(?P<mpi>\d{1,6})\]<std\w+>: ?"
    r"|\([\w.]{1,40} pid=\d+[^)]{0,40}\) |[a-z][\w.-]{0,60}\d: |\[?\d{4}-\d\d-\d\d[T ][\d:.,]{8,18}Z?\]? "
    r"(?:ERROR |INFO |WARNING )?|[a-z][\w.-]{0,60}\d {1,30}\| |> |E {3,}){0,5}"
)
_AFTER_A_BAR = re.compile(r"(?:it/s|s/it)\] *")
_RAISED = re.compile(r"\W{0,8}[\w.]{0,200}(?:Error|Exception)\b")
_FRAMES = (
    re.compile(r'File "(?P<file>[^"]{1,400})", line (?P<line>\d{1,7})(?:, in (?P<function>\S+))?'),
    re.compile(r"^[│|]? ?(?:File )?(?P<file>\S{1,400}\.py):(?P<line>\d{1,7}),? in (?P<function>[\w.<>]+)"),
    re.compile(
        r"^(?:File )?(?P<file>\S{1,400}\.py|<ipython\S{1,60}|Cell In ?\[\d+\]),? (?:line \d+|in "
        r"(?P<function>[\w.<>]+))(?P<line>)"
    ),
)
_POINTED = re.compile(r"^\W{0,4}(?:-+>|❱) *\d+[ │]+(.*)")  # The line that ran, in IPython's and rich's listings.
_LISTED = re.compile(r"^[\s│❱>-]{1,12}\d+ [ │]|^[\s│❱>-]{2,12}\d+ \w|^\s*(raise |assert |warnings\.warn\(|f?[\"'])")
_PAST_THE_SOURCE = re.compile(r" [~^]{3}| [\w.]{1,80}Error:")  # In a traceback on one line.
_ADVICE = re.compile(r"(?i)\b(if you|if it|in case of|to avoid|to prevent|when you)\b[^.:!]{0,40}$")
_LIBRARY = re.compile(r"(site|dist)-packages|[/\\]lib[/\\]python|^<|/bin/")
_START = "Traceback (most recent call last)"
# For errors that the catalogue does not know, told apart from those that only pass another's on.
ERROR_CUES = (
    b"Error: ",
    b"Error\n",
    b"Exception: ",
    b"Exception\n",
    b"rror: ",
    b"Interrupt\n",
    b"Segmentation fault",
    b"SIGSEGV",
)
_EXCEPTION = re.compile(r"\s{0,8}(?:what\(\): +)?[\w.]{0,200}(?:Error|Exception|Interrupt|StopIteration)(?:: |\s*$)")
_PASSED_ON = re.compile(
    r"ChildFailedError|CalledProcessError|SignalException|ProcessRaisedException|ProcessExitedException"
    r"|Rendezvous\w*Error|DistBackendError|DistNetworkError|DistStoreError|NCCL (communicator|error|Error)|nccl\w+Error"
    r"|(closed|reset) by (remote )?peer|remote process exited|Broken ?[Pp]ipe|gloo[/\\]transport|Socket Timeout"
    r"|srun: error|Exited with exit code|monitoredBarrier"
)
_HARMLESS = re.compile(r"Exception ignored|--- Logging error|Retrying")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int | None
    function: str
    source: str

    def __str__(self) -> str:
        return f"{self.file} {self.function}: {self.source}"


def split_prefix(line: str) -> tuple[int | None, str, str]:
    """Split a line into its rank, its whole prefix and the rest."""
    # A progress bar that has not ended its line stands before the prefix.
    tag = _AFTER_A_BAR.search(line, 0, 500) if "it/s]" in line or "s/it]" in line else None
    found = _PREFIX.match(line, tag.end() if tag else 0)
    assert found is not None
    rank = found["rank"] or found["task"] or found["mpi"]
    return int(rank) if rank else None, found[0], line[found.end() :]


def importance(line: str) -> int:
    """Return 0 for an exception of the run's own, 1 for another line that reports an error, and 2 for a wrapper."""
    return 2 if _PASSED_ON.search(line) else 0 if _EXCEPTION.match(line) else 1


def has_own_exception(text: str) -> bool:
    """Say whether a traceback in `text` ends in an exception that is no wrapper."""
    traced = False
    previous = ""
    for line in text.split("\n"):
        line = split_prefix(line[:LINE_CHARACTERS])[2]
        if _START in line:
            traced = not _HARMLESS.search(previous)
        elif traced and importance(line) == 0:
            return True
        previous = line or previous
    return False


@dataclass(frozen=True)
class Excerpt:
    before: str
    after: str  # From the message's first letter.
    found: dict[str, str]  # The named groups of the pattern that matched.

    @cached_property
    def _start(self) -> str:
        return self.before.rpartition("\n")[2]

    @cached_property
    def _split(self) -> tuple[int | None, str, str]:
        start = self._start
        if len(start) > LINE_CHARACTERS // 4:  # Only whole words, since the end of a secret would not be recognised.
            start = start[-LINE_CHARACTERS // 8 :].partition(" ")[2]
        return split_prefix(start + self.after[:LINE_CHARACTERS].partition("\n")[0])

    @property
    def rank(self) -> int | None:
        return self._split[0]

    @property
    def line(self) -> str:
        return self._split[2]

    @property
    def is_quotation(self) -> bool:
        """A traceback lists code, and a program gives advice, and so both hold messages that were never raised."""
        if len(self._start) >= LINE_CHARACTERS // 4 or _RAISED.match(self.line):
            return False
        return bool(_LISTED.match(self.line) or _ADVICE.search(self._start))

    def _own(self, text: str) -> list[str]:
        lines = (split_prefix(line[:LINE_CHARACTERS]) for line in text.split("\n") if line.strip())
        return [rest for rank, _, rest in lines if rank == self.rank]

    @cached_property
    def message(self) -> str:
        """The line and the next few of its rank, since a message may be wrapped or go on."""
        following = self._own(self.after[: 2 * LINE_CHARACTERS].partition("\n")[2])[:8]
        own = re.split(rf"{re.escape(_START)}|\b\w+Error: ", " ".join(following))[0]
        return " ".join(f"{self.line} {own}".split())

    @cached_property
    def frames(self) -> list[Frame]:
        """The traceback's frames, from the outermost. One that was pasted onto one line is taken apart again."""
        text = re.sub(r'(?<=\S) +(?=File ")', "\n", self.before) if len(self._start) > 300 else self.before
        lines = self._own(text)
        starts = [at for at, line in enumerate(lines) if _START in line]
        # An earlier start counts too if DataParallel quotes this traceback in its own, or if it has not ended, as
        # when ranks with no prefix write over each other.
        while len(starts) > 1 and (
            "Original " in lines[starts[-1]] or not any(map(_RAISED.match, lines[starts[-2] : starts[-1]]))
        ):
            starts.pop()
        lines = lines[starts[-1] if starts else 0 :]
        frames: list[Frame] = []
        for at, line in enumerate(lines):
            if found := next(filter(None, (pattern.search(line) for pattern in _FRAMES)), None):
                below = lines[at + 1 : at + 14]
                pointed = next(filter(None, map(_POINTED.match, below)), None) if 'File "' not in line else None
                source = pointed[1] if pointed else line[found.end() :].strip() or "".join(below[:1])
                source = "" if 'File "' in source else _PAST_THE_SOURCE.split(source)[0].strip(" │\t")
                source = source if re.search(r"\w", source) else ""
                frames.append(Frame(found["file"], int(found["line"] or 0) or None, found["function"] or "", source))
        return frames

    @cached_property
    def trace(self) -> str:
        """The frames as text, or else whatever stands just above the message."""
        return "\n".join(map(str, self.frames) if self.frames else self._own(self.before[-600:])[-4:])

    @property
    def around(self) -> str:
        """The text before and after the message, of every rank."""
        return self.before + self.after

    def place(self) -> dict[str, Any]:
        """Return the fields of a finding that say where it is."""
        own = [frame for frame in self.frames if not _LIBRARY.search(frame.file)]
        if not own:
            return {}
        return {"file": quoted(own[-1].file), "line": own[-1].line, "source": quoted(own[-1].source, 200) or None}
