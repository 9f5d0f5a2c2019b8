"""One row of the user's data, and where it came from."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from loadmaster.config.errors import InputError, excerpt, listing

MAX_TEXT_CHARACTERS = 10_000_000
MAX_DEPTH = 100


@functools.lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Return a column's name without the case, spaces and dashes that people vary."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@functools.lru_cache(maxsize=4096)
def _spelling(column: str, *names: str) -> str | None:
    return next((name for name in names if column_key(name) == column_key(column)), None)


def words_of(name: str) -> list[str]:
    """Divide a name such as `sftTrain_v2` into its words and numbers, in lower case."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and any(column_key(str(name)) in {"role", "from"} for name in value)


def nested_cells(fields: dict[str, Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
    """Find the wanted keys inside a record's objects, under names such as `metadata.feedback`."""
    found: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            inside = {key: item for key, item in value.items() if wanted(key)} | nested_cells(value, wanted)
            found |= {f"{name}.{key}": item for key, item in inside.items()}
    return found


def leaf_name(column: str) -> str:
    """Drop the path from a name such as `metadata.userFeedback`, and spell the rest as `user_feedback`."""
    return "_".join(words_of(str(column).rstrip(".").rpartition(".")[2]))


def count_records(count: int) -> str:
    return "1 record" if count == 1 else f"{count:,} records"


def check_depth(where: str, value: Any) -> None:
    """Refuse lists and objects that nest too deeply for the code that walks and renders them."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [each for each in level if isinstance(each, list | dict)]
        if not level:
            return
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep(where)


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where}: lists and objects nest too deeply here; the limit is {MAX_DEPTH} levels.",
        "flatten or remove that record.",
    )


@dataclass(frozen=True)
class Record:
    where: str  # Such as "data.csv, line 3".
    fields: dict[str, Any]

    def get(self, column: str) -> Any:
        """Return the value of a column that a record may lack."""
        if column in self.fields:
            return self.fields[column]
        name = _spelling(column, *self.fields)
        return None if name is None else self.fields[name]

    def has(self, column: str) -> bool:
        return column in self.fields or _spelling(column, *self.fields) is not None

    def value(self, column: str) -> Any:
        value = self.get(column)
        if value is None and not self.has(column):
            raise InputError(
                f"{self.where}: there is no {column!r}, as in the first record; found {listing(self.fields)}.",
                "give every record the same fields.",
            )
        return value

    def as_text(self, value: Any, what: str) -> str:
        """Return `value` as the text to train on. An empty cell is "", never "None" or "nan"."""
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if isinstance(value, list | dict | bytes):
            raise InputError(
                f"{self.where}: {what} should be text; found {excerpt(value)}.",
                "make it text, or name other columns with --source-column and --target-column.",
            )
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InputError(
                f"{self.where}: {what} has {len(text):,} characters; the limit is {MAX_TEXT_CHARACTERS:,}.",
                "divide it into several examples.",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{self.where}: {what} holds half of a surrogate pair, {text[error.start]!r}.",
                "remove that escape; it is usually an emoji that was cut in two.",
            ) from None
        return text if not text.isspace() else ""


def common_prefix_length(first: Iterable[object], second: Iterable[object]) -> int:
    """Count the characters, or turns, that two sequences start with alike."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, first, second)))
