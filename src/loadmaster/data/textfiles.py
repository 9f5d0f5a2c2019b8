"""The lines of a text file."""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from loadmaster.errors import InputError, first_line


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each line with its end, which is always \\n. A byte-order mark is dropped."""
    try:
        with _open(path, encoding, "strict") as file:
            yield from file
    except UnicodeError as error:
        raise InputError(
            f"{path}{_place_of_bad_bytes(path, encoding)}: this is not {encoding} text ({first_line(error)}).",
            "save the file as UTF-8, or name its encoding, such as --encoding cp1252 or --encoding utf-16.",
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}", "check the file.") from None


def _open(path: Path, encoding: str, errors: str) -> IO[str]:
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding=encoding, errors=errors)
    return path.open(encoding=encoding, errors=errors)


def _place_of_bad_bytes(path: Path, encoding: str) -> str:
    """Files are decoded in blocks, so the error itself does not know its line."""
    if encoding != "utf-8":
        return ""
    with _open(path, encoding, "surrogateescape") as file:
        bad = (number for number, line in enumerate(file, 1) if re.search("[\udc80-\udcff]", line))
        return f", line {next(bad, 1)}"
