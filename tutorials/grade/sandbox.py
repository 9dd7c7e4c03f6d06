"""Runs Python under bubblewrap, which hides the teacher's files, variables and network from it."""

import os
import shutil
import site
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from .errors import InputError
from .installed_paths import import_path

SCRATCH_MEGABYTES = 250

_ISOLATION = (
    "--unshare-all",  # its own network, process ids and shared memory
    "--unshare-user",
    "--disable-userns",  # otherwise the code could mount a tmpfs of any size
    *("--cap-drop", "ALL"),
    *("--hostname", "grader"),
    "--new-session",  # no access to the teacher's terminal
    "--die-with-parent",
)
_REMEDY = (
    "On Linux, install bubblewrap 0.8 or later, with `sudo apt install bubblewrap` or "
    "`conda install -c conda-forge bubblewrap`, and allow it to create user namespaces. "
    "Or give --no-sandbox, which runs the students' code with your rights: do that in a container "
    "or a virtual machine that holds nothing else, or for work that you trust."
)


def unavailable_error(reason: str) -> InputError:
    return InputError(f"The submissions cannot be isolated: {reason}\n{_REMEDY}")


class Sandbox:
    """Starts processes that see the `installed` paths, read-only, and an empty scratch folder.

    The paths in `hidden` are masked even if they lie inside the installation.

    Raises:
        InputError: bubblewrap is missing, or does not work on this machine.
    """

    def __init__(self, installed: Sequence[Path], hidden: Sequence[Path]) -> None:
        if sys.platform != "linux":
            raise unavailable_error("the sandbox needs Linux.")
        program = shutil.which("bwrap") or shutil.which("bwrap", path=Path(sys.prefix, "bin"))
        if program is None:
            raise unavailable_error("bubblewrap's program, bwrap, is not installed.")
        self._program, self._installed = program, installed
        self._hidden = [path.resolve() for path in hidden]
        with self.start(["-c", "pass"]) as process:
            errors = process.communicate()[1]
        if process.returncode:
            raise unavailable_error(errors.strip() or f"{program} failed.")

    def start(
        self, arguments: Sequence[str], shared: Sequence[Path] = (), fds: Sequence[int] = ()
    ) -> subprocess.Popen[str]:
        """Run `python *arguments` in a new sandbox, which can also read the `shared` paths."""
        mounts = _mounts([*self._installed, *shared], self._hidden)
        return subprocess.Popen(
            [self._program, *_ISOLATION, *mounts, "--", sys.executable, *arguments],
            env=_environment(),  # not --clearenv: the sandbox can read bwrap's own environment
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            pass_fds=fds,
        )


def _environment() -> dict[str, str]:
    variables = {
        "HOME": "/tmp",
        "USER": "student",
        "LANG": "C.UTF-8",
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "PYTHONPATH": os.pathsep.join(import_path()),
        "MPLBACKEND": "Agg",
        # Threads that spin while they wait would count as the answer's CPU time.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if site.ENABLE_USER_SITE:
        variables["PYTHONUSERBASE"] = site.getuserbase()
    return variables


def _mounts(visible: Sequence[Path], hidden: Sequence[Path]) -> list[str]:
    """The options that build the sandbox's file system. Each path keeps the name it has outside."""
    options = ["--proc", "/proc", "--dev", "/dev"]
    for scratch in ("/tmp", "/dev/shm"):  # multiprocessing keeps its locks in /dev/shm
        options += ["--size", str(SCRATCH_MEGABYTES * 10**6), "--tmpfs", scratch]
    visible = [path for path in visible if os.path.exists(path)]
    bound: list[Path] = []
    for path in sorted({path.resolve() for path in visible}):
        if not _is_inside(path, bound):
            bound.append(path)
            options += ["--ro-bind", str(path), str(path)]
    for link in sorted({link for path in visible for link in _links(path)}):
        if not _is_inside(link, bound):
            options += ["--symlink", os.readlink(link), str(link)]
    for path in sorted(set(hidden), reverse=True):  # a file before the folder that holds it
        if _is_inside(path, bound) and path.is_dir():
            options += ["--tmpfs", str(path), "--remount-ro", str(path)]
        elif _is_inside(path, bound) and path.exists():
            options += ["--ro-bind", os.devnull, str(path)]
    for folder in ("/", "/dev", "/proc"):  # root needs no capability to write to /proc/sys
        options += ["--remount-ro", folder]
    return [*options, "--dir", "/tmp/scratch", "--chdir", "/tmp/scratch"]


def _links(path: Path) -> Iterator[Path]:
    """The symbolic links that are followed on the way to `path`, such as a venv's `python`."""
    for step in (path, *path.parents):
        if step.is_symlink():
            link = step.parent.resolve() / step.name
            yield link
            yield from _links(link.parent / os.readlink(link))


def _is_inside(path: Path, folders: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, folders))
