"""Records from CSV, TSV and Excel files as people save them. Every cell stays text, unless it holds turns."""

import ast
import bisect
import contextlib
import csv
import datetime
import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from loadmaster.config.errors import InputError, excerpt, first_line, listing
from loadmaster.config.job import Job
from loadmaster.data.columns import header_score, is_usual_name
from loadmaster.data.readers.jsonfiles import parse_cell
from loadmaster.data.readers.records import MAX_TEXT_CHARACTERS, Record, check_depth, column_key, is_turn
from loadmaster.data.readers.textfiles import read_lines

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 200
_MAX_TITLE_ROWS = 20
_COLUMN_NAME = re.compile(r"Unnamed: \d+|[^\W\d][\w.()/-]*(?<!\.)(?: [\w()/-]+){0,3}|_\w*|#")
_IDENTIFIER = re.compile(r"[a-z_]\w*")
_STRUCTURE = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_SPEAKER = re.compile(r"""(?i)["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|model)["']""")
_SPEECH = re.compile(r"""(?i)["'](content|value|parts|tool_calls)["']\s*:""")
# A string, or else what NumPy writes that is no Python literal. It cuts long arrays short, and floats to 8 decimals.
_NUMPY = re.compile(
    r"""(?P<text>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)|(?P<lost>\.\.\.|array\(\[[-+.,e\d\s\[\]]*\.\d{8})"""
    r"|(?P<gap>(?<=\})\s+(?=\{))|array(?=\()|,\s*(dtype=\w+|shape=\([\d, ]*\))"
)
_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"\s*/?>')
_NUMBER_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<digits>0+)(\.(?P<decimals>0+))?(?P<percent>%?)")

_Row = tuple[int, list[str]]  # The line it starts on, and its cells.


@dataclass(frozen=True)
class _CsvDialect:
    delimiter: str
    quoted: bool = True
    spaced: bool = False  # A space follows each delimiter.


@dataclass(frozen=True)
class _Header:
    line: int
    cells: list[str]
    known: int
    width: int  # Its cells that are not empty.
    below: list[_Row]  # A sample.

    @property
    def score(self) -> tuple[int, bool, int, bool, float]:
        """A lone known word may be a title, so a row that divides the table outranks it."""
        several, alike = self.width > 1, sum(len(row) == len(self.cells) for _, row in self.below)
        agreement = alike / len(self.below) if self.below else bool(self.known)
        return self.known if several else 0, several and agreement > 0.5, self.known, several, agreement

    def fits(self, cells: list[str]) -> bool:
        """Say whether a row has a cell for each name, and nothing beyond the header."""
        if len(cells) == len(self.cells):
            return True
        return not any(cell.strip() for cell in self.cells[len(cells) :] + cells[len(self.cells) :])


def read_table(path: Path, job: Job) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # Records have a limit of their own, with a better message.
    sample = list(itertools.islice(read_lines(path, job.encoding), _SAMPLE_LINES))
    if not "".join(sample).strip(_DELIMITERS + ' \n"'):
        return
    dialect, header = _find_dialect(path, sample, job)
    if dialect.delimiter == "\t":
        dialect = _detect_quoting(path, job, dialect, header)
    yield from _records(
        f"{path}, line",
        header,
        _rows(path, read_lines(path, job.encoding), dialect, strict=True),
        f"put quotes around cells that hold {dialect.delimiter!r} or a line break, or remove the line. "
        "If the separator is another, give --delimiter.",
    )


def list_sheets(path: Path, job: Job) -> dict[str, bool]:
    """List the sheets of a workbook that are not empty, each with whether its header shows it to hold examples."""

    def is_usual(header: _Header) -> bool:
        return header.width > 1 and (bool(header.known) or all(map(is_usual_name, filter(str.strip, header.cells))))

    with _workbook(path) as workbook:
        tops = {each.title: list(itertools.islice(_sheet_rows(each), _MAX_TITLE_ROWS)) for each in workbook.worksheets}
    return {sheet: any(map(is_usual, _headers(rows, job))) for sheet, rows in tops.items() if rows}


