"""The single files that a command writes on request: pages, and reports as JSON."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from loadmaster.config.errors import InputError
from loadmaster.config.ownership import write_whole

_MAX_REPORT_BYTES = 2**26


@dataclass(frozen=True)
class ReportFile:
    """A file that may replace only an earlier report, which `is_ours` knows by its text."""

    flag: str
    path: Path
    is_ours: Callable[[str], bool]

    def check(self) -> None:
        try:
            if self.path.is_dir():
                raise InputError(f"{self.flag} {self.path} is a folder.", "give the path of a file.")
            size = self.path.stat().st_size if self.path.is_file() else 0
            if size and not (size < _MAX_REPORT_BYTES and self.is_ours(self.path.read_text("utf-8", "replace"))):
                raise InputError(
                    f"{self.flag} {self.path} would replace a file that loadmaster did not write or that was edited.",
                    "give another path, or move that file.",
                )
        except OSError as error:
            raise self._unwritable(error) from None

    def write(self, text: str) -> None:
        self.check()  # Again, since the work may have made the file.
        try:
            if self.path.exists() and not self.path.is_file():  # A pipe or a terminal.
                self.path.write_text(text, encoding="utf-8")
            else:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(self.path.resolve(), text)
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(f"{self.flag} {self.path} cannot be written: {error.strerror}.", "give another path.")
