"""The first cell of a handout for machines that do not have the package, such as Colab's."""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

_CELL = """\
# Installs the course where it is missing, as on Colab. That may take a few minutes.
import importlib.util
import subprocess
import sys

if importlib.util.find_spec("batchers") is None:
    package = {package!r}
    command = [sys.executable, "-m", "pip", "install", package]
    pip = subprocess.run(command, capture_output=True, text=True)
    if pip.returncode:
        raise RuntimeError({advice!r} + pip.stderr)"""


class Installer(NamedTuple):
    code: str
    wheel: Path | None  # a file that must be next to the notebook


def installer(source: str) -> Installer:
    """The cell that installs the package from `source`: a git URL, or a wheel's URL or file.

    Raises:
        ValueError: `source` is none of these.
    """
    url = urlsplit(source)
    if url.scheme in ("http", "https") or url.scheme.startswith("git+"):
        if not url.scheme.startswith("git+") and not url.path.endswith(".whl"):
            source = f"git+{source}"  # a repository's address, as a browser shows it
        advice = "Could not install the course. Show your teacher what pip said:\n"
        return Installer(_CELL.format(package=f"batchers[lessons] @ {source}", advice=advice), None)
    wheel = Path(source).expanduser()
    if wheel.suffix != ".whl" or not wheel.is_file():
        raise ValueError(
            f"{source!r} is neither a URL nor a wheel that exists. Give a repository that students "
            "can read, as git+https://HOST/PATH@TAG, or the file from `pip wheel --no-deps .`"
        )
    advice = f"Could not install the course. Is {wheel.name} beside this notebook? pip said:\n"
    return Installer(_CELL.format(package=f"./{wheel.name}[lessons]", advice=advice), wheel)
