"""Finds log files, and appends to them in a folder that may be renamed during the run."""

import contextlib
import os
import sys
import weakref
from collections import deque
from pathlib import Path

from .._utils.interrupts import uninterrupted


def find_files(folder: Path, name: str) -> list[Path]:
    """The files called `name` in or below `folder`, in sorted order. Symbolic links are followed.

    Each directory is visited once, by a path without a link if there is one. A link to a directory
    that contains the link is a loop, and is not followed.
    """
    found, visited, roots = [], set(), deque([folder])
    while roots:
        for directory, children, files in os.walk(roots.popleft()):
            path, real = Path(directory), Path(directory).resolve()
            if real in visited:
                children.clear()
                continue
            visited.add(real)
            if name in files:
                found.append(path / name)
            children.sort()
            links = (path / child for child in children if (path / child).is_symlink())
            roots.extend(link for link in links if not real.is_relative_to(link.resolve()))
    return sorted(found)


class Folder:
    """Tracks a directory by its inode, so that a new directory with its name is never used."""

    def __init__(self, path: Path) -> None:
        self._paths, self._identity = [path, path.resolve()], path.stat()
        if sys.platform == "linux":  # /proc gives the current path of an open directory
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor).atexit = False
            self._paths.append(Path(f"/proc/self/fd/{descriptor}"))

    def path(self) -> Path:
        """The directory's current path. Raises if it can no longer be found."""
        for name in self._paths:
            with contextlib.suppress(OSError):
                path = name if name is self._paths[0] else name.resolve()
                if os.path.samestat(path.stat(), self._identity):
                    return path
        raise FileNotFoundError(
            f"{self._paths[0]} was moved or deleted while it was being written to. If it was "
            "moved, its contents are intact, and the run can be resumed from the new location."
        )


class Appender:
    """Appends whole records to a file. A failed write is rolled back, and retried next time."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name
        self.pending = bytearray()

    def write(self) -> None:
        """Append the `pending` bytes to the file."""
        if not self.pending:
            return
        path = self._folder.path() / self._name
        with uninterrupted(), path.open("a+b", buffering=0) as file:
            size, done, data = file.seek(0, os.SEEK_END), 0, bytes(self.pending)
            if size and path.suffix == ".csv":  # a spreadsheet may have dropped the last newline
                file.seek(size - 1)
                data = data if file.read(1) in b"\r\n" else b"\n" + data
            try:
                while done < len(data):
                    done += file.write(data[done:])
            except OSError as error:
                file.truncate(size)
                raise OSError(
                    error.errno,
                    f"Could not add to {path}: {error.strerror}. Its earlier rows are intact. "
                    "Free some space; update_csv() then writes the rows that are waiting.",
                ) from None
            self.pending.clear()
