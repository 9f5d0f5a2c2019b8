"""Reading the text files that a launch names."""

from pathlib import Path

MAX_FILE_BYTES = 2 * 2**20  # Of a shell script, a config or a training script.


class Unreadable(Exception):
    """A file that cannot be read. Its text completes a sentence that starts with the file's name."""


def read_text(path: Path) -> str:
    try:
        if not path.is_file():  # A pipe or a device might never end.
            raise Unreadable("was not found")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Unreadable(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from None
