"""Records from JSON Lines and JSON files."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loadmaster.data.records import Record
from loadmaster.data.textfiles import read_lines
from loadmaster.errors import InputError, excerpt, first_line, listing


class _WrittenFloat(float):
    """A number that remembers its spelling, so that an answer of 1.50 is not trained as 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


_DECODER = json.JSONDecoder(parse_float=_WrittenFloat)
_LIST_START, _COMMA, _LIST_END = (re.compile(each, re.ASCII) for each in (r"\s*\[\s*", r"\s*,\s*", r"\s*\]\s*\Z"))


def read_json(path: Path, encoding: str) -> Iterator[Record]:
    """Either layout is read under either extension, since people mix them up."""
    opening = list(itertools.islice(filter(str.strip, read_lines(path, encoding)), 2))
    first = opening[0].strip() if opening else ""
    spread_out = first == "{" or first.endswith(("[", "{"))
    listed = first.startswith("[") and not (first.endswith("]") and len(opening) > 1 and opening[1].startswith("["))
    if listed or spread_out or (len(opening) == 1 and ".jsonl" not in path.name.lower()):
        del opening, first  # A whole document may be one line.
        yield from _document(path, encoding)
        return
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            yield _record(f"{path}, line {number}", _parse(path, line.rstrip("\n"), number))


def _document(path: Path, encoding: str) -> Iterator[Record]:
    text = "".join(read_lines(path, encoding))
    start = _LIST_START.match(text)
    items = _listed(path, text, start.end()) if start else _items(path, _parse(path, text, 1))
    for number, item in enumerate(items, 1):
        yield _record(f"{path}, record {number}", item)


def _listed(path: Path, text: str, place: int) -> Iterator[Any]:
    """One at a time, since all of them as objects would take several times the memory of their text."""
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


def _items(path: Path, value: Any) -> list[Any]:
    """The records of a list, of an object that wraps one list, or of an object of columns."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    lists = {name: items for name, items in value.items() if isinstance(items, list) and items}
    tables = {
        name: items
        for name, items in lists.items()
        if isinstance(items[0], dict) and not {"role", "from"} & set(items[0])  # Those are turns of one chat.
    }
    if len(tables) > 1:
        raise InputError(
            f"{path} holds several lists of records: {listing(tables)}.",
            "save each in a file of its own, and give the held-out one as --eval-data.",
        )
    if tables:
        return next(iter(tables.values()))
    columns = len(lists) == len(value) and len({len(items) for items in lists.values()}) == 1
    if columns and not any(isinstance(items[0], dict) for items in lists.values()):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [value]


def _parse(path: Path, text: str, first_line_number: int) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        found = text[max(0, error.pos - 40) : error.pos + 40]
        raise InputError(
            f"{path}, line {first_line_number + error.lineno - 1}: this is not valid JSON "
            f"({error.msg.removesuffix(' at')} at column {error.colno}); found {excerpt(found, 100)}.",
            "mend or remove that line.",
        ) from None
    except (ValueError, RecursionError) as error:  # A number or a nesting past Python's limits.
        raise InputError(f"{path}, line {first_line_number}: {first_line(error)[:80]}", "mend that record.") from None


def _record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise InputError(
            f"{where}: a record should be a JSON object; found {excerpt(value)}.",
            'write it like {"prompt": "...", "completion": "..."}.',
        )
    return Record(where, value)
