"""Records from JSON Lines and JSON files."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from loadmaster.config.errors import InputError, excerpt, first_line, listing
from loadmaster.config.job import Job
from loadmaster.data.columns import header_score
from loadmaster.data.readers.records import MAX_DEPTH, Record, check_depth, is_turn, too_deep
from loadmaster.data.readers.textfiles import read_lines


class _WrittenFloat(float):
    """A number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


_DECODER = json.JSONDecoder(parse_float=_WrittenFloat)
_SPACE = re.compile(r"\s*", re.ASCII)
_LIST_START, _COMMA, _LIST_END = (re.compile(each, re.ASCII) for each in (r"\s*\[\s*", r"\s*,\s*", r"\s*\]\s*\Z"))


def read_json(path: Path, job: Job) -> Iterator[Record]:
    """Read JSON or JSON Lines under either extension, since people mix them up."""
    opening = list(itertools.islice(filter(str.strip, read_lines(path, job.encoding)), 2))
    first = opening[0].strip() if opening else ""
    spread_out = first == "{" or first.endswith(("[", "{"))
    listed = first.startswith("[") and not (first.endswith("]") and len(opening) > 1 and opening[1].startswith("["))
    alone = len(opening) == 1
    del opening, first  # A whole document may be one line.
    if listed or spread_out or (alone and ".jsonl" not in path.name.lower()):
        yield from _document(path, job)
        return
    name = str(path)
    for number, line in enumerate(read_lines(path, job.encoding), 1):
        if line.isspace():
            continue
        value = _parse(path, line.rstrip("\n"), number)
        if alone and (rows := _frame(value, job)):  # pandas' to_json, without lines=True.
            yield from _numbered(path, rows)
        else:
            deep = len(line) > MAX_DEPTH and line.count("[") + line.count("{") > MAX_DEPTH
            yield _record(f"{name}, line {number}", value, deep)


def parse_cell(where: str, text: str) -> Any:
    """Read the JSON in a table's cell. Raises ValueError if it is none."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise too_deep(where) from None
    check_depth(where, value)
    return value


def _document(path: Path, job: Job) -> Iterator[Record]:
    text = "".join(read_lines(path, job.encoding))
    if start := _LIST_START.match(text):
        return _numbered(path, _listed(path, text, start.end()))
    values = _joined(path, text)
    opening = list(itertools.islice(values, 2))
    return _numbered(path, _items(path, opening[0], job) if len(opening) == 1 else itertools.chain(opening, values))


def _joined(path: Path, text: str) -> Iterator[Any]:
    """Give the values that follow one another, as `jq` writes them."""
    place = 0
    while (space := _SPACE.match(text, place)) and space.end() < len(text):
        try:
            value, place = _DECODER.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise _invalid(path, text, 1, error) from None
        yield value


def _numbered(path: Path, items: Iterable[Any]) -> Iterator[Record]:
    return (_record(f"{path}, record {number}", item) for number, item in enumerate(items, 1))


def _listed(path: Path, text: str, place: int) -> Iterator[Any]:
    """Parse a list's items one at a time, since all as objects would take several times the memory of their text."""
    while True:
        try:
            item, place = _DECODER.raw_decode(text, place)
        except (ValueError, RecursionError):
            break
        yield item
        if _LIST_END.match(text, place):
            return
        if not (comma := _COMMA.match(text, place)):
            break
        place = comma.end()
    _parse(path, text, 1)  # It fails too, and says where and why.


def _items(path: Path, value: Any, job: Job) -> list[Any]:
    """Return the records of a list, of an object that wraps one list, of an object of columns, or of a data frame."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if rows := _frame(value, job):
        return rows
    lists = {name: items for name, items in value.items() if isinstance(items, list) and items}
    if any(is_turn(items[0]) for items in lists.values()):  # One conversation, perhaps with a list of tools.
        return [value]
    tables = {name: items for name, items in lists.items() if isinstance(items[0], dict)}
    if len(tables) > 1:
        raise InputError(
            f"{path} holds several lists of records: {listing(tables)}.",
            "save each in a file of its own, and give the held-out one as --eval-data.",
        )
    if tables:
        return next(iter(tables.values()))
    if len(lists) == len(value) and len({len(items) for items in lists.values()}) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [value]


def _frame(value: Any, job: Job) -> list[Any] | None:
    """Give the rows of what pandas writes in the orients `split`, `columns` and `index`, or None for anything else."""
    if not (isinstance(value, dict) and value):
        return None
    names, rows = value.get("columns"), value.get("data")
    if isinstance(names, list) and isinstance(rows, list):
        even = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if even else None
    if not all(isinstance(each, dict) and each and not is_turn(each) for each in value.values()):
        return None
    outer, inner = list(value), list(dict.fromkeys(itertools.chain.from_iterable(value.values())))
    numbered_outer, numbered_inner = (all(map(str.isdecimal, keys)) for keys in (outer, inner))
    if numbered_outer and numbered_inner:  # No names at all, so nothing tells rows from columns.
        return None
    if numbered_inner or (len(outer) > 1 and header_score(outer, job) > header_score(inner, job)):
        return [{name: column.get(row) for name, column in value.items()} for row in inner]
    return list(value.values()) if numbered_outer or (len(outer) > 1 and header_score(inner, job)) else None


def _parse(path: Path, text: str, first_line_number: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise _invalid(path, text, first_line_number, error) from None


def _invalid(path: Path, text: str, first_line_number: int, error: Exception) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        found = text[max(0, error.pos - 40) : error.pos + 40]
        return InputError(
            f"{path}, line {first_line_number + error.lineno - 1}: this is not valid JSON "
            f"({error.msg.removesuffix(' at')} at column {error.colno}); found {excerpt(found, 100)}.",
            "mend or remove that line.",
        )
    if isinstance(error, RecursionError):
        return too_deep(f"{path}, line {first_line_number}")
    # A number past Python's limit.
    return InputError(f"{path}, line {first_line_number}: {first_line(error)[:80]}", "mend that record.")


def _record(where: str, value: Any, maybe_deep: bool = True) -> Record:
    if maybe_deep:
        check_depth(where, value)
    if not isinstance(value, dict):
        raise InputError(
            f"{where}: a record should be a JSON object; found {excerpt(value)}.",
            'write it like {"prompt": "...", "completion": "..."}; from pandas, with orient="records".',
        )
    return Record(where, value)
