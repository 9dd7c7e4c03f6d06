"""Shared memory backed by an anonymous file, which the system frees when its last user exits.

Named shared memory, as in `multiprocessing.shared_memory`, leaks if its owner is killed, and is
limited by the size of /dev/shm, which is small in containers. An anonymous file has neither
problem.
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
    """A `Memory` shared by all processes that hold its file descriptor. Any of them can grow it."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = _anonymous_file() if fd is None else fd
        self._bytes = np.empty(0, np.uint8)

    def view(self, size: int) -> Array:
        if size > len(self._bytes):
            try:
                current_size = os.fstat(self.fd).st_size
                if size > current_size:
                    _grow(self.fd, current_size, size)
                # `frombuffer` keeps the mapping alive for as long as any view of it exists.
                self._bytes = np.frombuffer(mmap.mmap(self.fd, max(size, current_size)), np.uint8)
            except OSError as error:
                raise MemoryError(
                    f"Could not share {size:,} bytes ({error.strerror}); {_describe_free_space()}. "
                    "Ask for fewer steps at a time, or use fewer workers."
                ) from None
        return self._bytes[:size]

    def close(self) -> None:
        """Release the memory. The mapping is not closed, since views of it may still be in use."""
        self._bytes = np.empty(0, np.uint8)
        os.close(self.fd)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("batchers")
    with tempfile.TemporaryFile() as file:  # macOS, Windows, and some of conda's Pythons
        return os.dup(file.fileno())


def _describe_free_space() -> str:
    if hasattr(os, "memfd_create"):
        return f"{free_memory():,} bytes are free"
    folder = tempfile.gettempdir()
    return (
        f"this Python shares memory through files in {folder}, where "
        f"{shutil.disk_usage(folder).free:,} bytes are free, and TMPDIR can name another folder"
    )


def _grow(fd: int, current_size: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        # If memory is short, this raises now. With `ftruncate`, a later write would get SIGBUS.
        os.posix_fallocate(fd, current_size, size - current_size)
    elif sys.platform != "win32":  # on Windows, mapping a file extends it
        os.ftruncate(fd, size)
