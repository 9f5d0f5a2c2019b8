"""Text files, plain or compressed: their lines, and the documents that they hold."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from loadmaster.config.errors import InputError, first_line
from loadmaster.config.job import Job
from loadmaster.data.readers.records import Record

DOCUMENT_CHARACTERS = 4_000_000  # A long novel. The tokenizer needs about a hundred times a text's size.


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".zst": _open_zstd,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def uncompressed(path: Path) -> Path:
    """Drop a compression's extension, so that `suffix` tells the file's type."""
    return path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path


def file_type(path: Path) -> str:
    return uncompressed(path).suffix.lower()


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield each line with its end, which is always \\n. A byte-order mark is dropped."""
    with open_text(path, encoding) as file:
        yield from file


def read_document(path: Path, job: Job) -> Iterator[Record]:
    """Read a file as one text, a huge one as several that join up to it, or with --line-by-line each line as one."""
    if job.line_by_line:
        for number, text in enumerate(read_lines(path, job.encoding), 1):
            if text.strip():
                yield Record(f"{path}, line {number}", {"text": text.rstrip("\n")})
        return
    line, text = 1, ""
    with open_text(path, job.encoding) as file:
        while text := text + file.read(DOCUMENT_CHARACTERS + 1 - len(text)):
            end = _last_break(text) if len(text) > DOCUMENT_CHARACTERS else len(text)
            piece, text = text[:end], text[end:]
            if not piece.isspace():
                yield Record(f"{path}, line {line}", {"text": piece})
            line += piece.count("\n")


def _last_break(text: str) -> int:
    """Find the end of the last paragraph, or failing that of a line or a word."""
    for gap in ("\n\n", "\n", " "):
        if (place := text.rfind(gap, DOCUMENT_CHARACTERS // 2, DOCUMENT_CHARACTERS)) >= 0:
            return place + len(gap)
    return DOCUMENT_CHARACTERS


def unreadable(path: Path, error: BaseException) -> InputError:
    return InputError(f"{path} cannot be read: {first_line(error)}", "check the file.")


@contextlib.contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    try:
        try:
            with _open(path, encoding, "strict") as file:
                yield file
        except UnicodeError as error:
            raise InputError(
                f"{path}{_place_of_bad_bytes(path, encoding)}: this is not {encoding} text ({first_line(error)}).",
                "save the file as UTF-8, or name its encoding, such as --encoding cp1252 or --encoding utf-16.",
            ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise unreadable(path, error) from None


def _open(path: Path, encoding: str, errors: str) -> IO[str]:
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    if decompressor := _DECOMPRESSORS.get(path.suffix.lower()):
        return io.TextIOWrapper(decompressor(path), encoding=encoding, errors=errors)
    return path.open(encoding=encoding, errors=errors)


def _place_of_bad_bytes(path: Path, encoding: str) -> str:
    """Find the line that does not decode. Files are decoded in blocks, so the error itself does not know its line."""
    if encoding != "utf-8":
        return ""
    with _open(path, encoding, "surrogateescape") as file:
        bad = (number for number, line in enumerate(file, 1) if re.search("[\udc80-\udcff]", line))
        return f", line {next(bad, 1)}"