def read_sheet(path: Path, sheet: str, job: Job) -> Iterator[Record]:
    place, rows = f"{path}, sheet {sheet}, row", _read_sheet_rows(path, sheet)
    sample = list(itertools.islice(rows, _SAMPLE_LINES))
    width = max(len(cells) for _, cells in sample)

    def padded(some: Iterable[_Row]) -> Iterator[_Row]:
        return ((line, cells + [""] * (width - len(cells))) for line, cells in some)

    header = max(_headers(list(padded(sample)), job), key=lambda header: header.score, default=None)
    header = _confirmed(place, header, sample[0][0], sample[0][1])
    filled = _unmerged(path, sheet, padded(itertools.chain(sample, rows)), header.line)
    yield from _records(place, header, filled, "name that column, or empty the cell.")


def _unmerged(path: Path, sheet: str, rows: Iterable[_Row], header_line: int) -> Iterator[_Row]:
    """Repeat a cell in each row that it is merged over. One merged across columns is a heading, and stays single."""
    merged = functools.cache(lambda: _merged_rows(path, sheet))
    line_above, above = 0, list[str]()
    for line, cells in rows:
        for column, cell in enumerate(cells[: len(above)] if line_above > header_line else ()):
            if not cell and above[column] and (place := bisect.bisect(merged(), (column, line))):
                merged_column, top, bottom = merged()[place - 1]
                if merged_column == column and top <= line_above and line <= bottom:
                    cells[column] = above[column]
        yield line, cells
        line_above, above = line, cells


def _merged_rows(path: Path, sheet: str) -> list[tuple[int, int, int]]:
    """List each merged range's column, top and bottom. openpyxl gives them only of a workbook that it holds whole."""
    from openpyxl.utils import column_index_from_string

    found, text = set(), b""
    with _workbook(path) as workbook, workbook[sheet]._get_source() as source:
        while block := source.read(2**20):
            found.update(_MERGED.findall(text := text[-100:] + block))
    return sorted((column_index_from_string(name.decode()) - 1, int(top), int(bottom)) for name, top, bottom in found)


def _records(place: str, header: _Header, rows: Iterable[_Row], fix: str) -> Iterator[Record]:
    names = [cell.strip() for cell in header.cells]
    keys = [column_key(name) for name in names if name]
    if len(set(keys)) < len(keys):
        raise InputError(f"{place} {header.line}: two columns share a name; found {listing(names)}.", "rename one.")
    needed = max(index for index, name in enumerate(names) if name) + 1
    for line, cells in rows:
        if line <= header.line or cells == header.cells:  # Joined files repeat their header.
            continue
        where = f"{place} {line}"
        if not header.fits(cells):
            raise InputError(f"{where}: found {len(cells)} cells where the header has {needed}: {excerpt(cells)}.", fix)
        fields = {
            name: _turns_or_text(where, name, cell) if "{" in cell else cell
            for name, cell in zip(names, cells, strict=False)
            if name
        }
        yield Record(where, fields)


def _turns_or_text(where: str, column: str, cell: str) -> Any:
    """Read a list of turns from JSON, or from the Python that pandas and datasets write. Other JSON stays text."""
    if not (_STRUCTURE.match(cell) and _SPEAKER.search(cell) and _SPEECH.search(cell)):
        return cell
    listed = cell.lstrip().startswith("[")

    def as_literal(found: re.Match[str]) -> str:
        if found["lost"]:
            raise InputError(
                f"{where}: {column!r} holds turns as NumPy prints them, which has lost some items or decimals: "
                f"{excerpt(cell[max(0, found.end() - 40) : found.end()])}.",
                "export the data again with to_json or to_parquet.",
            )
        return found["text"] or ("," if found["gap"] else "")

    try:
        value = parse_cell(where, cell)
    except ValueError:
        try:
            value = ast.literal_eval(_NUMPY.sub(as_literal, cell[:MAX_TEXT_CHARACTERS].strip()))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if not listed:
                return cell
            raise InputError(
                f"{where}: {column!r} starts as a list of turns, but is not valid JSON; it ends {excerpt(cell[-40:])}.",
                "mend that cell, or export the data as JSON Lines. Spreadsheets cut a cell at 32,767 characters.",
            ) from None
        check_depth(where, value)
    if not listed:
        return [value] if is_turn(value) else cell
    return value if all(map(is_turn, value)) else cell


