"""The errors that users see, and the phrases they share. Each gives the values, the cause and the fix."""

import difflib
from collections.abc import Iterable
from importlib.util import find_spec


class LoadmasterError(Exception):
    """A problem with its fix. `status` is the command's exit status."""

    status = 1

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem, fix)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.problem}\nfix: {self.fix}"


class InputError(LoadmasterError):
    """The model, the data or an option cannot be used as given."""

    status = 2


class RunError(LoadmasterError):
    """Training started and did not finish."""


def excerpt(value: object, limit: int = 80) -> str:
    """A user's value, quoted and cut to fit in a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def first_line(error: BaseException) -> str:
    """The gist of a library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def listing(names: Iterable[object], limit: int = 12) -> str:
    shown = [excerpt(name, 40) for name in names]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more or "none"


def suggestion(word: str, known: Iterable[str]) -> str:
    """` Did you mean ...?`, or nothing when no known name is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require_package(package: str, wanted_by: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{wanted_by} needs {package}, which is not installed.", f"pip install {package}")
