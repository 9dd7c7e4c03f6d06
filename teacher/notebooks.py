"""The solved assignments, and the copies without solutions that the package ships."""

import json
from pathlib import Path

from batchers.tutorials.handout import as_bytes, unsolved

ASSIGNMENTS = Path(__file__).parent / "assignments"


def solved(lesson: Path) -> Path:
    """The file that has the solutions of one of the package's notebooks."""
    return ASSIGNMENTS / lesson.name if lesson.parent.name == "assignments" else lesson


def published(assignment: Path) -> bytes:
    """A solved assignment as the package ships it: with its pictures, and no other result."""
    notebook = json.loads(assignment.read_bytes())
    for i, cell in enumerate(notebook["cells"]):
        notebook["cells"][i] = unsolved(cell)
        if cell["cell_type"] == "code":
            pictures = [out for out in cell["outputs"] if "image/png" in out.get("data", {})]
            notebook["cells"][i]["outputs"] = pictures
    return as_bytes(notebook)
