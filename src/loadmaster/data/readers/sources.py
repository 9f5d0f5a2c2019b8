"""From DATA, which is a file, a folder or a hub data set, to its splits and their records."""

import contextlib
import functools
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loadmaster.config.errors import InputError, Log, first_line, listing, suggestion
from loadmaster.config.job import Job
from loadmaster.data.columns import header_score, is_split
from loadmaster.data.readers.arrow import digest_data_set, read_data_set, read_parquet
from loadmaster.data.readers.folders import SPLIT_WORDS, list_files, name_splits, names_of, splits_named
from loadmaster.data.readers.jsonfiles import read_json
from loadmaster.data.readers.records import Record, column_key, nested_cells
from loadmaster.data.readers.screening import screen
from loadmaster.data.readers.tables import list_sheets, read_sheet, read_table
from loadmaster.data.readers.textfiles import file_type, open_text, read_document, unreadable

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")
_SAVED_DATA_SET = ("state.json", "dataset_info.json")
_HEADER_CHARACTERS = 4096
_MAX_NAMED = 8
_MAX_SPLITS = 32  # A column with more values than this names none.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


@dataclass(frozen=True)
class Part:
    """One file, one sheet, or one split of a data set. Its records share their columns."""

    name: str
    read: Callable[[], Iterable[Record]]
    digest: Callable[[], str]  # Of its content. What `read` gives also depends on the job.
    folder: Path = Path()  # Where the paths in its records start.
    aliases: tuple[str, ...] = ()  # The names of its sheet, or in a folder of its file and folders, for flags.


def open_splits(data: str, job: Job, log: Log = lambda note: None) -> dict[str, list[Part]]:
    """Return the parts of each split. A single file is the split `train`, unless a column divides it."""
    splits: dict[str, list[Part]] = {}
    for named, parts in _open(data, job, log).items():
        for split, part in itertools.chain.from_iterable(_by_split_column(each, named, job) for each in parts):
            read = functools.partial(screen, part.name, part.read, job, log)
            splits.setdefault(split, []).append(replace(part, read=read))
    return splits


def list_paths(names: Iterable[object]) -> str:
    """List paths or parts in a message."""
    shown = list(map(str, names))
    more = f" and {len(shown) - _MAX_NAMED:,} more" if len(shown) > _MAX_NAMED else ""
    return ", ".join(shown[:_MAX_NAMED]) + more


def _by_split_column(part: Part, split: str, job: Job) -> list[tuple[str, Part]]:
    """Divide a part of the given split by a column whose values name splits, as the names of files do."""
    column, values = ("", []) if splits_named(split) - {"train"} else _split_column(part, job)
    splits = name_splits([Path(f"{value}.rows") for value in values])
    if len(set(splits)) < 2 or not {"validation", "test"} & set(splits):
        return [(split, part)]

    def read(value: str) -> Iterator[Record]:
        for record in part.read():
            if _split_value(record, column) == value:
                yield Record(record.where, {name: cell for name, cell in record.fields.items() if name != column})

    def rows(value: str, aliases: tuple[str, ...]) -> Part:
        name = f"{part.name} ({column} {value!r})"
        return Part(name, lambda: read(value), lambda: f"{part.digest()} {value}", part.folder, (value, *aliases))

    return [
        (split, rows(value, part.aliases)) if own == "train" else (own, rows(value, ()))
        for value, own in zip(values, splits, strict=True)
    ]


def _split_column(part: Part, job: Job) -> tuple[str, list[str]]:
    """Find the first record's column that may name splits, and its values."""
    given = {column_key(name) for name in (job.source_column, job.target_column) if name}
    with contextlib.suppress(InputError):  # It is raised again if the part is used.
        for first in itertools.islice(part.read(), 1):
            for column in filter(is_split, first.fields | nested_cells(first.fields, is_split)):
                values: dict[str, None] = {}
                for record in part.read():
                    values[_split_value(record, column)] = None
                    if len(values) > _MAX_SPLITS:
                        break
                if len(values) <= _MAX_SPLITS and column_key(column) not in given and any(map(splits_named, values)):
                    return column, list(values)
    return "", []


def _split_value(record: Record, column: str) -> str:
    value = record.get(column) or nested_cells(record.fields, is_split).get(column)
    return value.strip().lower() if isinstance(value, str) else ""


def _open(data: str, job: Job, log: Log) -> dict[str, list[Part]]:
    path = Path(data).expanduser()
    if path.is_file():
        return _file(path, job)
    if (path / "dataset_dict.json").is_file() or all((path / name).is_file() for name in _SAVED_DATA_SET):
        return _data_set(data, lambda datasets: datasets.load_from_disk(str(path)))
    if path.is_dir():
        return _folder(path, job, log)
    if (hub_id := _HUB_ID.fullmatch(data)) and file_type(path) not in _EXTENSIONS:
        return _data_set(data, lambda datasets: datasets.load_dataset(*hub_id.groups()))
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(
        f"{data} does not exist.{suggestion(path.name, neighbours)}",
        "give a data file, a folder of them, or a hub data set as owner/name.",
    )


