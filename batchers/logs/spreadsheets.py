"""Reads `metrics.csv` after a spreadsheet has saved it again, in the conventions of any locale."""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

COLUMNS = ["step", "name", "value", "wall_time"]  # this header identifies format version 1

_GROUP_SPACES = re.compile(r"(?<=\d)['\u2019\s](?=\d{3})")  # thousands separators in some locales
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?P<mark>[.,])\d{3}((?P=mark)\d{3})*")


class Table(NamedTuple):
    """The contents of the file.

    Attributes:
        notes: the cells of any lines above the header, such as a title.
        added: the headings of any extra columns that someone added.
        rows: each has its step, name, value and wall time, and then the text of the extra columns.
    """

    notes: list[list[str]]
    added: list[str]
    rows: list[tuple[Any, ...]]


def parse(lines: list[str]) -> Table:
    """Parse `lines`. A `ValueError` names the line that cannot be read, and why."""
    if not any(map(str.strip, lines)):
        return Table([], [], [])
    start, delimiter, header = _find_header(lines)
    headings = [_normalize_heading(cell) for cell in header]
    for column in COLUMNS:
        if headings.count(column) > 1:
            raise ValueError(f'line {start + 1} has two columns called "{column}". Rename one')
    records = list(_records(lines[start + 1 :], delimiter, first=start + 2))
    width = max([len(header), *(len(cells) for _, cells in records)])
    for cells in (header, *(cells for _, cells in records)):
        cells += [""] * (width - len(cells))
    step, name, value, time = columns = [headings.index(column) for column in COLUMNS]
    added = [i for i in range(width) if i not in columns]
    added = [i for i in added if header[i] or any(cells[i] for _, cells in records)]
    marks = {i: _decimal_marks(cells[i] for _, cells in records) for i in (step, value, time)}
    overall = set().union(*marks.values()) or ({"."} if delimiter == "," else set())
    marks = {i: in_column or overall for i, in_column in marks.items()}
    is_padded = header[name] != header[name].strip()

    rows = []
    for line, cells in records:
        try:
            if delimiter == "," and any(cells[len(headings) :]) and cells[time].isdigit():
                raise ValueError(
                    "it has more cells than the header. Put quotes around numbers with a comma"
                )
            if not (step_number := _number(cells[step], "step", marks[step])).is_integer():
                raise ValueError(f'the step "{cells[step]}" is not an integer. Correct it')
            seconds = _number(cells[time].strip() or "nan", "wall_time", marks[time])
            if seconds > 1e11:
                raise ValueError(
                    f'the wall_time "{cells[time]}" shows that a spreadsheet took decimal points '
                    "for thousands separators. Restore the file, and import it as English (US)"
                )
            rows.append((
                int(step_number),
                cells[name].strip() if is_padded else cells[name],
                _number(cells[value].strip() or "nan", "value", marks[value]),  # blank for NaN
                seconds,
                *(cells[i] for i in added),
            ))  # fmt: skip
        except ValueError as error:
            raise ValueError(f"in line {line}, {error}") from None
    above = [line for line in lines[:start] if not line.lower().startswith("sep=")]  # Excel's hint
    notes = [cells for _, cells in _records(above, delimiter, first=1)]
    return Table(notes, [header[i] for i in added], rows)


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the index of the header line, its delimiter, and its cells."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t|" if "step" in line.lower() else "":
            cells = next(csv.reader([line], delimiter=delimiter))
            if set(COLUMNS) <= set(map(_normalize_heading, cells)):
                return index, delimiter, cells
    raise ValueError(
        f"no line is a header with the columns {', '.join(COLUMNS)}. Restore the header, or move "
        "the file away if it is not a run's"
    )


def _normalize_heading(heading: str) -> str:
    """Normalise a heading, for example from `Wall time` to `wall_time`."""
    return re.sub(r"wall[-_\s]*time", "wall_time", heading.strip().strip('"').lower())


def _records(lines: list[str], delimiter: str, first: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each non-blank line, counting from `first`."""
    reader = csv.reader(lines, delimiter=delimiter)
    for cells in reader:
        if any(map(str.strip, cells)):
            yield first - 1 + reader.line_num, cells


def _decimal_marks(numbers: Iterable[str]) -> set[str]:
    """The decimal marks that the unambiguous ones among `numbers` use."""
    marks = set()
    for number in map(_normalize_number, numbers):
        if not _GROUPED.fullmatch(number):
            marks.update(re.findall("[.,]", number)[-1:])
        elif max(number.count(mark) for mark in ".,") > 1:  # as in 1,000,000
            marks.add("." if "," in number else ",")
    return marks


def _number(text: str, column: str, marks: set[str]) -> float:
    """Parse a cell. Raises for one such as `1,234` unless `marks` has exactly one decimal mark."""
    number = _normalize_number(text)
    if len(marks) != 1 and _GROUPED.fullmatch(number):
        raise ValueError(
            f'the {column} "{text}" is ambiguous: the other numbers do not agree on whether that '
            "mark is a decimal or a thousands separator. Save the file with one decimal mark, "
            "and without thousands separators"
        )
    whole, _, fraction = number.partition(max(marks or ".", key=number.rfind))
    if _GROUPED.fullmatch(whole):
        whole = re.sub("[.,]", "", whole)
    try:
        return float(f"{whole}.{fraction}" if fraction else whole)
    except ValueError:
        raise ValueError(
            f'the {column} "{text}" is not a number. Give that column a plain number format, or '
            "delete the line if it is not a logged row"
        ) from None


def _normalize_number(number: str) -> str:
    return _GROUP_SPACES.sub("", number.strip().replace("\N{MINUS SIGN}", "-"))
