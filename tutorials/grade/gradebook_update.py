"""Enters each student's total in their gradebook row. An ambiguous row is left unchanged."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .errors import InputError
from .gradebook import Gradebook, Row
from .name_matching import moodle_folder_name, name_words, same_letters
from .students import Student
from .submissions import printable

_GRADE = re.compile(r"-?\d+([.,]\d+)?")
_NAME_AND_ID = re.compile(r"(?P<name>.+) \((?P<id>[^()]+)\)")  # the format of str(Student)


@dataclass(frozen=True)
class GradebookUpdate:
    content: bytes  # the updated CSV file
    heading: str  # one line that says what was entered
    lists: dict[str, list[str]]  # items for the teacher to review, by section title


def update_gradebook(
    book: Gradebook, totals: Mapping[Student, int | None], out_of: int
) -> GradebookUpdate:
    """Enter `totals` in a copy of the gradebook. None means that nothing could be graded."""
    matches = [(student, rows) for student in totals for rows in _candidate_rows(student, book)]
    students_by_row: dict[Row, list[Student]] = defaultdict(list)
    for student, rows in matches:
        for row in rows:
            students_by_row[row].append(student)
    grades, skipped, replaced, matched_by_id = {}, [], [], []
    for student, rows in matches:
        total = totals[student]
        if reason := _reason_to_skip(student, rows, students_by_row):
            skipped.append(f"{student}: {reason}")
        elif total is None:
            skipped.append(f"{student}: handed in nothing that could be graded")
        else:
            (row,) = rows
            grades[row] = grade = round(total * (row.maximum or out_of) / out_of, 2)
            if student.platform == "Canvas" and not same_letters(student.name, row.name):
                matched_by_id.append(f"{student}: entered in {row}")
            if _GRADE.fullmatch(row.grade) and float(row.grade.replace(",", ".")) != grade:
                replaced.append(f"{row}: {row.grade} is now {grade:g}")
    maxima = ", ".join(sorted({f"{row.maximum:g}" for row in book.rows if row.maximum}))
    scale = f"scaled from {out_of} to {maxima}" if maxima else f"out of {out_of}, and not scaled"
    column = printable(book.table.headings[book.column])
    return GradebookUpdate(
        book.with_grades(grades),
        f'Gradebook: {len(grades)} of {len(book.rows)} rows filled under "{column}". '
        f"The points are {scale}.",
        {
            "Students who were not entered in the gradebook": skipped,
            "Matched by Canvas's id alone. For a group, enter its other members": matched_by_id,
            "Rows with no submission, left as they were": [
                str(row) for row in book.rows if row not in students_by_row
            ],
            "Earlier grades that were replaced": replaced,
        },
    )


def has_row(student: Student, book: Gradebook) -> bool:
    return any(_candidate_rows(student, book))


def require_matching_student(book: Gradebook, students: Collection[Student]) -> None:
    """Raise if no student has a row, which catches another class's gradebook before grading."""
    if students and not any(has_row(student, book) for student in students):
        raise InputError(
            f"None of the students, such as {min(map(str, students))}, is among the "
            f"{len(book.rows)} in {book.table.path}. Export the gradebook of this class and "
            "assignment, or name each student's folder by their full name or e-mail address."
        )


def _candidate_rows(student: Student, book: Gradebook) -> list[list[Row]]:
    """For each person behind a submission, the rows that could be theirs."""
    if book.platform == "Moodle" and (members := _group_members(student, book)):
        is_one_group = len({row.group for row in members}) == 1
        return [[row] for row in members] if is_one_group else [members]
    return [[row for row in book.rows if _matches_row(student, row, book)]]


def _group_members(student: Student, book: Gradebook) -> list[Row]:
    """The rows of the Moodle group that a folder is named after."""
    if student.platform not in ("Moodle", None):
        return []
    names = {student.name}
    if student.platform is None and (name_and_id := _NAME_AND_ID.fullmatch(student.name)):
        names.add(name_and_id["name"])
    folders = set(map(moodle_folder_name, names))
    return [row for row in book.rows if row.group and moodle_folder_name(row.group) in folders]


def _matches_row(student: Student, row: Row, book: Gradebook) -> bool:
    """Match by id if the student and the row have the same kind of id, and otherwise by name."""
    if student.platform == book.platform == "Canvas":
        return row.id == student.id
    if student.platform == book.platform == "Moodle":
        return row.id == student.id and _is_participant(student.name, row)
    identifiers = {identifier.casefold() for identifier in row.identifiers}
    if student.platform == "Gradescope":
        return student.id.casefold() in identifiers or student.email.casefold() in identifiers
    if student.platform is None and (name_and_id := _NAME_AND_ID.fullmatch(student.name)):
        has_id = name_and_id["id"].casefold() in {row.id, *identifiers}
        if has_id and same_letters(name_and_id["name"], row.name):
            return True
    return (
        student.name.casefold() in identifiers
        or name_words(student.name) == name_words(row.name) != []
    )


def _is_participant(folder: str, row: Row) -> bool:
    """Whether a Moodle folder has the row's name. The number alone could be a group's id."""
    # The match is loose, because Excel's plain CSV and some unzip programs garble accents, and
    # with blind marking the row has no name.
    name, prefix = name_words(row.name), f"{moodle_folder_name(row.group)}-"
    if not row.group or folder.startswith(prefix):  # older Moodle versions write "Group-Name"
        return set(filter(str.isascii, name)) <= set(name_words(folder.removeprefix(prefix)))
    legible = {word for word in name if word.isprintable() and "?" not in word}
    return len(name) == len(name_words(folder)) and legible <= set(name_words(folder))


def _reason_to_skip(
    student: Student, rows: list[Row], students_by_row: Mapping[Row, list[Student]]
) -> str:
    """Why the student's grade cannot be entered, or an empty string if it can."""
    if not rows:
        advice = '. If the gradebook garbles the name, save it as "CSV UTF-8"'
        return "has no row" + ("" if student.name.isascii() else advice)
    if len(rows) > 1:
        return f"could be {' or '.join(map(str, rows))}"
    (row,) = rows
    if len(students_by_row[row]) > 1:
        return f"{row} could be {' or '.join(map(str, students_by_row[row]))}"
    if row.is_locked:
        return f"{row} has a grade that cannot be changed"
    if row.grade not in ("", "-") and not _GRADE.fullmatch(row.grade):
        return f"{row} holds {row.grade!r}, which was kept"  # such as Canvas's EX, for excused
    return ""
