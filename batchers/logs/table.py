"""The rows of `metrics.csv`, as a `Logger` wrote them or as a spreadsheet saved them again."""

from __future__ import annotations

import csv
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .files import find_files

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["step", "name", "value", "wall_time"]  # the header is the mark of format version 1
ESCAPED = ("=", "+", "-", "@", "'")  # a spreadsheet would not show a cell that starts so as text

Row = tuple[int, str, float, float]


def read_runs(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """The metrics of every run in or below `folders`, even of one that is still going.

    Symbolic links are followed, and a run that several paths lead to is read once.

    Returns:
        The columns `run` (its folder), `step`, `name`, `value` and `wall_time` (Unix seconds).
    """
    import pandas as pd

    if not folders:
        raise ValueError("read_runs got no folder. Give the folder of a run, or one above it.")
    files: dict[Path, Path] = {}
    for folder in folders:
        found = find_files(Path(folder), "metrics.csv")
        if not found:
            raise FileNotFoundError(
                f"{folder} is no run: there is no metrics.csv in or below it. "
                "Give the folder that a training run or a Logger wrote."
            )
        for file in found:
            files.setdefault(file.resolve(), file)
    rows = [
        (str(file.parent), step, name.removeprefix("'"), value, wall_time)
        for file in files.values()
        for step, name, value, wall_time in _read(file)[1]
    ]
    dtypes: Any = {"run": str, "step": "int64", "name": str, "value": float, "wall_time": float}
    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)


def drop_rows_after(step: int, file: Path) -> None:
    """Rewrite `file` in one move, without its later rows or a line that a kill cut short."""
    header, rows = _read(file)
    if header != COLUMNS:  # columns that someone added would be lost
        raise _not_ours(file, "its header differs")
    partial = file.with_name(file.name + ".partial")
    partial.write_bytes(csv_row(*COLUMNS) + b"".join(csv_row(*r) for r in rows if r[0] <= step))
    partial.replace(file)


def csv_row(*cells: object) -> bytes:
    """One line of the file."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue().encode()


def _read(file: Path) -> tuple[list[str], list[Row]]:
    """The header and the rows."""
    lines = file.read_bytes().splitlines(keepends=True)
    if lines and _is_cut_short(lines[-1]):
        lines.pop()
    try:
        table = csv.reader(line.decode("utf-8-sig") for line in lines)
        header, *rows = [cells for cells in table if any(map(str.strip, cells))] or [COLUMNS]
        step, name, value, time = (header.index(column) for column in COLUMNS)
        return header, [
            (int(float(row[step])), row[name], float(row[value]), float(row[time])) for row in rows
        ]
    except (ValueError, IndexError, OverflowError, csv.Error) as error:
        raise _not_ours(file, error) from None


def _is_cut_short(line: bytes) -> bool:
    """A last line without its end is still being written, unless its time is all there."""
    if line.endswith((b"\n", b"\r")):
        return False
    try:
        return line.count(b",") < 3 or float(line.rpartition(b",")[2].strip(b'"')) < 1e9
    except ValueError:
        return True


def _not_ours(file: Path, reason: object) -> ValueError:
    return ValueError(
        f"{file} is not as a Logger wrote it ({reason}). It must be UTF-8, with commas between "
        f"the columns {', '.join(COLUMNS)}. Restore it, or move it away."
    )
