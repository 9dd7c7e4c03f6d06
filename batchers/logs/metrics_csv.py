"""Reads and writes `metrics.csv`, which a spreadsheet may have saved in its own format."""

from __future__ import annotations

import contextlib
import csv
import io
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .files import find_files
from .spreadsheets import COLUMNS, Table, parse

if TYPE_CHECKING:
    import pandas as pd

ESCAPED = ("=", "+", "-", "@", "'")  # a spreadsheet does not show a cell with such a prefix as text

# A complete line as a `Logger` writes it, and any prefix of such a line.
_LOGGER_LINE = re.compile(
    rb'-?\d+,([^,"]+|"([^"]|"")+"),(?!\d{10}\.)-?(\d+[.e][-+\de]+|inf|nan),\d{10}\.\d+\n?'
)
_PARTIAL_LINE = re.compile(
    rb'-?\d*(,(?!\d+[;\t])([^,"]*|"([^"]|"")*"?)(,[-+.\w]*(,\d{0,9}(\.\d*)?)?)?)?\0*'
)


def read_runs(*folders: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the metrics of every run in or below `folders`, including runs that are in progress.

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
                f"{folder} is not a run: there is no metrics.csv in or below it. "
                "Give the folder that a training run or a Logger wrote."
            )
        for file in found:
            files.setdefault(file.resolve(), file)
    rows = [
        (str(file.parent), step, name.removeprefix("'"), value, wall_time)
        for file in files.values()
        for step, name, value, wall_time, *_ in _read(file).rows
    ]
    dtypes: Any = {"run": str, "step": "int64", "name": str, "value": float, "wall_time": float}
    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)


def drop_rows_after(step: int, file: Path) -> None:
    """Atomically rewrite `file` without the rows after `step`, or an incomplete last line.

    This restores the `Logger`'s own format. Notes and columns that someone added are kept.
    """
    table = _read(file)
    kept = (row for row in table.rows if row[0] <= step)
    lines = [*table.notes, COLUMNS + table.added, *kept]
    partial = file.with_name(file.name + ".partial")
    partial.write_bytes(b"".join(csv_row(*cells) for cells in lines))
    partial.replace(file)


def csv_row(*cells: object) -> bytes:
    """Format `cells` as one line of the file."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue().encode()


def _read(file: Path) -> Table:
    lines = file.read_bytes().splitlines(keepends=True)
    last = lines[-1] if lines else b"\n"
    is_partial = _PARTIAL_LINE.fullmatch(last) or csv_row(*COLUMNS).startswith(last)
    if not is_partial or last.endswith((b"\n", b"\r")):
        return _parse_lines(lines, file)
    # A last line without a newline was cut short or is still being written, unless its wall time is
    # complete.
    with contextlib.suppress(ValueError):
        table = _parse_lines(lines, file)
        if table.rows and table.rows[-1][3] >= 1e9:
            return table
    return _parse_lines(lines[:-1], file)


def _parse_lines(lines: list[bytes], file: Path) -> Table:
    # A run in progress appends lines in the `Logger`'s format, even after a spreadsheet has saved
    # the earlier lines in another.
    n = len(lines)
    while n and _LOGGER_LINE.fullmatch(lines[n - 1]):
        n -= 1
    try:
        text = [line.decode("utf-8-sig") for line in lines]
        table = parse(text[:n] or text)
        for step, name, value, wall_time in csv.reader(text[n:]):
            table.rows.append((int(step), name, float(value), float(wall_time)))
    except UnicodeDecodeError:
        raise ValueError(f'{file} is not in UTF-8. Save it again as "CSV UTF-8".') from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{file} cannot be read as a run's metrics: {error}.") from None
    return table
