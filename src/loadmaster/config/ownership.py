"""Records of the files that we wrote, which alone may be replaced or deleted.

A record lies beside its files and holds a digest of each, so a file that was edited or swapped since is the user's.
"""

import contextlib
import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from loadmaster.config.errors import InputError, listing
from loadmaster.config.files import load_json

RECORD = ".loadmaster-files.json"
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def sampled_digest(*paths: Path) -> str:
    """Hash small files whole, and samples of large ones. Reading all of a large model would take minutes."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
        digest.update(str(size).encode())
    return digest.hexdigest()


def has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and sampled_digest(path) == digest


def by_name(folder: Path, paths: Iterable[Path]) -> dict[str, Path]:
    return {str(path.relative_to(folder)): path for path in paths}


def files_in(folder: Path) -> dict[str, Path]:
    """List all files under `folder`, by their paths from it."""
    return by_name(folder, filter(Path.is_file, sorted(folder.rglob("*"))))


def write_record(record: Path, files: Mapping[str, Path]) -> None:
    """Record `files`, by the names that they have or will get beside `record`."""
    digests = {name: sampled_digest(path) for name, path in files.items()}
    write_whole(record, json.dumps({"version": 1, "files": digests}, indent=1))


def read_record(record: Path) -> dict[Path, str]:
    """Return each recorded file's digest. A record that is missing or damaged has none."""
    try:
        digests = {Path(name): digest for name, digest in load_json(record)["files"].items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    return {
        record.parent / name: digest for name, digest in digests.items() if not name.root and ".." not in name.parts
    }


def unchanged_files(record: Path) -> list[Path]:
    return [path for path, digest in read_record(record).items() if has_digest(path, digest)]


def are_alike(ours: Path, theirs: Path) -> bool:
    return theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False)


def move(path: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, destination)


def write_through(path: Path, text: str) -> None:
    """Write a file, and wait until it is on the disk."""
    with path.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_whole(path: Path, text: str) -> None:
    """Write a file that appears whole or not at all."""
    partial = path.with_name(f".{path.name}.loadmaster-partial")
    try:
        write_through(partial, text)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def refuse_to_replace(flag: str, folder: Path, paths: Iterable[Path], fix: str | None = None) -> None:
    """Raise if there are any `paths`, which are in the way and not ours."""
    if names := list(by_name(folder, paths)):
        raise InputError(
            f"{flag} {folder} already holds {listing(names, 4)}, which loadmaster did not write or which changed "
            "since. Such files are never replaced.",
            fix or f"give another {flag}, or move what is named out of the way.",
        )
