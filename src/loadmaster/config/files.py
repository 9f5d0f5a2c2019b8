"""Small files: YAML and JSON within limits, dataclasses as JSON, checksums, and the cache folder."""

import functools
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

MAX_DEPTH = 64
MAX_YAML_VALUES = 50_000  # With each alias counted as all that it stands for.
MAX_JSON_BYTES = 2**26  # The index of a mixture with a trillion weights has 13 MB.


class LimitError(ValueError):
    """A file that is over a limit. Its text completes a sentence that starts with the file's name."""


def parse_yaml(content: str | bytes) -> tuple[Any, Any]:
    """Return the document, in which all values are text, and its syntax tree. Raises `LimitError` or `YAMLError`."""
    import yaml

    # The count before each open collection, and the size of each anchored value.
    count, opened, sizes = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    for event in yaml.parse(content, Loader=yaml.BaseLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.NodeEvent):
            count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise _too_deep()
        if count > MAX_YAML_VALUES:
            raise LimitError(f"has more than the limit of {MAX_YAML_VALUES:,} values, with its aliases written out")
    loader = yaml.BaseLoader(content)
    tree = loader.get_single_node()
    document = tree and loader.construct_document(tree)
    _check_depth(document)  # Aliases nest too.
    return document, tree


def load_json(path: Path) -> Any:
    """Read a JSON file. Raises `LimitError`, another `ValueError` or `OSError`."""
    with path.open("rb") as file:
        content = file.read(MAX_JSON_BYTES + 1)
    if len(content) > MAX_JSON_BYTES:
        raise LimitError(f"is larger than the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        document = json.loads(content)
    except RecursionError:
        raise _too_deep() from None
    _check_depth(document)
    return document


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        level = [inner for each in level for inner in _values(each)]
    if level:
        raise _too_deep()


def _values(value: Any) -> Iterator[Any]:
    return iter(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())


def _too_deep() -> LimitError:
    return LimitError(f"is nested deeper than the limit of {MAX_DEPTH} levels")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "loadmaster")


_READ_BYTES = 2**22

Checksum = tuple[int, int]  # A file's size and its CRC-32.


def checksum_of(path: Path) -> Checksum:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            crc = zlib.crc32(block, crc)
        return file.tell(), crc


def from_json[T](kind: type[T], value: Any) -> T:
    """Build a dataclass, with all that is nested in it, from parsed JSON. Raises `ValueError` on another shape."""
    import pydantic

    try:
        return _adapter(kind).validate_python(value)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


@functools.cache
def _adapter(kind: type) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


def write_dataclass(path: Path, value: Any) -> None:
    """Write a dataclass for another process to read, whole or not at all."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(asdict(value)))
    partial.replace(path)


def read_dataclass[T](kind: type[T], path: Path) -> T:
    return from_json(kind, json.loads(path.read_bytes()))


def room_for(out: str | os.PathLike[str], replaced_bytes: int = 0) -> int | None:
    """Measure the disk that `out` is on, or will be on once it exists. None if its file system does not say."""
    folder = Path(out).expanduser().absolute()
    usage = shutil.disk_usage(next(each for each in (folder, *folder.parents) if os.path.exists(each)))  # noqa: PTH110
    return usage.free + replaced_bytes if usage.total else None
