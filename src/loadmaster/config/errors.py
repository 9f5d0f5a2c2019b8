"""The errors that users see, and the phrases they share. Each gives the values, the cause and the fix."""

import contextlib
import difflib
import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec

Log = Callable[[str], None]  # Shows a line to the user.

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# numpy, tempfile and the Rust libraries report a full disk with no error number.
_NO_ROOM = re.compile(r"No space left|quota exceeded|\d+ requested and \d+ written|No usable temporary directory")


class LoadmasterError(Exception):
    """A problem with its fix. `status` is the command's exit status."""

    status = 1

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return visible(f"{self.problem}\nfix: {self.fix}")


class InputError(LoadmasterError):
    """A model, data or an option that cannot be used as given."""

    status = 2


class RunError(LoadmasterError):
    """A run that started and did not finish."""


def visible(text: str) -> str:
    """Spell out the characters that a terminal would obey or hide. Line breaks and tabs stay."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def is_full_disk(error: BaseException | str) -> bool:
    return getattr(error, "errno", None) in {errno.ENOSPC, errno.EDQUOT} or bool(_NO_ROOM.search(str(error)))


@contextlib.contextmanager
def explaining_full_disk() -> Iterator[None]:
    """Name a full disk as the cause, in work that writes only temporary files and caches."""
    try:
        yield
    except Exception as error:
        if isinstance(error, LoadmasterError) or not is_full_disk(error):
            raise
        where = getattr(error, "filename", None) or f"a temporary file in {os.environ.get('TMPDIR', '/tmp')}"
        raise RunError(
            f"the disk is full: {where} cannot be written ({first_line(error)}).",
            "free some space there, or set TMPDIR to a folder that has room.",
        ) from None


def excerpt(value: object, limit: int = 80) -> str:
    """Quote a user's value, and cut it to fit in a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def first_line(error: BaseException) -> str:
    """Return the gist of a library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def listing(names: Iterable[object], limit: int = 12) -> str:
    shown = [excerpt(name, 40) for name in names]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more or "none"


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return ` Did you mean ...?`, or nothing when no known name is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require_package(package: str, wanted_by: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{wanted_by} needs {package}, which is not installed.", f"pip install {package}")


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    severity: str  # "error" or "warning".
    message: str
    fix: str
    file: str | None = None  # The place in the user's own code.
    line: int | None = None
    source: str | None = None
    module: str | None = None  # The part of the model.
