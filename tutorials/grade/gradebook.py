"""Finds the students and the column of grades in a gradebook that Moodle or Canvas exported."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .csv_table import RESAVE_ADVICE, Table, normalize_text, read_table
from .errors import InputError
from .students import Platform
from .submissions import printable

_NAME_HEADINGS = (
    "Student",
    "Full name",
    "First name",
    "FirstName",
    "Last name",
    "LastName",
    "Surname",
)
_IDENTIFIER_HEADINGS = ("Email address", "ID number", "Username", "SIS User ID", "SIS Login ID")
_MAXIMUM = re.compile(r"\d+([.,](\d{1,2}|\d{4,}))?")  # 1,000 and 1.000 could each be 1 or 1000
_DECORATION = re.compile(r"^assignment: | \((\d+|real)\)$")  # added to an assignment's name


@dataclass(frozen=True)
class Row:
    """One student's row in a gradebook."""

    index: int  # in the table
    name: str
    identifiers: tuple[str, ...]  # e-mail address, login, and the university's number
    grade: str
    id: str = ""  # Canvas's user id, or Moodle's participant number
    group: str = ""
    maximum: float | None = None
    is_locked: bool = False

    def __str__(self) -> str:
        known_by = self.id or next(iter(self.identifiers), "")
        return printable(f"row {self.index + 1}, {self.name}" + f" ({known_by})" * bool(known_by))


@dataclass(frozen=True)
class Gradebook:
    table: Table
    column: int  # the index of the column to fill
    rows: list[Row]
    decimal_mark: str
    platform: Platform | None = None  # the platform whose download paths contain the rows' ids

    def with_grades(self, grades: Mapping[Row, float]) -> bytes:
        values = {
            row.index: f"{grade:.2f}".rstrip("0").rstrip(".").replace(".", self.decimal_mark)
            for row, grade in grades.items()
        }
        return self.table.with_values(self.column, values)


def read_gradebook(path: Path, wanted: str | None) -> Gradebook:
    """Read the students, and select the `wanted` column, or else the only column of grades."""
    table = read_table(path)
    headings = set(map(normalize_text, table.headings))
    if "id" in headings and headings & {"student", "lastname"}:
        return _read_canvas(table, wanted)
    if "identifier" in headings:
        return _read_moodle_worksheet(table, wanted)
    if "first name" in headings and headings & {"last name", "surname"}:
        return _read_moodle_export(table, wanted)
    raise InputError(
        f"{path} begins with {table.headings[:3]}, which are not the English headings of Canvas's "
        "gradebook (Student, ID), Moodle's grading worksheet (Identifier) or Moodle's grade export "
        f"(First name, Last name). {RESAVE_ADVICE}"
    )


def _read_canvas(table: Table, wanted: str | None) -> Gradebook:
    """Read Canvas's gradebook.

    An assignment's heading ends in its id. Rows with no ID hold settings, not students.
    """
    points = [
        n for n, row in enumerate(table.rows) if "points possible" in map(normalize_text, row)
    ]
    if len(points) != 1:
        raise InputError(
            f'{table.path} has {len(points)} rows "Points Possible", where Canvas writes one. '
            "Export it again."
        )
    columns = [
        n
        for n, heading in enumerate(table.headings)
        if re.search(r"\(\d+\)$", heading) and not table.cell(points[0], n).startswith("(")
    ]
    column = _choose_column(table, columns, wanted)
    maximum = _maximum(table, points[0], column)
    rows = [
        replace(row, id=id_, maximum=maximum)
        for row in _student_rows(table, column)
        if (id_ := _canvas_id(table, row.index))
    ]
    return Gradebook(table, column, rows, _decimal_mark(table, columns), "Canvas")


def _canvas_id(table: Table, row: int) -> str:
    id_ = _strip_decimals(table.cell_under("ID", row))
    if re.fullmatch(r"[\d.,]+E\+\d+", id_, re.IGNORECASE):
        raise InputError(
            f"{table.path}, row {row + 1}: a spreadsheet has rounded the ID to {id_}. "
            "Export the gradebook again, and give it as it is."
        )
    return id_