def _file(path: Path, job: Job) -> dict[str, list[Part]]:
    if file_type(path) == _WORKBOOK:
        return _sheets(path, job)
    if (reader := _READERS.get(file_type(path))) is None:
        raise InputError(
            f"{path} has the extension {path.suffix!r}, which is not that of a data file.",
            f"save it as one of {', '.join(_EXTENSIONS)}.",
        )
    read, digest = functools.partial(reader, path, job), functools.partial(_digest, path)
    return {"train": [Part(str(path), read, digest, path.parent)]}


def _digest(path: Path, sheet: str = "") -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hashlib.sha256(sheet.encode())).hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None


def _sheets(path: Path, job: Job) -> dict[str, list[Part]]:
    """Make each sheet a split. The only one, or the only one of examples beside notes, is `train`."""
    sheets = list_sheets(path, job)
    of_examples = [sheet for sheet, usual in sheets.items() if usual or len(sheets) == 1]
    splits: dict[str, list[Part]] = {}
    for sheet in sheets:
        read, digest = functools.partial(read_sheet, path, sheet, job), functools.partial(_digest, path, sheet)
        part = Part(f"{path} ({sheet})" if len(sheets) > 1 else str(path), read, digest, path.parent, (sheet,))
        split = SPLIT_WORDS.get(sheet.strip().lower()) if len(sheets) > 1 else None
        splits.setdefault(split or ("train" if of_examples == [sheet] else sheet), []).append(part)
    if not splits:
        raise InputError(f"{path} is empty: no sheet has a cell.", "give a file with at least one example.")
    return splits


def _of_a_folder(path: Path, job: Job, log: Log) -> list[Part]:
    """Open a folder's file, which has only one split."""
    splits = _file(path, job)
    parts = splits.pop("train", [])
    others = [part.name for each in splits.values() for part in each]
    if not parts or splits.keys() & SPLIT_WORDS.values():
        raise InputError(
            f"{path} has several sheets: {list_paths([*(part.name for part in parts), *others])}.",
            "save each as a file of its own, or give this file as DATA and choose with --train-split.",
        )
    if others:
        log(f"not read as data: {list_paths(others)}.")
    return parts


def _folder(folder: Path, job: Job, log: Log) -> dict[str, list[Part]]:
    paths, others = list_files(folder, lambda path: file_type(path) in _EXTENSIONS)
    if not paths:
        raise InputError(
            f"{folder} holds no data files{f', only {list_paths(others)}' if others else ''}.",
            f"put files of type {', '.join(_EXTENSIONS)} in it.",
        )
    if others:
        log(f"not read as data: {list_paths(others)}.")
    relative = [path.relative_to(folder) for path in paths]
    splits: dict[str, list[Part]] = {}
    for path, split in zip(relative, name_splits(relative), strict=True):
        parts = _of_a_folder(folder / path, job, log)
        splits.setdefault(split, []).extend(replace(part, aliases=tuple(names_of(path))) for part in parts)
    return splits


def _data_set(name: str, load: Callable[[Any], Any]) -> dict[str, list[Part]]:
    import datasets  # Slow to import, and plain files do not need it.

    try:
        loaded = load(datasets)
    except Exception as error:  # The hub client, fsspec and each builder raise errors of their own.
        raise InputError(
            f"{name} is not a data file here, and did not load as a data set: {first_line(error)}",
            "check the path or the id. Name a subset as owner/name:subset; for a private one, run `hf auth login`.",
        ) from None

    def part(label: str, rows: Any) -> Part:
        read = functools.partial(read_data_set, label, rows)
        return Part(label, read, functools.partial(digest_data_set, rows), Path(name))

    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {str(split): [part(f"{name} ({split})", rows)] for split, rows in splits.items()}


def _read_text(path: Path, job: Job) -> Iterator[Record]:
    """Read a document, or a table, which spreadsheets also export as .txt."""
    with open_text(path, job.encoding) as file:
        start = file.read(_HEADER_CHARACTERS)
    if _JSON_START.match(start) and not (job.line_by_line or job.delimiter):
        raise InputError(
            f"{path} is named as plain text, but it starts like JSON records.",
            "rename it to .jsonl. If it is a document, rename it to .md.",
        )
    if job.delimiter or job.source_column or job.target_column:
        return read_table(path, job)
    names = start.partition("\n")[0].strip().split("\t")
    if len(names) > 1 and header_score(names, job) and not job.line_by_line:
        raise InputError(
            f"{path} would be trained as one document, but it starts like a table of {listing(names)}.",
            "read it as a table with --delimiter tab. If it is a document, rename it to .md.",
        )
    return read_document(path, job)


_READERS: dict[str, Callable[[Path, Job], Iterator[Record]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": lambda path, job: read_parquet(path),
    ".txt": _read_text,
    ".md": read_document,
}
_WORKBOOK = ".xlsx"
_EXTENSIONS = (*_READERS, _WORKBOOK)