def _rows(path: Path, lines: Iterable[str], dialect: _CsvDialect, strict: bool) -> Iterator[_Row]:
    """Yield the rows that are not empty."""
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


def _find_dialect(path: Path, sample: list[str], job: Job) -> tuple[_CsvDialect, _Header]:
    # Ties go to the first delimiter and the first row.
    delimiters = job.delimiter or ("\t" if ".tsv" in path.name.lower() else "") + _DELIMITERS
    candidates = [
        (dialect, header)
        for dialect in map(_CsvDialect, delimiters)
        for header in _headers(list(_rows(path, sample, dialect, strict=False)), job)
    ]
    dialect, best = max(candidates, key=lambda each: each[1].score) if candidates else (_CsvDialect(","), None)
    line = next(number for number, text in enumerate(sample, 1) if text.strip())
    header = _confirmed(f"{path}, line", best, line, sample[line - 1].strip())
    if len(header.cells) > 1 and all(re.fullmatch(r" +(.*\S)?", cell) for cell in header.cells[1:]):
        dialect = replace(dialect, spaced=True)
        header = replace(header, cells=dict(_rows(path, sample, dialect, strict=False))[header.line])
    return dialect, header


def _headers(rows: list[_Row], job: Job) -> Iterator[_Header]:
    """Yield the rows that could be the header."""
    widest_title, after_phrases = 0, False
    for position, (line, cells) in enumerate(rows[:_MAX_TITLE_ROWS]):
        names = [_name(cell) for cell in cells if cell.strip()]
        known = header_score(names, job)
        # An unknown header must be wider than what is above it, or a short example could pass for one.
        plausible = len(names) > widest_title and all(map(_COLUMN_NAME.fullmatch, names))
        # A known one may also follow a title with a separator in it, but never a row of single words.
        if plausible or known == 2 or (known and (len(names) > widest_title or after_phrases or widest_title < 2)):
            yield _Header(line, cells, known, len(names), rows[position + 1 :])
        after_phrases = widest_title < 2 and any(" " in name for name in names)
        widest_title = max(widest_title, len(names))


def _name(cell: str) -> str:
    return cell.strip().strip('"')


def _confirmed(place: str, header: _Header | None, first: int, opening: object) -> _Header:
    """Refuse a header that could as well be a title or the first example. The table opens on the line `first`."""
    if header is None or not (header.known or header.width > 1 or header.line == first):
        raise InputError(
            f"{place} {first}: expected a header of column names; found {excerpt(opening)}.",
            "add a first line such as prompt,completion. If it has one, give --delimiter, "
            "or --source-column and --target-column.",
        )
    if header.known or not (names := [_name(cell) for cell in header.cells if cell.strip()]):
        return header
    # A title with a separator in it has the shape of a header: phrases, above a row of single words.
    line, cells = next(iter(header.below), (0, [""]))
    if (usual := all(map(is_usual_name, names))) and not any(map(is_usual_name, cells)):
        return header
    if all(_COLUMN_NAME.fullmatch(cell) and " " not in cell for cell in cells) and any(" " in each for each in names):
        raise InputError(
            f"{place} {header.line}: the header could be line {header.line}, {excerpt(header.cells)}, "
            f"or line {line}, {excerpt(cells)}; or there is none.",
            "name the columns with --source-column and --target-column, or add a first line such as prompt,completion.",
        )
    if not (usual or _stands_out(header, names)):
        flags = "--source-column and --target-column" if len(names) > 1 else "--target-column"
        raise InputError(
            f"{place} {header.line}: {listing(names)} could be the header or the first example.",
            f"if it is the header, name the columns with {flags}. If not, add a first line such as prompt,completion.",
        )
    return header


