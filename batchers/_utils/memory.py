"""Measures free memory, so that an allocation that cannot fit raises before it is attempted."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path


def require_memory(needed: int, what: str, remedy: str) -> None:
    """Raise `MemoryError` unless `needed` bytes are free."""
    free = free_memory()
    if needed > free:
        raise MemoryError(f"{what} needs {needed:,} bytes, but {free:,} bytes are free. {remedy}")


def free_memory() -> int:
    """The number of bytes that this process can still allocate. On macOS, all installed memory."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(0, min([installed, *_linux_headroom(Path("/"))]))


def _linux_headroom(root: Path) -> Iterator[int]:
    """Yield the free bytes under each limit: the machine's, `ulimit -v`, and every cgroup's."""
    if_present = contextlib.suppress(
        OSError, ValueError, KeyError
    )  # that limit does not exist here
    with if_present:
        yield 1024 * int(_read_fields(root / "proc/meminfo")["MemAvailable:"])
    with if_present:
        limits = (root / "proc/self/limits").read_text().partition("Max address space")[2]
        used = 1024 * int(_read_fields(root / "proc/self/status")["VmSize:"])
        yield int(limits.strip().partition(" ")[0]) - used
    with if_present:
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers == "":
                files = ("memory.max", "memory.current", "")
            elif controllers == "memory":  # cgroups version 1
                files = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
            else:
                continue
            inner = Path(group.lstrip("/"))
            for level in (inner, *inner.parents):
                folder = root / "sys/fs/cgroup" / controllers / level
                with if_present:
                    limit, used = (int((folder / name).read_text()) for name in files[:2])
                    # The page cache counts as used, but the kernel reclaims it when needed.
                    stat = _read_fields(folder / "memory.stat")
                    cached = (
                        stat.get(f"{files[2]}{kind}_file", 0) for kind in ("active", "inactive")
                    )
                    yield limit - used + sum(map(int, cached))


def _read_fields(file: Path) -> dict[str, str]:
    rows = (line.split() for line in file.read_text().splitlines())
    return {row[0]: row[1] for row in rows if len(row) > 1}
