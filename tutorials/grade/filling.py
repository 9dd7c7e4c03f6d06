"""Finds each student's row in a gradebook. Where there is a doubt, the row is left as it is."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .errors import InputError
from .finding import printable
from .gradebook import Gradebook, Row
from .names import letters, moodle_folder, words
from .students import Student

_GRADE = re.compile(r"-?\d+([.,]\d+)?")
_NAME_AND_ID = re.compile(r"(?P<name>.+) \((?P<id>[^()]+)\)")  # as the grader writes a student


@dataclass(frozen=True)
class Filled:
    content: bytes
    heading: str  # what was done
    lists: dict[str, list[str]]  # what the teacher should look at, by title


def fill(book: Gradebook, totals: Mapping[Student, int | None], out_of: int) -> Filled:
    """The gradebook with the totals. A student's is None if nothing of theirs could be graded."""
    matches = [(student, rows) for student in totals for rows in _matches(student, book)]
    claims: dict[Row, list[Student]] = defaultdict(list)
    for student, rows in matches:
        for row in rows:
            claims[row].append(student)
    grades, left, replaced, renamed = {}, [], [], []
    for student, rows in matches:
        total = totals[student]
        if reason := _obstacle(student, rows, claims):
            left.append(f"{student}: {reason}")
        elif total is None:
            left.append(f"{student}: handed in nothing that could be graded")
        else:
            (row,) = rows
            grades[row] = grade = round(total * (row.maximum or out_of) / out_of, 2)
            if student.platform == "Canvas" and letters(student.name) != letters(row.name):
                renamed.append(f"{student}: entered in {row}")
            if _GRADE.fullmatch(row.grade) and float(row.grade.replace(",", ".")) != grade:
                replaced.append(f"{row}: {row.grade} is now {grade:g}")
    maxima = ", ".join(sorted({f"{row.maximum:g}" for row in book.rows if row.maximum}))
    scale = f"scaled from {out_of} to {maxima}" if maxima else f"out of {out_of}, and not scaled"
    column = printable(book.table.headings[book.column])
    return Filled(
        book.filled(grades),
        f'Gradebook: {len(grades)} of {len(book.rows)} rows filled under "{column}". '
        f"The points are {scale}.",
        {
            "Students who were not entered in the gradebook": left,
            "Matched by Canvas's id alone. For a group, enter its other members": renamed,
            "Rows with no submission, left as they were": [
                str(row) for row in book.rows if row not in claims
            ],
            "Earlier grades that were replaced": replaced,
        },
    )


def has_a_row(student: Student, book: Gradebook) -> bool:
    return any(_matches(student, book))


def require_a_match(book: Gradebook, students: Collection[Student]) -> None:
    """Refuse another class's gradebook before any time is spent."""
    if students and not any(has_a_row(student, book) for student in students):
        raise InputError(
            f"None of the students, such as {min(map(str, students))}, is among the "
            f"{len(book.rows)} in {book.table.path}. Export the gradebook of this class and "
            "assignment, or name each student's folder by their full name or e-mail address."
        )


def _matches(student: Student, book: Gradebook) -> list[list[Row]]:
    """For each person behind a submission, the rows that could be theirs."""
    if book.platform == "Moodle" and (members := _members(student, book)):
        is_one_group = len({row.group for row in members}) == 1
        return [[row] for row in members] if is_one_group else [members]
    return [[row for row in book.rows if _could_be(student, row, book)]]


def _members(student: Student, book: Gradebook) -> list[Row]:
    """The rows of the Moodle group that a folder is named after."""
    if student.platform not in ("Moodle", None):
        return []
    names = {student.name}
    if student.platform is None and (late := _NAME_AND_ID.fullmatch(student.name)):
        names.add(late["name"])
    folders = set(map(moodle_folder, names))
    return [row for row in book.rows if row.group and moodle_folder(row.group) in folders]


def _could_be(student: Student, row: Row, book: Gradebook) -> bool:
    """By the id if both sides have one of the same kind, and only otherwise by the name."""
    if student.platform == book.platform == "Canvas":
        return row.id == student.id
    if student.platform == book.platform == "Moodle":
        return row.id == student.id and _is_participant(student.name, row)
    handles = {handle.casefold() for handle in row.handles}
    if student.platform == "Gradescope":
        return student.id.casefold() in handles or student.email.casefold() in handles
    if student.platform is None and (late := _NAME_AND_ID.fullmatch(student.name)):
        has_id = late["id"].casefold() in {row.id, *handles}
        if has_id and letters(late["name"]) == letters(row.name):
            return True
    return student.name.casefold() in handles or words(student.name) == words(row.name) != []


def _is_participant(folder: str, row: Row) -> bool:
    """Whether a Moodle folder has the row's name. Its number alone may be that of a group."""
    # Excel's plain CSV and some unzip programs garble accents, and blind marking leaves no name.
    name, prefix = words(row.name), f"{moodle_folder(row.group)}-"
    if not row.group or folder.startswith(prefix):  # an older Moodle's "Group-Name"
        return set(filter(str.isascii, name)) <= set(words(folder.removeprefix(prefix)))
    legible = {word for word in name if word.isprintable() and "?" not in word}
    return len(name) == len(words(folder)) and legible <= set(words(folder))


def _obstacle(student: Student, rows: list[Row], claims: Mapping[Row, list[Student]]) -> str:
    if not rows:
        advice = '. If the gradebook garbles the name, save it as "CSV UTF-8"'
        return "has no row" + ("" if student.name.isascii() else advice)
    if len(rows) > 1:
        return f"could be {' or '.join(map(str, rows))}"
    (row,) = rows
    if len(claims[row]) > 1:
        return f"{row} could be {' or '.join(map(str, claims[row]))}"
    if row.is_locked:
        return f"{row} has a grade that cannot be changed"
    if row.grade not in ("", "-") and not _GRADE.fullmatch(row.grade):
        return f"{row} holds {row.grade!r}, which was kept"  # such as Canvas's EX, for excused
    return ""
