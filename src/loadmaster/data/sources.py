"""From DATA, which is a file, a folder or a hub data set, to its splits and their records."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loadmaster.data.columns import header_rank
from loadmaster.data.jsonfiles import read_json
from loadmaster.data.records import Record
from loadmaster.data.tables import read_table
from loadmaster.data.textfiles import read_lines
from loadmaster.errors import InputError, first_line, suggestion
from loadmaster.job import Job

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev", "eval"},
    "test": {"test", "testing"},
}
_NOT_DATA = re.compile(r"(readme|licen[cs]e|notice|requirements)\b.*\.txt|dataset_infos?\.json", re.IGNORECASE)
_BYTES_AT_ONCE = 2**24
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+))?")


@dataclass(frozen=True)
class Part:
    """One file, or one split of a data set. Its records share their columns."""

    name: str
    read: Callable[[], Iterable[Record]]
    folder: Path = Path()  # Where the paths in its records start.


def open_splits(data: str, job: Job) -> dict[str, list[Part]]:
    """The parts of each split. A single file is the split `train`."""
    path = Path(data).expanduser()
    if path.is_file():
        return {"train": [_file(path, job)]}
    if (path / "dataset_dict.json").is_file() or (path / "state.json").is_file():
        return _data_set(data, lambda datasets: datasets.load_from_disk(str(path)))
    if path.is_dir():
        return _folder(path, job)
    if (hub_id := _HUB_ID.fullmatch(data)) and _extension(path) not in _READERS:
        return _data_set(data, lambda datasets: datasets.load_dataset(*hub_id.groups()))
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(
        f"{data} does not exist.{suggestion(path.name, neighbours)}",
        "give a data file, a folder of them, or a hub data set as owner/name.",
    )


def _extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _file(path: Path, job: Job) -> Part:
    reader = _READERS.get(_extension(path))
    if reader is None:
        raise InputError(
            f"{path} has the extension {path.suffix!r}, which is not that of a data file.",
            f"save it as one of {', '.join(_READERS)}.",
        )
    return Part(str(path), functools.partial(reader, path, job), path.parent)


def _folder(folder: Path, job: Job) -> dict[str, list[Part]]:
    """Files belong to the split that their path names. Unnamed ones train, unless some are named `train`."""
    splits: dict[str, list[Part]] = {}
    unnamed: list[Part] = []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        hidden = any(part.startswith((".", "__")) for part in relative.parts)
        of_a_run = any(_holds_a_run(folder / parent) for parent in relative.parents[:-1])
        if (
            path.is_file()
            and _extension(path) in _READERS
            and not (hidden or of_a_run or _NOT_DATA.fullmatch(path.name))
        ):
            words = set(re.findall("[a-z]+", str(relative).lower()))
            split = next((name for name, spellings in _SPLIT_WORDS.items() if words & spellings), None)
            (splits.setdefault(split, []) if split else unnamed).append(_file(path, job))
    if unnamed:
        splits["other" if "train" in splits else "train"] = unnamed
    if not splits:
        raise InputError(f"{folder} holds no data files.", f"put files of type {', '.join(_READERS)} in it.")
    return splits


def _holds_a_run(folder: Path) -> bool:
    return (folder / "metrics.jsonl").exists() or (folder / "tokenizer_config.json").exists()


def _data_set(name: str, load: Callable[[Any], Any]) -> dict[str, list[Part]]:
    import datasets  # Slow to import, and plain files do not need it.

    try:
        loaded = load(datasets)
    except Exception as error:  # The hub client, fsspec and each builder raise errors of their own.
        raise InputError(
            f"{name} is not a data file here, and did not load as a data set: {first_line(error)}",
            "check the path or the id. Name a subset as owner/name:subset; for a private one, run `hf auth login`.",
        ) from None
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {
        split: [Part(f"{name} ({split})", functools.partial(_read_split, f"{name} ({split})", rows), Path(name))]
        for split, rows in splits.items()
    }


def _read_split(name: str, rows: Any) -> Iterator[Record]:
    """As Arrow, in which an image or a clip is its file's bytes or path, and is not decoded."""
    return _numbered(name, rows.with_format("arrow").iter(_rows_at_once(rows.data.num_rows, rows.data.nbytes)))


def _rows_at_once(rows: int, size: int) -> int:
    return max(1, min(1024, _BYTES_AT_ONCE * rows // max(size, 1)))


def _numbered(name: str, batches: Iterable[Any]) -> Iterator[Record]:
    rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    return (Record(f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _read_parquet(path: Path, job: Job) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            yield from _numbered(
                str(path), file.iter_batches(_rows_at_once(file.metadata.num_rows, path.stat().st_size))
            )
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {first_line(error)}", "export it again.") from None


def _read_text(path: Path, job: Job) -> Iterator[Record]:
    if job.delimiter or job.source_column or job.target_column:  # Spreadsheets export tables as .txt.
        yield from _read_table(path, job)
        return
    for number, line in enumerate(read_lines(path, job.encoding), 1):
        if line.strip():
            yield Record(f"{path}, line {number}", {"text": line.rstrip("\n")})


def _read_table(path: Path, job: Job) -> Iterator[Record]:
    return read_table(path, job.encoding, job.delimiter, lambda names: header_rank(names, job))


def _read_json(path: Path, job: Job) -> Iterator[Record]:
    return read_json(path, job.encoding)


_READERS: dict[str, Callable[[Path, Job], Iterator[Record]]] = {
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