def _strip_decimals(id_: str) -> str:
    """An id without the ".0" that pandas or a spreadsheet's number format adds to it."""
    return re.sub(r"^(\d+)[.,]00?$", r"\1", id_)


def _read_moodle_worksheet(table: Table, wanted: str | None) -> Gradebook:
    """Read the grading worksheet of one assignment, in which a student is "Participant 41"."""
    if table.column("Scale") is not None:
        raise InputError(f"{table.path} is graded on a scale. Have Moodle grade it in points.")
    grade, maximum = table.column("Grade"), table.column("Maximum grade")
    column = _choose_column(table, [] if grade is None else [grade], wanted)
    rows = [
        replace(
            row,
            id=id_,
            group=table.cell_under("Group", row.index),
            maximum=_maximum(table, row.index, maximum),
            is_locked=normalize_text(table.cell_under("Grade can be changed", row.index)) == "no",
        )
        for row in _student_rows(table, column)
        if (id_ := re.sub(r"^\D*", "", table.cell_under("Identifier", row.index)))
    ]
    return Gradebook(table, column, rows, _decimal_mark(table, [column, maximum]), "Moodle")


def _read_moodle_export(table: Table, wanted: str | None) -> Gradebook:
    """Read the grade export of a whole course, which has no Moodle ids or maximum grades."""
    columns = [
        n for n, heading in enumerate(table.headings) if normalize_text(heading).endswith("(real)")
    ]
    total = table.column("Course total (Real)")
    column = _choose_column(table, [n for n in columns if n != total], wanted)
    return Gradebook(table, column, _student_rows(table, column), _decimal_mark(table, columns))


def _student_rows(table: Table, column: int) -> list[Row]:
    names, identifiers = (
        [table.column(heading) for heading in each]
        for each in (_NAME_HEADINGS, _IDENTIFIER_HEADINGS)
    )
    rows = []
    for n, cells in enumerate(table.rows[1:], 1):
        if "".join(cells[len(table.headings) :]).strip():
            raise InputError(
                f"{table.path}, row {n + 1}: more cells than headings. {RESAVE_ADVICE}"
            )
        if "".join(cells).strip():
            name = " ".join(filter(None, (table.cell(n, each) for each in names)))
            known_by = tuple(
                filter(None, (_strip_decimals(table.cell(n, each)) for each in identifiers))
            )
            rows.append(Row(n, name, known_by, table.cell(n, column)))
    return rows


def _choose_column(table: Table, columns: list[int], wanted: str | None) -> int:
    """Select the column to fill. Names must match in full: "Lab 1" never selects "Lab 10"."""
    if not columns:
        raise InputError(
            f"{table.path} has no column of grades. Make the assignment, graded in points, and "
            'export again. In Moodle\'s grade export, tick the display type "Real".'
        )
    headings = {n: normalize_text(table.headings[n]) for n in columns}
    found = [
        n
        for n, heading in headings.items()
        if wanted is None or normalize_text(wanted) in (heading, _DECORATION.sub("", heading))
    ]
    if len(found) == 1:
        return found[0]
    named = "" if wanted is None else f" named {wanted!r}"
    listing = "".join(f"\n  {printable(table.headings[n])}" for n in found or columns)
    raise InputError(
        f"{table.path} has {len(found) or 'no'} columns of grades{named}. Give --column one of "
        f"these headings, in quotes. If two are the same, delete one.{listing}"
    )


def _maximum(table: Table, row: int, column: int | None) -> float | None:
    if column is None:
        return None
    text = table.cell(row, column)
    if not _MAXIMUM.fullmatch(text) or not (maximum := float(text.replace(",", "."))):
        raise InputError(
            f"{table.path}, row {row + 1}: points cannot be scaled to the maximum {text!r}. "
            "Make it a number above 0, such as 1000 or 12.50."
        )
    return maximum


def _decimal_mark(table: Table, columns: Sequence[int | None]) -> str:
    """A comma if the grades in the file use one, and otherwise a point."""
    cells = (table.cell(row, n) for row in range(len(table.rows)) for n in columns)
    return "," if any(re.fullmatch(r"\d+,(\d{1,2}|\d{4,})", cell) for cell in cells) else "."
