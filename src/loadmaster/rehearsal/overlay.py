"""A script's changes to files go to a scratch folder. It sees them in place, and nobody else does."""

import builtins
import errno
import io
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loadmaster.rehearsal.frames import called_by_user
from loadmaster.rehearsal.patching import Patches

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# The true functions, since this module runs while they are replaced.
_lstat, _mkdir, _open = os.lstat, os.mkdir, io.open


def _exists(path: str) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


class Overlay:
    """`scratch` mirrors changed paths under `files`, and marks removed ones under `removed`. Ranks share it."""

    def __init__(self, scratch: Path, writable: Iterable[Path]) -> None:
        self._files, self._removed = str(scratch / "files"), str(scratch / "removed")
        self._writable = tuple(f"{each}/" for each in (scratch, *writable))
        self.created_by_user: set[str] = set()

    def for_reading(self, path: Any) -> Any:
        if (name := self._covered(path)) is None:
            return path
        mine = self._files + name
        return mine if _exists(mine) or self._is_removed(name) else path

    def for_writing(self, path: Any, keeps_content: bool = False) -> Any:
        if (name := self._covered(path)) is None:
            return path
        mine, parent = self._files + name, os.path.dirname(name)
        if not os.path.isdir(parent):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        self._make_folders(self._files + parent)
        if keeps_content and os.path.isfile(name) and not _exists(mine):
            with _open(name, "rb") as old, _open(mine, "wb") as new:
                shutil.copyfileobj(old, new)
        return mine

    def mirror_of(self, name: str) -> Path:
        return Path(self._files + name)

    def apply(self, patches: Patches) -> None:
        patches.wrap_everywhere(builtins, "open", self._open)
        patches.wrap(os, "open", self._open_descriptor)
        for name in ("stat", "lstat", "access", "readlink"):
            patches.wrap(os, name, lambda real, path, *args, **options: real(self.for_reading(path), *args, **options))
        for name in ("chmod", "utime", "truncate"):
            patches.wrap(os, name, lambda real, path, *args, **options: real(self._own(path), *args, **options))
        for name in ("remove", "unlink", "rmdir"):
            patches.wrap(os, name, self._remove)
        for name in ("rename", "replace"):
            patches.wrap(os, name, self._move)
        patches.wrap(os, "mkdir", self._make_folder)
        patches.wrap(
            os, "symlink", lambda real, to, path, *args: real(self.for_reading(to), self.for_writing(path), *args)
        )
        patches.wrap(os, "link", lambda real, to, path, **_: shutil.copyfile(to, path))
        patches.wrap(os, "listdir", self._list)
        patches.wrap(os, "scandir", self._scan)
        patches.wrap_everywhere(shutil, "rmtree", self._remove_tree)
        for name in ("listxattr", "getxattr"):
            if hasattr(os, name):
                patches.wrap(
                    os, name, lambda real, path, *args, **options: real(self.for_reading(path), *args, **options)
                )

    def _covered(self, path: Any) -> str | None:
        """The absolute name, unless the path may really be written."""
        if path is None or isinstance(path, int):
            return None
        name = os.path.abspath(os.fsdecode(path))
        return None if f"{name}/".startswith(self._writable) else name

    def _is_removed(self, name: str) -> bool:
        if not _exists(self._removed):
            return False
        return any(_exists(self._mark(str(each))) for each in (name, *Path(name).parents))

    def _mark(self, name: str) -> str:
        return f"{self._removed}{name}/.removed"

    def _make_folders(self, path: str) -> None:
        if not _exists(path):
            self._make_folders(os.path.dirname(path))
            try:
                _mkdir(path)
            except FileExistsError:  # Another rank was first.
                return

    def _own(self, path: Any) -> Any:
        """The scratch copy of something that exists."""
        if not isinstance(path, int):
            os.lstat(path)
        mine = self.for_writing(path, keeps_content=True)
        if os.path.isdir(path) and mine is not path:
            self._make_folders(mine)
        return mine

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if not set(mode) & set("wax+") or options.get("opener"):  # An opener comes back through os.open.
            return real(file if options.get("opener") else self.for_reading(file), mode, *args, **options)
        name = self._covered(file)
        if name and not _exists(name) and called_by_user():
            self.created_by_user.add(name)
        return real(self.for_writing(file, keeps_content="w" not in mode), mode, *args, **options)

    def _open_descriptor(self, real: Any, path: Any, flags: int, *args: Any, **options: Any) -> int:
        if options.get("dir_fd") is None:
            writing = flags & _WRITING
            path = self.for_writing(path, keeps_content=not flags & os.O_TRUNC) if writing else self.for_reading(path)
        return real(path, flags, *args, **options)

    def _make_folder(self, real: Any, path: Any, *args: Any, **options: Any) -> None:
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        real(self.for_writing(path), *args, **options)

    def _remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if dir_fd is not None or (name := self._covered(path)) is None:
            return real(path, dir_fd=dir_fd)
        if os.path.isdir(name) and not os.path.islink(name) and os.listdir(name):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), os.fspath(path))
        os.lstat(name)
        if _exists(self._files + name):
            real(self._files + name)
        return self._hide(name)

    def _remove_tree(self, real: Any, path: Any, ignore_errors: bool = False, *args: Any, **options: Any) -> None:
        if (name := self._covered(path)) is None:
            return real(path, ignore_errors, *args, **options)
        if not ignore_errors:
            os.lstat(name)
        real(self._files + name, ignore_errors=True)
        return self._hide(name)

    def _hide(self, name: str) -> None:
        if _exists(name):
            self._make_folders(self._removed + name)
            _open(self._mark(name), "w").close()

    def _move(self, real: Any, origin: Any, destination: Any, **options: Any) -> None:
        name = self._covered(origin)
        if name and _exists(name) and not self._is_removed(name):
            self._copy_in(name)
            self._hide(name)
        real(self._files + name if name else origin, self.for_writing(destination), **options)

    def _copy_in(self, name: str) -> None:
        mine = self._files + name
        if os.path.isdir(name):
            self._make_folders(mine)
            for entry in os.listdir(name):
                if _exists(f"{name}/{entry}"):
                    self._copy_in(f"{name}/{entry}")
        elif not _exists(mine):
            self.for_writing(name, keeps_content=True)

    def _list(self, real: Any, path: Any = None) -> list[Any]:
        name = self._covered("." if path is None else path)
        if name is None or not (_exists(self._files + name) or _exists(self._removed)):
            return real(path)
        if not os.path.isdir(name):
            return real(self.for_reading(name))
        theirs = [each for each in real(name) if not self._is_removed(f"{name}/{each}")] if _exists(name) else []
        return list(dict.fromkeys(theirs + (real(self._files + name) if _exists(self._files + name) else [])))

    def _scan(self, real: Any, path: Any = None) -> Any:
        name = self._covered("." if path is None else path)
        if name is None or not (_exists(self._files + name) or _exists(self._removed + name) or self._is_removed(name)):
            return real(path)
        return _Entries([_Entry(os.fspath(path or "."), each) for each in os.listdir(name)])


class _Entry:
    """An `os.DirEntry`, whose questions come back through the overlay."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())


class _Entries:
    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def close(self, *_: Any) -> None:
        return None

    __exit__ = close
