"""Records from Parquet files and from data sets, which both come as Arrow."""

import datetime
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from loadmaster.config.errors import InputError, first_line
from loadmaster.data.readers.jsonfiles import parse_cell
from loadmaster.data.readers.records import MAX_DEPTH, Record, column_key, too_deep

_BYTES_AT_ONCE = 2**24
_KEPT_IF_NULL = frozenset({"content", "value", "bytes"})  # By these, a turn or an embedded file is known.

_Decode = Callable[[str, Any], Any]  # From a record's place and a value that is not null.


def read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = file.iter_batches(_rows_at_once(file.metadata.num_rows, path.stat().st_size))
            yield from _records(str(path), file.schema_arrow, batches, file.read)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {first_line(error)}", "export it again.") from None


def read_data_set(name: str, rows: Any) -> Iterator[Record]:
    """Read it as Arrow, in which an image or a clip is its file's bytes or path, and is not decoded."""
    batches = rows.with_format("arrow").iter(_rows_at_once(rows.data.num_rows, rows.data.nbytes))
    return _records(name, rows.features.arrow_schema, batches, rows.data.table.select)


def digest_data_set(rows: Any) -> str:
    """Hash its content. The fingerprint of datasets hashes a `map`'s code, whatever that returned."""
    digest = hashlib.sha256(rows.features.arrow_schema.serialize())
    for batch in rows.data.to_batches():
        digest.update(batch.serialize())
    return digest.hexdigest()


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(1024, _BYTES_AT_ONCE * rows // max(size, 1)))


def _records(name: str, schema: Any, batches: Iterable[Any], select: Callable[[list[str]], Any]) -> Iterator[Record]:
    decoders = {
        field.name: decode
        for field in schema
        if column_key(field.name) != "translation" and (decode := _decoder(name, field.type, 0))
    }
    decoders |= {column: _class_name(names) for column, names in _class_labels(schema).items()}
    decoders |= dict.fromkeys(_integers_with_gaps(schema, select), lambda where, value: int(value))
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        for column, decode in decoders.items():
            if row[column] is not None:
                row[column] = decode(where, row[column])
        yield Record(where, row)


def _integers_with_gaps(schema: Any, select: Callable[[list[str]], Any]) -> Iterator[str]:
    """Find the columns of whole numbers that pandas made floats, so as to hold a missing value."""
    import pyarrow

    for name in (field.name for field in schema if pyarrow.types.is_float64(field.type)):
        if (column := select([name]).column(0)).null_count:
            numbers = column.drop_null().to_numpy()
            if ((numbers == numbers.round()) & (abs(numbers) <= 2**53)).all():
                yield name


def _class_labels(schema: Any) -> dict[str, list[str]]:
    """Find the names of each `ClassLabel` column, which datasets keeps in the schema's metadata."""
    import pyarrow

    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    numbered = {field.name for field in schema if pyarrow.types.is_integer(field.type)}  # Metadata outlives edits.
    return {
        column: feature["names"]
        for column, feature in features.items()
        if column in numbered and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _class_name(names: list[str]) -> _Decode:
    def decode(where: str, number: int) -> str | None:
        if number >= len(names):
            raise InputError(
                f"{where}: the class is {number}, but its column names only {len(names)} classes.", "export it again."
            )
        return names[number] if number >= 0 else None  # -1 stands for no label.

    return decode


def _decoder(name: str, kind: Any, depth: int) -> _Decode | None:
    """Make what restores a value of this type as it was before Arrow, or None if it needs nothing."""
    import pyarrow

    if depth >= MAX_DEPTH:
        raise too_deep(name)
    if isinstance(kind, pyarrow.JsonType):
        return _json
    if depth and pyarrow.types.is_temporal(kind):  # Arrow's JSON reader makes these of text that looks like a date.
        return _date
    if pyarrow.types.is_struct(kind):
        # A struct has the keys of every row, so one tool's arguments would gain those of all the others.
        fields = {field.name: _decoder(name, field.type, depth + 1) or _same for field in kind}
        kept = _KEPT_IF_NULL if depth <= 1 else frozenset()
        return lambda where, value: {
            key: item if item is None else fields[key](where, item)
            for key, item in value.items()
            if item is not None or key in kept
        }
    if pyarrow.types.is_map(kind):
        entry = _decoder(name, kind.item_type, depth + 1) or _same
        return lambda where, value: {key: item if item is None else entry(where, item) for key, item in value}
    if (
        pyarrow.types.is_nested(kind)
        and kind.num_fields == 1
        and (inner := _decoder(name, kind.field(0).type, depth + 1))
    ):
        return lambda where, value: [item if item is None else inner(where, item) for item in value]
    return None


def _same(where: str, value: Any) -> Any:
    return value


def _json(where: str, text: str) -> Any:
    try:
        return parse_cell(where, text)
    except ValueError as error:
        raise InputError(f"{where}: a JSON column is not valid JSON: {first_line(error)}", "export it again.") from None


def _date(where: str, value: Any) -> str:
    return value.isoformat().removesuffix("T00:00:00") if isinstance(value, datetime.date) else str(value)
