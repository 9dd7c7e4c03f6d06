"""Lists the files that Python and the installed packages need, and none of the user's files."""

import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

_LIBRARIES = ("lib", "lib32", "lib64")
_SYSTEM = (
    *(f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in ("bin", *_LIBRARIES)),
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/nix/store",
    "/sys/devices/system/cpu",  # torch reads the processor's features here
    "/usr/share/zoneinfo",
)


def installed_paths() -> list[Path]:
    """The system's programs and libraries, the interpreter, and the packages.

    Only the library folders of a virtual environment are listed, because `python -m venv .` can
    create one in a folder that holds other files. From a checkout or a PYTHONPATH entry, only the
    packages that are in use are listed.
    """
    paths = [*map(Path, _SYSTEM), Path(sys.executable), Path(sysconfig.get_path("stdlib"))]
    for prefix in {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}:
        paths += [Path(prefix, name) for name in ("pyvenv.cfg", *_LIBRARIES)]
    paths += filter(_is_site_packages, map(Path, import_path()))
    return [*paths, *module_paths([*sys.modules, "batchers.agents"])]


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]


def module_paths(names: Iterable[str]) -> Iterator[Path]:
    """The folders or files of these modules' packages."""
    packages = set()
    for name in names:
        top, *below = name.split(".")
        packages.add(top)
        if top == "batchers" and below:  # in a checkout, agents/ and tutorials/ are outside it
            packages.add(f"{top}.{below[0]}")
    for name in packages - {"__main__", "__mp_main__"}:
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:  # a module that was made in memory
            continue
        if spec is None:
            continue
        if spec.has_location and spec.origin:
            # A package's `__path__` may hold more than its folder: ours includes the checkout.
            file = Path(spec.origin).absolute()
            yield file if spec.submodule_search_locations is None else file.parent
        else:
            yield from (Path(folder).absolute() for folder in spec.submodule_search_locations or ())


def _is_site_packages(folder: Path) -> bool:
    """Whether pip installs here, as in a user's site-packages or after `pip install --target`."""
    contains_user_files = any(
        user_folder.resolve().is_relative_to(folder.resolve())
        for user_folder in (Path(os.path.expanduser("~")), Path.cwd())
    )
    return not contains_user_files and any(folder.glob("*.dist-info"))