def _stands_out(header: _Header, names: list[str]) -> bool:
    """Say whether a row has a usual name above sentences or numbers, or is all identifiers above other cells."""
    identifiers = all(_IDENTIFIER.fullmatch(name) or is_usual_name(name) for name in names)
    for index, name in enumerate(map(_name, header.cells)):
        below = [row[index].strip() for _, row in header.below if len(row) > index and row[index].strip()]
        if not (name and below):
            continue
        if is_usual_name(name) and all(map(str.isdecimal, below)):
            return True
        short = sum(bool(_COLUMN_NAME.fullmatch(cell)) for cell in below)
        if len(name) > 2 and is_usual_name(name) and 2 * short < len(below):
            return True
        if identifiers and _IDENTIFIER.fullmatch(name) and not any(cell[0].islower() for cell in below):
            return True
        if identifiers and "_" in name and not any("_" in cell for cell in below):
            return True
    return False


def _detect_quoting(path: Path, job: Job, dialect: _CsvDialect, header: _Header) -> _CsvDialect:
    """Detect whether a quote is just text, as in the many tab-separated corpora that are written with no quoting."""
    if '"' in next(itertools.islice(read_lines(path, job.encoding), header.line - 1, None)):
        return dialect
    merged = None
    with contextlib.suppress(InputError):
        for line, cells in _rows(path, read_lines(path, job.encoding), dialect, strict=True):
            if line > header.line and not header.fits(cells):
                break
            if line > header.line and _could_be_rows(cells, header):
                merged = line
                break
        else:
            return dialect
    bare = replace(dialect, quoted=False)
    rows = _rows(path, read_lines(path, job.encoding), bare, strict=True)
    if all(header.fits(cells) for line, cells in rows if line > header.line):
        return bare
    if merged:
        raise InputError(
            f"{path}, line {merged}: a quotation mark here either opens a cell of several lines, or is part of a row.",
            'if it is text, put the cell in quotes and write the mark as "". If not, save the table as CSV.',
        )
    return dialect


def _could_be_rows(cells: list[str], header: _Header) -> bool:
    """Say whether a row of several lines begins and ends with lines that are whole rows themselves."""
    lines = "\t".join(cells).split("\n")
    ends = [line.split("\t") for line in (lines[0], lines[-1])] if len(lines) > 1 else []
    return bool(ends) and all(header.fits(end) and end[0] for end in ends)


@contextlib.contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it would not write back.
            workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with contextlib.closing(workbook):
            yield workbook
    except Exception as error:  # zipfile, the XML parser and openpyxl's own checks raise errors of every type.
        raise InputError(
            f"{path} cannot be read as a workbook: {first_line(error)}", "save it again as .xlsx, with no password."
        ) from None


def _read_sheet_rows(path: Path, sheet: str) -> Iterator[_Row]:
    with _workbook(path) as workbook:
        yield from _sheet_rows(workbook[sheet])


def _sheet_rows(sheet: Any) -> Iterator[_Row]:
    sheet.reset_dimensions()  # Some programs state too few rows, and openpyxl would stop there.
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(cell) for cell in row]
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield line, cells


def _shown(cell: Any) -> str:
    """Write a cell as the spreadsheet shows it, but a date as ISO 8601. An error such as #N/A is empty."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return re.sub("(\r|_x000D_)\n?", "\n", str(value))
    if not (style := _NUMBER_FORMAT.fullmatch(cell.number_format or "")):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    decimals, grouping = len(style["decimals"] or ""), "," if style["grouped"] else ""
    width = len(style["digits"]) + (decimals + 1 if decimals else 0)
    return f"{value * (100 if style['percent'] else 1):0{width}{grouping}.{decimals}f}{style['percent']}"
