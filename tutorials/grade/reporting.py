"""Writes the table of points, each student's feedback, and the teacher's summary."""

import csv
import re
from collections import Counter, defaultdict
from pathlib import Path
from textwrap import indent

from .course import Lesson
from .gradebook import Gradebook
from .gradebook_update import GradebookUpdate, update_gradebook
from .grading import Marks, Result
from .students import Student
from .submissions import printable

_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_READ_AS_VALUE = re.compile(rf"true|false|({_MONTHS})[a-z]*\W*\d[\W\d]*", re.IGNORECASE)
_PLAIN_ID = re.compile(r"[1-9][0-9]{0,10}")  # a spreadsheet does not reformat these
_DAMAGED = "damaged. The cells that could be read were graded"


def write_reports(
    results: list[Result], lessons: list[Lesson], book: Gradebook | None, out: Path
) -> str:
    """Write the results for these lessons into `out`, and return the summary."""
    students = _by_student(results)
    exercises = [exercise for lesson in lessons for exercise in lesson.answers]

    (out / "feedback").mkdir()
    rows: list[list[str | int]] = [["student", *exercises, "total", "out_of", "feedback", "id"]]
    taken: set[str] = set()
    totals: dict[Student, int | None] = {}
    for student, files in students.items():
        name = str(student)
        counted = [marks for lesson in lessons for marks in _versions(files, lesson)[:1]]
        points = {e: int(v.status == "right") for m in counted for e, v in m.verdicts.items()}
        total, path = sum(points.values()), f"feedback/{_file_name(name, taken)}"
        heading = f"{name}: {total} of {len(exercises)} points"
        _write(out / path, _feedback(heading, files, lessons))
        cells: list[str | int] = [points.get(exercise, "") for exercise in exercises]
        is_plain = not student.id or _PLAIN_ID.fullmatch(student.id)
        id_ = student.id if is_plain else _escape_for_spreadsheet(student.id)
        rows.append([_escape_for_spreadsheet(name), *cells, total, len(exercises), path, id_])
        totals[student] = total if counted else None
    # Excel reads UTF-8 only after a byte order mark.
    with (out / "grades.csv").open("x", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(rows)
    summary = _summary(results, students, lessons)
    if book is not None:
        update = update_gradebook(book, totals, len(exercises))
        (out / "gradebook.csv").write_bytes(update.content)
        summary += f"\n\n{_gradebook_summary(update)}"
    _write(out / "summary.txt", summary)
    return summary


def not_graded(results: list[Result]) -> list[str]:
    return [f"{result.path}: {printable(result.problem)}" for result in results if result.problem]


def _by_student(results: list[Result]) -> dict[Student, list[Result]]:
    """Group results by student, alphabetically. A folder "Ana Lee (41)" joins the id 41."""
    pairs = [(student, result) for result in results for student in result.students]
    with_id = {str(student): student for student, _ in pairs if student.id}
    students: dict[Student, list[Result]] = defaultdict(list)
    for student, result in sorted(pairs, key=lambda pair: str(pair[0]).casefold()):
        students[with_id.get(str(student), student)].append(result)
    return students


def _versions(files: list[Result], lesson: Lesson) -> list[Marks]:
    """A student's versions of a lesson. The one that counts comes first."""
    marks = [m for result in files for m in result.marks if m.lesson is lesson]
    return sorted(marks, key=lambda m: (-m.points, -_count_answered(m)))


def _feedback(heading: str, files: list[Result], lessons: list[Lesson]) -> str:
    paragraphs = [heading]
    for lesson in lessons:
        if not (versions := _versions(files, lesson)):
            paragraphs.append(f"{lesson.title}: no notebook of this lesson could be graded.")
            continue
        best, *others = versions
        lines = [f"{lesson.title}: {_score(best)}", f"From {best.path}"]
        lines += [f"Not counted: {other.path}, with {_score(other)}" for other in others]
        paragraphs.append("\n".join(lines))
        for exercise, verdict in best.verdicts.items():
            line = f"{'✓' if verdict.status == 'right' else '✗'} {exercise}: {verdict.status}"
            paragraphs.append(indent(f"{line}\n{indent(verdict.message, '    ')}".rstrip(), "  "))
    return "\n\n".join(
        paragraphs
        + _section("Not graded", not_graded([r for r in files if not r.is_ignored]))
        + _section("Note", [f"{r.path}: {_DAMAGED}" for r in files if r.is_damaged])
    )


def _summary(
    results: list[Result], students: dict[Student, list[Result]], lessons: list[Lesson]
) -> str:
    notes, with_versions, right = [], [], []
    for result in results:
        if result.is_damaged:
            notes.append(f"{result.path}: {_DAMAGED}")
        if result.has_solutions:
            notes.append(f"{result.path}: has the markers of the course's own solutions")
    for name, files in students.items():
        if not any(result.marks for result in files):
            notes.append(f"{name}: handed in nothing that could be graded")
        for lesson in lessons:
            if len(versions := _versions(files, lesson)) > 1:
                with_versions.append(f"{name}, {lesson.title}")
                with_versions += [f"  {_score(marks)}  {marks.path}" for marks in versions]
    for lesson in lessons:
        counted = [marks for s in students.values() for marks in _versions(s, lesson)[:1]]
        if not any(map(_count_answered, counted)):
            notes.append(
                f"{lesson.title}: nobody answered it, yet it counts in out_of. "
                "If it was not set, name the others with --lessons"
            )
        for exercise in lesson.answers:
            n_right = sum(marks.verdicts[exercise].status == "right" for marks in counted)
            errors = {marks.verdicts[exercise].message for marks in counted}
            if all(m.verdicts[exercise].status == "error" for m in counted) and len(errors) == 1:
                last_line = errors.pop().rpartition("\n")[2][:200]
                notes.append(f"{exercise}: every answer ended in {printable(last_line)}")
            right.append(f"{exercise}: {n_right} of {len(counted)}")
    unusable = [r for r in results if not (r.is_ignored or r.is_other_lesson)]
    others = Counter(result.problem for result in results if result.is_other_lesson)
    n_graded = sum(bool(result.marks) for result in results)
    return "\n\n".join(
        [
            f"Students: {len(students)}. Notebooks graded: {n_graded}. "
            f"Files not graded: {len(results) - n_graded}.",
            *_section("Right answers", right),
            *_section("Not graded", not_graded(unusable)),
            *_section(
                "Not graded: notebooks of other lessons",
                [f"{problem}: {n}" for problem, n in sorted(others.items())],
            ),
            *_section(
                "Not graded: automatic copies, and hidden or system files",
                [result.path for result in results if result.is_ignored],
            ),
            *_section(
                "Several versions, of which the first counts. If they are by different students, "
                "rename one's folder, or grade again with another --level",
                with_versions,
            ),
            *_section("To look at", notes),
        ]
    )


def _gradebook_summary(update: GradebookUpdate) -> str:
    sections = [text for title, lines in update.lists.items() for text in _section(title, lines)]
    return "\n\n".join([update.heading, *sections])


def _section(title: str, lines: list[str]) -> list[str]:
    return ["\n  ".join([title, *lines])] if lines else []


def _score(marks: Marks) -> str:
    return f"{marks.points} of {len(marks.verdicts)}"


def _count_answered(marks: Marks) -> int:
    return sum(verdict.status != "unanswered" for verdict in marks.verdicts.values())


def _escape_for_spreadsheet(name: str) -> str:
    """Add an apostrophe where a spreadsheet would read a formula, a number or a date."""
    is_safe = name[:1].isalpha() and not _READ_AS_VALUE.fullmatch(name)
    # Where the semicolon separates columns, what follows one begins a cell too.
    return ("" if is_safe else "'") + re.sub(r";(?=\s*[-=+@\"])", ";'", name)


def _file_name(name: str, taken: set[str]) -> str:
    """A feedback file name that is valid on every system and not yet `taken`, ignoring case."""
    stem = re.sub(r'[<>:"/\\|?*.;=]', "_", name)[:50].strip(" -")
    file_name, n = f"{stem}-feedback.txt", 1  # the suffix also avoids Windows' CON and NUL
    while file_name.casefold() in taken:
        n += 1
        file_name = f"{stem}-feedback-{n}.txt"
    taken.add(file_name.casefold())
    return file_name


def _write(path: Path, text: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.writelines(f"{printable(line)}\n" for line in text.split("\n"))
