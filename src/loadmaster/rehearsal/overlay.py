"""A script's changes to files go to a scratch folder. It sees them in place, and nobody else does."""

import builtins
import contextlib
import errno
import io
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from loadmaster.rehearsal.frames import called_by_user, is_running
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


def _os_error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


class Overlay:
    """A copy-on-write file system in `scratch`, shared by the ranks: changes in `files`, removals in `removed`."""

    def __init__(self, scratch: Path, writable: Iterable[Path], downloads: Path | None = None) -> None:
        """Let `writable` really be written, and `downloads` only by the hub's client."""
        self._downloads = f"{downloads}/"
        self._files, self._removed = str(scratch / "files"), str(scratch / "removed")
        self._writable = tuple(f"{each}/" for each in (scratch, *writable))
        self._in_new_folder = False  # The working folder exists only in the overlay.
        self.created_by_user: set[str] = set()

    def for_reading(self, path: Any) -> Any:
        if (name := self._covered(path)) is None:
            return path
        mine = self._files + name
        return mine if _exists(mine) or self._is_removed(name) else name if self._in_new_folder else path

    def for_writing(self, path: Any, keeps_content: bool = False) -> Any:
        if (name := self._covered(path)) is None:
            return path
        mine, parent = self._files + name, os.path.dirname(name)
        if not os.path.isdir(parent):
            raise _os_error(errno.ENOENT, path)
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
        extended = ("listxattr", "getxattr") if hasattr(os, "getxattr") else ()  # Only Linux has them.
        for name in ("stat", "lstat", "access", "readlink", "statvfs", *extended):
            patches.wrap(os, name, lambda real, path, *args, **options: real(self.for_reading(path), *args, **options))
        for name in ("chmod", "utime", "truncate"):
            patches.wrap(os, name, lambda real, path, *args, **options: real(self._own(path), *args, **options))
        for name in ("remove", "unlink", "rmdir"):
            patches.wrap(os, name, self._remove)
        for name in ("rename", "replace"):
            patches.wrap(os, name, self._move)
        patches.wrap(os, "mkdir", self._make_folder)
        patches.wrap(os, "symlink", self._symlink)
        patches.wrap(os, "chdir", self._change_folder)
        patches.wrap(os, "getcwd", lambda real: real().removeprefix(self._files))
        patches.wrap(os, "link", lambda real, to, path, **_: shutil.copyfile(to, path))
        patches.wrap(os, "listdir", self._list)
        patches.wrap(os, "scandir", self._scan)
        patches.wrap_everywhere(shutil, "rmtree", self._remove_tree)

    def _covered(self, path: Any) -> str | None:
        """Return the absolute name, unless the path may really be written."""
        if path is None or isinstance(path, int):
            return None
        name = os.path.abspath(os.fsdecode(path))
        inside = f"{name}/".startswith
        if inside(self._writable) and (inside(self._writable[0]) or not inside("/dev/shm/")):  # People save there too.
            return None
        return None if inside(self._downloads) and is_running("huggingface_hub.file_download") else name

    def _is_removed(self, name: str) -> bool:
        if not _exists(self._removed):
            return False
        return any(_exists(self._mark(str(each))) for each in (name, *Path(name).parents))

    def _mark(self, name: str) -> str:
        return f"{self._removed}{name}/.removed"

    def _make_folders(self, path: str) -> None:
        if not _exists(path):
            self._make_folders(os.path.dirname(path))
            with contextlib.suppress(FileExistsError):  # Another rank was first.
                _mkdir(path)

    def _own(self, path: Any) -> Any:
        """Return the scratch copy of something that exists."""
        if not isinstance(path, int):
            os.lstat(path)
        mine = self.for_writing(path, keeps_content=True)
        if os.path.isdir(path) and mine is not path:
            self._make_folders(mine)
        return mine

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if not set(mode) & set("wax+") or options.get("opener"):  # An opener comes back through os.open.
            return real(file if options.get("opener") else self.for_reading(file), mode, *args, **options)
        if (name := self._covered(file)) is not None:
            if os.path.isdir(name):
                raise _os_error(errno.EISDIR, file)
            if not _exists(name) and called_by_user():
                self.created_by_user.add(name)
        return real(self.for_writing(file, keeps_content="w" not in mode), mode, *args, **options)

    def _open_descriptor(self, real: Any, path: Any, flags: int, *args: Any, **options: Any) -> int:
        if options.get("dir_fd") is None:
            writing = flags & _WRITING
            path = self.for_writing(path, keeps_content=not flags & os.O_TRUNC) if writing else self.for_reading(path)
        return real(path, flags, *args, **options)

    def _symlink(self, real: Any, target: Any, path: Any, *args: Any, **options: Any) -> None:
        target = os.path.join(os.path.dirname(os.path.abspath(path)), target)
        real(os.path.abspath(self.for_reading(target)), self.for_writing(path), *args, **options)

    def _change_folder(self, real: Any, path: Any) -> None:
        name = self._covered(path)
        new = name is not None and not _exists(name)
        real(self.for_reading(path) if new else name or path)
        self._in_new_folder = new

    def _make_folder(self, real: Any, path: Any, *args: Any, **options: Any) -> None:
        if os.path.lexists(path):
            raise _os_error(errno.EEXIST, path)
        real(self.for_writing(path), *args, **options)

    def _remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        if dir_fd is not None or (name := self._covered(path)) is None:
            return real(path, dir_fd=dir_fd)
        is_folder = stat.S_ISDIR(os.lstat(name).st_mode)
        if is_folder != (real.__name__ == "rmdir"):
            raise _os_error(errno.EISDIR if is_folder else errno.ENOTDIR, path)
        if is_folder and os.listdir(name):
            raise _os_error(errno.ENOTEMPTY, path)
        if _exists(self._files + name):
            real(self._files + name)
        return self._hide(name)

    def _remove_tree(self, real: Any, path: Any, ignore_errors: bool = False, *args: Any, **options: Any) -> None:
        if (name := self._covered(path)) is None:
            return real(path, ignore_errors, *args, **options)
        if not os.path.isdir(name):
            if ignore_errors:
                return None
            raise _os_error(errno.ENOTDIR if os.path.lexists(name) else errno.ENOENT, path)
        real(self._files + name, ignore_errors=True)
        return self._hide(name)

    def _hide(self, name: str) -> None:
        if _exists(name):
            self._make_folders(self._removed + name)
            _open(self._mark(name), "w").close()

    def _move(self, real: Any, origin: Any, destination: Any, **options: Any) -> None:
        name, target = self._covered(origin), self._covered(destination)
        os.lstat(origin)
        if name and name == target:
            return
        if target and os.path.lexists(target):  # What is only really there does not stand in the scratch copy's way.
            if os.path.isdir(target) != os.path.isdir(origin):
                raise _os_error(errno.EISDIR if os.path.isdir(target) else errno.ENOTDIR, destination)
            if os.path.isdir(target) and os.listdir(target):
                raise _os_error(errno.ENOTEMPTY, destination)
        if name and _exists(name) and not self._is_removed(name):
            self._copy_in(name)
        real(self._files + name if name else origin, self.for_writing(destination), **options)
        for each in filter(None, (name, target)):
            self._hide(each)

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
            return real(name if self._in_new_folder else path)
        if not os.path.isdir(name):
            return real(self.for_reading(name))
        there = _exists(name) and not self._is_removed(name)
        theirs = [each for each in real(name) if not self._is_removed(f"{name}/{each}")] if there else []
        return list(dict.fromkeys(theirs + (real(self._files + name) if _exists(self._files + name) else [])))

    def _scan(self, real: Any, path: Any = None) -> Any:
        name = self._covered("." if path is None else path)
        if name is None or not (_exists(self._files + name) or _exists(self._removed + name) or self._is_removed(name)):
            return real(path)
        return _ScandirIterator([_DirEntry(os.fspath(path or "."), each) for each in os.listdir(name)])


class _DirEntry:
    """An `os.DirEntry`, whose methods look through the overlay."""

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


class _ScandirIterator(Iterator[_DirEntry], contextlib.AbstractContextManager[Any]):
    def __init__(self, entries: list[_DirEntry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def close(self, *_: Any) -> None:
        return None

    __exit__ = close
