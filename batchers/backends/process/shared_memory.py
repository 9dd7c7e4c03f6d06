"""Memory shared through a file without a name, which the system frees with its last user.

So nothing is left behind however the processes end, and a small /dev/shm does not matter.
"""

import mmap
import os
import shutil
import sys
import tempfile

import numpy as np

from ..._utils.memory import free_memory
from ...data.arrays import Array


class SharedMemory:
    """`Memory` for every process that holds its file descriptor. Any of them can make it grow."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = _nameless_file() if fd is None else fd
        self._bytes = np.empty(0, np.uint8)

    def view(self, size: int) -> Array:
        if size > len(self._bytes):
            try:
                present = os.fstat(self.fd).st_size
                if size > present:
                    _grow(self.fd, present, size)
                # `frombuffer` keeps the mapping alive for as long as any view of it exists.
                self._bytes = np.frombuffer(mmap.mmap(self.fd, max(size, present)), np.uint8)
            except OSError as error:
                raise MemoryError(
                    f"Could not share {size:,} bytes ({error.strerror}); {_room()}. Ask for fewer "
                    "steps at a time, or use fewer workers."
                ) from None
        return self._bytes[:size]

    def close(self) -> None:
        """Let go of the memory. Closing the mapping itself would crash any view still in use."""
        self._bytes = np.empty(0, np.uint8)
        os.close(self.fd)


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("batchers")
    with tempfile.TemporaryFile() as file:  # macOS, Windows, and some of conda's Pythons
        return os.dup(file.fileno())


def _room() -> str:
    if hasattr(os, "memfd_create"):
        return f"{free_memory():,} bytes are free"
    folder = tempfile.gettempdir()
    return (
        f"this Python shares memory through files in {folder}, where "
        f"{shutil.disk_usage(folder).free:,} bytes are free, and TMPDIR can name another folder"
    )


def _grow(fd: int, present: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, present, size - present)  # fails now, not with SIGBUS on a write
    elif sys.platform != "win32":  # on Windows, mapping a file extends it
        os.ftruncate(fd, size)
