"""How much memory is free, so that a request that cannot fit is refused before it is tried."""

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
    """The bytes that this process can still take. On macOS, all the memory that is installed."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[2])
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(0, min([installed, *_linux_headroom(Path("/"))]))


def _linux_headroom(root: Path) -> Iterator[int]:
    """What is left of the machine's memory, of `ulimit -v`, and of each enclosing cgroup's."""
    unknown = contextlib.suppress(OSError, ValueError, KeyError)  # no such limit here
    with unknown:
        yield 1024 * int(_table(root / "proc/meminfo")["MemAvailable:"])
    with unknown:
        limits = (root / "proc/self/limits").read_text().partition("Max address space")[2]
        used = 1024 * int(_table(root / "proc/self/status")["VmSize:"])
        yield int(limits.strip().partition(" ")[0]) - used
    with unknown:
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
                with unknown:
                    limit, used = (int((folder / name).read_text()) for name in files[:2])
                    # Pages that only cache a file count as used, but give way when there is need.
                    stat = _table(folder / "memory.stat")
                    cached = (
                        stat.get(f"{files[2]}{kind}_file", 0) for kind in ("active", "inactive")
                    )
                    yield limit - used + sum(map(int, cached))


def _table(file: Path) -> dict[str, str]:
    rows = (line.split() for line in file.read_text().splitlines())
    return {row[0]: row[1] for row in rows if len(row) > 1}
