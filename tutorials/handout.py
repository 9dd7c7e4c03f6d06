"""Copies the lessons out of the package, with or without their solutions."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from .install_cell import Installer

Outcome = Literal["copied", "unchanged", "kept"]

COURSE = Path(__file__).parent
ANSWER = "**Answer.**"  # begins the cell that answers a lesson's "Try it" questions
_MARKER = re.compile(r"(?P<indent>\s*)#+\s*(?P<edge>BEGIN|END) SOLUTION\s*")
_BLANK = 'raise NotImplementedError("Replace this line with your answer.")\n'


def lessons() -> list[Path]:
    """The notebooks in the order of the course, with the assignments last.

    The assignments have no solutions here. Those are in the repository's `teacher/` folder.
    """
    patterns = [
        "intro_*.ipynb",
        "foundations/[A-Z]_*.ipynb",
        "[0-9][0-9]_*.ipynb",
        "assignments/H[0-9]_*.ipynb",
        "assignments/F_*.ipynb",
    ]
    return [path for pattern in patterns for path in sorted(COURSE.glob(pattern))]


def number_of(lesson: Path) -> str:
    """The prefix of a lesson's file name and of its exercises' names: "A", "04" or "H1"."""
    return lesson.name.partition("_")[0]


def copy_course(
    folder: Path, *, exercises: bool = False, install: Installer | None = None
) -> dict[str, Outcome]:
    """Copy the index, the glossary and the lessons to `folder`, and return each file's outcome.

    Nothing is ever overwritten, because a file that differs from the course's is somebody's work.
    """
    files = {Path(name): (COURSE / name).read_bytes() for name in ("README.md", "GLOSSARY.md")}
    for lesson in lessons():
        name, notebook = lesson.relative_to(COURSE), json.loads(lesson.read_bytes())
        if exercises:
            notebook["cells"] = [unsolved(cell) for cell in notebook["cells"]]
        if install:
            cell = {"cell_type": "code", "id": "install", "metadata": {}, "source": install.code}
            notebook["cells"].insert(0, unsolved(cell))
            if install.wheel:
                files[name.with_name(install.wheel.name)] = install.wheel.read_bytes()
        files[name] = as_bytes(notebook)
    return {name.as_posix(): _write_new(folder / name, content) for name, content in files.items()}


def without_solutions(source: str) -> str:
    """The code of a cell, with a `raise NotImplementedError` for each solution block."""
    kept, inside = [], False
    for line in source.splitlines(keepends=True):
        marker = _MARKER.fullmatch(line)
        if marker is None:
            if not inside:
                kept.append(line)
        elif inside == (marker["edge"] == "BEGIN"):
            raise ValueError(f"{line.strip()!r} is unmatched. Pair the markers in:\n{source}")
        else:
            inside = not inside
            if inside:
                kept.append(marker["indent"] + _BLANK)
    if inside:
        raise ValueError(f"A solution has no END SOLUTION. Add one in:\n{source}")
    return "".join(kept).rstrip("\n")


def as_bytes(notebook: dict[str, Any]) -> bytes:
    """A notebook's file, laid out as Jupyter saves it."""
    return (json.dumps(notebook, indent=1, ensure_ascii=False) + "\n").encode()


def unsolved(cell: dict[str, Any]) -> dict[str, Any]:
    """A cell as a student gets it, without its solution, answer or outputs."""
    source = "".join(cell["source"])
    if cell["cell_type"] == "code":
        lines = without_solutions(source).splitlines(keepends=True)
        return cell | {"source": lines, "outputs": [], "execution_count": None}
    if source.startswith(ANSWER):
        return cell | {"source": [f"{ANSWER} Double-click here, and write yours."]}
    return cell


def _write_new(path: Path, content: bytes) -> Outcome:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        file = path.open("xb")
    except FileExistsError:
        return "unchanged" if path.is_file() and path.read_bytes() == content else "kept"
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()  # later runs would mistake a partial file for a student's work
        raise
    return "copied"
