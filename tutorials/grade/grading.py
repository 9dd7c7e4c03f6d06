"""Grades each submitted file, and gathers the marks by student."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from pathlib import Path

from .course import Lesson, checked_names, lessons_in
from .dependencies import attempts
from .errors import InputError
from .notebook import MAX_CHARACTERS, MAX_LINES, Notebook, read_notebook
from .private_checks import PrivateChecks
from .runner import Runner
from .sandbox import Sandbox
from .statements import Statement, split_cells
from .students import Owners, Student
from .submissions import File, find_files
from .verdict import Verdict


@dataclass(frozen=True)
class Marks:
    """The verdicts for one lesson in one file."""

    path: str
    lesson: Lesson
    verdicts: dict[str, Verdict]  # by exercise

    @property
    def points(self) -> int:
        return sum(verdict.status == "right" for verdict in self.verdicts.values())


@dataclass(frozen=True)
class Result:
    """The outcome for one file, which has either marks or a problem."""

    path: str
    students: tuple[Student, ...]  # several for a group's work, and none for a stray file
    marks: list[Marks] = field(default_factory=list)
    problem: str = ""
    is_ignored: bool = False
    is_other_lesson: bool = False
    is_damaged: bool = False
    has_solutions: bool = False


def grade_files(
    root: Path,
    owners: Owners,
    requested: list[Lesson],
    private: PrivateChecks | None,
    timeout: float,
    sandbox: Sandbox | None,
) -> Iterator[Result]:
    """Grade the `requested` lessons in every file, or all lessons if that list is empty."""
    for file in find_files(root, owners.level):
        notebook = read_notebook(file.content)
        recognised = lessons_in(notebook, owners.lessons, requested) if notebook.code else []
        students = owners.of(file, is_notebook=bool(notebook.code))
        if lessons := [lesson for lesson in recognised if lesson in requested or not requested]:
            exercises = {exercise for lesson in lessons for exercise in lesson.answers}
            needed = private if private and exercises & set(private.exercises) else None
            yield Result(
                file.path,
                students,
                _grade(file.path, notebook, lessons, Runner(timeout, needed, sandbox)),
                is_damaged=notebook.damaged,
                has_solutions=any("BEGIN SOLUTION" in cell for cell in notebook.code.values()),
            )
        elif recognised:
            problem = (
                f"lesson {' and '.join(lesson.number for lesson in recognised)} was not asked for"
            )
            yield Result(file.path, students, problem=problem, is_other_lesson=True)
        elif not file.is_metadata:
            problem = _problem(file, notebook)
            yield Result(file.path, students, problem=problem, is_ignored=file.is_ignored)


def require_common_lessons(root: Path, owners: Owners) -> None:
    """Raise unless more than half of the students handed in each lesson that was found.

    Otherwise a few students' extra notebooks would lower everyone else's scaled grade.
    """
    students: dict[str, set[Student]] = defaultdict(set)
    for file in find_files(root, owners.level):
        notebook = read_notebook(file.content)
        for lesson in lessons_in(notebook, owners.lessons, []) if notebook.code else []:
            students[lesson.number].update(owners.of(file, is_notebook=True))
    everyone = len(set().union(*students.values()))
    if any(2 * len(group) <= everyone for group in students.values()):
        counts = ", ".join(
            f"{number} by {len(group)}" for number, group in sorted(students.items())
        )
        raise InputError(
            f"The {everyone} students handed in different lessons: {counts}. Each would count "
            "towards everyone's grade in the gradebook. Name those that you set with --lessons."
        )


def separate_same_named_students(results: list[Result], level: int) -> list[Result]:
    """Treat `red/Ana` and `blue/Ana` as two students, but `week1/Ana` and `week2/Ana` as one.

    They are two students if both handed in the same lesson, and the parent folders otherwise hold
    mostly different people.
    """

    def parent_folder(result: Result) -> str:
        return "/".join(result.path.split("/")[: level - 1])

    people: dict[str, set[Student]] = defaultdict(set)  # by folder
    folders: dict[tuple[Student, str], set[str]] = defaultdict(set)  # by student and lesson
    for result in results:
        people[parent_folder(result)].update(result.students)
        for student, marks in product(result.students, result.marks):
            folders[student, marks.lesson.number].add(parent_folder(result))
    same_named = {
        student
        for (student, _), found in folders.items()
        for a, b in combinations(found, 2)
        if student.platform is None
        and 2 * len(people[a] & people[b]) <= min(len(people[a]), len(people[b]))
    }
    return [
        replace(result, students=(Student(f"{parent_folder(result)}/{result.students[0].name}"),))
        if same_named.intersection(result.students)
        else result
        for result in results
    ]


def _problem(file: File, notebook: Notebook) -> str:
    if file.problem:
        return file.problem
    if notebook.is_too_long:
        return f"has more than {MAX_LINES:,} lines or {MAX_CHARACTERS:,} characters of code"
    if not file.content.strip():
        return "an empty file"
    if not notebook.damaged:
        return "holds no exercise of the course"
    return "damaged, or not a notebook" if ".ipynb" in file.parts[-1].lower() else "not a notebook"


def _grade(path: str, notebook: Notebook, lessons: list[Lesson], runner: Runner) -> list[Marks]:
    statements, checked = split_cells(notebook.code), checked_names(notebook)
    marks = [Marks(path, lesson, {}) for lesson in lessons]
    with closing(runner):
        for each in marks:
            for exercise, name in each.lesson.answers.items():
                renamed = [other for e, other in checked if e == exercise]
                each.verdicts[exercise] = _verdict(runner, statements, exercise, [name, *renamed])
    return marks


def _verdict(
    runner: Runner, statements: list[Statement], exercise: str, names: list[str]
) -> Verdict:
    """The first right verdict of any definition, or else that of the last one that is answered."""
    verdict = Verdict("unanswered", f"No code cell defines `{names[0]}`.")
    shown = None
    for name in dict.fromkeys(names):
        for attempt in attempts(statements, name):
            new = runner.judge(exercise, attempt)
            if new.status == "right":
                return new
            has_newer_helpers = attempt.definition is shown and new.status == "wrong"
            if verdict.status == "unanswered" or has_newer_helpers:
                verdict, shown = new, attempt.definition
    return verdict
