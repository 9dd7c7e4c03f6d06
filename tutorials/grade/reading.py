"""Takes the cells out of a notebook, whichever program saved it. Outputs are never read."""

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
    code: dict[int, str]  # by the cell's place among all cells, from 1
    text: str
    damaged: bool
    is_too_long: bool = False  # and so its code is left out


def read_notebook(content: bytes) -> Notebook:
    """The cells that can be read: of a damaged file some, and of another kind of file none."""
    document = content.decode(json.detect_encoding(content), errors="replace")
    try:
        cells, damaged = list(json.loads(document)["cells"]), False
    except (ValueError, KeyError, TypeError, RecursionError):
        cells, damaged = _whole_cells(document), True
    code, text = {}, []
    for place, cell in enumerate(cells, 1):
        try:
            kind, source = cell["cell_type"], re.sub(r"\r\n?", "\n", "".join(cell["source"]))
        except (KeyError, TypeError):
            damaged = True
            continue
        if kind == "code":
            code[place] = source
        else:
            text.append(source)
    everything = "\n".join(code.values())
    if everything.count("\n") >= MAX_LINES or len(everything) > MAX_CHARACTERS:
        return Notebook({}, "", damaged, is_too_long=True)
    return Notebook(code, "\n".join(text), damaged)


def _whole_cells(document: str) -> list[Any]:
    """What is left of a file that was cut short, or that a merge or an editor broke."""
    found, decoder = [], json.JSONDecoder()
    for start in _CELL_START.finditer(document):
        with suppress(ValueError, RecursionError):
            found.append(decoder.raw_decode(document, start.start())[0])
    return [cell for cell in found if "cell_type" in cell]
