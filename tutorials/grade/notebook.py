"""Reads the cells of a notebook, whichever program saved it. Outputs are never read."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

# The grader parses code outside the sandbox, where no limit would stop it.
MAX_LINES = 20_000
MAX_CHARACTERS = 5_000_000
_CELL_START = re.compile(r'\{\s*"(?:attachments|cell_type|id|metadata)"')


@dataclass(frozen=True)
class Notebook:
    code: dict[int, str]  # by the cell's position among all cells, from 1
    text: str
    damaged: bool
    is_too_long: bool = False  # if true, `code` is empty


def read_notebook(content: bytes) -> Notebook:
    """Read the cells. A damaged notebook gives its intact ones, and any other file none."""
    document = content.decode(json.detect_encoding(content), errors="replace")
    try:
        cells, damaged = list(json.loads(document)["cells"]), False
    except (ValueError, KeyError, TypeError, RecursionError):
        cells, damaged = _recover_cells(document), True
    code, text = {}, []
    for position, cell in enumerate(cells, 1):
        try:
            kind, source = cell["cell_type"], re.sub(r"\r\n?", "\n", "".join(cell["source"]))
        except (KeyError, TypeError):
            damaged = True
            continue
        if kind == "code":
            code[position] = source
        else:
            text.append(source)
    everything = "\n".join(code.values())
    if everything.count("\n") >= MAX_LINES or len(everything) > MAX_CHARACTERS:
        return Notebook({}, "", damaged, is_too_long=True)
    return Notebook(code, "\n".join(text), damaged)


def _recover_cells(document: str) -> list[Any]:
    """The intact cells of a file that was truncated, or broken by a merge or an editor."""
    found, decoder = [], json.JSONDecoder()
    for start in _CELL_START.finditer(document):
        with suppress(ValueError, RecursionError):
            found.append(decoder.raw_decode(document, start.start())[0])
    return [cell for cell in found if "cell_type" in cell]
