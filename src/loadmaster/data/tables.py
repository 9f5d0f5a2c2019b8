"""Records from CSV and TSV files as people save them. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from loadmaster.data.records import Record, column_key
from loadmaster.data.textfiles import read_lines
from loadmaster.errors import InputError, excerpt, listing

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_MOST_TITLE_ROWS = 20
_COLUMN_NAME = re.compile(r"Unnamed: \d+|[^\W\d][\w.()/-]*(?<!\.)(?: [\w()/-]+){0,3}|_\w*|#")

Rank = Callable[[list[str]], int]
_Row = tuple[int, list[str]]  # The line it starts on, and its cells.


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False  # A space follows each delimiter.


@dataclass(frozen=True)
class _Header:
    dialect: _Dialect
    line: int
    cells: list[str]
    known: int
    width: int  # Its cells that are not empty.
    agreement: float  # The share of the rows below that have as many cells.

    @property
    def merit(self) -> tuple[int, bool, int, bool, float]:
        """A lone known word may be a title, so a row that divides the table outranks it."""
        several = self.width > 1
        return several * self.known, several and self.agreement > 0.5, self.known, several, self.agreement


def read_table(path: Path, encoding: str, delimiter: str | None, rank: Rank) -> Iterator[Record]:
    """`rank` is 2 for a row of the column names that the user gave, 1 for names that we know, and else 0."""
    csv.field_size_limit(2**31 - 1)  # Records have a limit of their own, with a better message.
    sample = list(itertools.islice(read_lines(path, encoding), _SAMPLE_LINES))
    if not "".join(sample).strip(_DELIMITERS + ' \n"'):
        return
    header = _find_header(path, sample, delimiter, rank)
    names = [cell.strip() for cell in header.cells]
    keys = [column_key(name) for name in names if name]
    if len(set(keys)) < len(keys):
        raise InputError(
            f"{path}, line {header.line}: two columns share a name; found {listing(names)}.", "rename one."
        )
    needed = max(index for index, name in enumerate(names) if name) + 1
    dialect = _settle_quoting(path, encoding, header)
    for line, cells in _rows(path, read_lines(path, encoding), dialect, strict=True):
        if line <= header.line or cells == header.cells:  # Joined files repeat their header.
            continue
        if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: found {len(cells)} cells where the header has {needed}: {excerpt(cells)}.",
                f"put quotes around cells that hold {dialect.delimiter!r} or a line break, or remove the line. "
                "If the separator is another, give --delimiter.",
            )
        yield Record(f"{path}, line {line}", {name: cell for name, cell in zip(names, cells, strict=False) if name})


def _rows(path: Path, lines: Iterable[str], dialect: _Dialect, strict: bool) -> Iterator[_Row]:
    """The rows that are not empty."""
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a quoted cell does not end properly ({error}).",
            'close the quote, and write a quote inside a quoted cell as "".',
        ) from None


def _find_header(path: Path, sample: list[str], delimiter: str | None, rank: Rank) -> _Header:
    # Ties go to the first delimiter and the first row.
    delimiters = delimiter or ("\t" if ".tsv" in path.name.lower() else "") + _DELIMITERS
    headers = [header for each in delimiters for header in _headers(path, sample, _Dialect(each), rank)]
    best = max(headers, key=lambda header: header.merit, default=None)
    line = next(number for number, text in enumerate(sample, 1) if text.strip())
    if best is None or not (best.known or best.width > 1 or best.line == line):
        raise InputError(
            f"{path}, line {line}: expected a header of column names; found {excerpt(sample[line - 1].strip())}.",
            "add a first line such as prompt,completion. If it has one, give --delimiter, "
            "or --source-column and --target-column.",
        )
    if not best.known:
        _refuse_doubtful_title(path, sample, best)
    return best


def _refuse_doubtful_title(path: Path, sample: list[str], header: _Header) -> None:
    """A title with a separator in it has the shape of a header: phrases, above a row of single words."""
    below = (row for row in _rows(path, sample, header.dialect, strict=False) if row[0] > header.line)
    line, cells = next(below, (0, [""]))
    words = all(_COLUMN_NAME.fullmatch(cell) and " " not in cell for cell in cells)
    if words and any(" " in cell.strip() for cell in header.cells):
        raise InputError(
            f"{path}: the header could be line {header.line}, {excerpt(header.cells)}, "
            f"or line {line}, {excerpt(cells)}.",
            "name the columns with --source-column and --target-column.",
        )


def _headers(path: Path, sample: list[str], dialect: _Dialect, rank: Rank) -> Iterator[_Header]:
    """The rows that could be the header under one delimiter."""
    rows = list(_rows(path, sample, dialect, strict=False))
    widest_title, after_phrases = 0, False
    for position, (line, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        names = [cell.strip().strip('"') for cell in cells if cell.strip()]
        known = rank(names)
        # An unknown header must be wider than what is above it, or a short example could pass for one.
        plausible = len(names) > widest_title and all(map(_COLUMN_NAME.fullmatch, names))
        # A known one may also follow a title with a separator in it, but never a row of single words.
        if plausible or known == 2 or (known and (len(names) > widest_title or after_phrases or widest_title < 2)):
            below = rows[position + 1 :]
            agreement = sum(len(row) == len(cells) for _, row in below) / len(below) if below else bool(known)
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            found = replace(dialect, spaced=spaced)
            if spaced:
                cells = dict(_rows(path, sample[:line], found, strict=False))[line]
            yield _Header(found, line, cells, known, len(names), agreement)
        after_phrases = widest_title < 2 and any(" " in name for name in names)
        widest_title = max(widest_title, len(names))


def _settle_quoting(path: Path, encoding: str, header: _Header) -> _Dialect:
    """Tab-separated corpora are often written with no quoting, so that a quote in them is just text."""
    if header.dialect.delimiter != "\t" or _is_even(path, encoding, header, header.dialect):
        return header.dialect
    bare = replace(header.dialect, quoted=False)
    return bare if _is_even(path, encoding, header, bare) else header.dialect


def _is_even(path: Path, encoding: str, header: _Header, dialect: _Dialect) -> bool:
    rows = _rows(path, read_lines(path, encoding), dialect, strict=True)
    try:
        return all(len(cells) == len(header.cells) for line, cells in rows if line >= header.line)
    except InputError:
        return False
