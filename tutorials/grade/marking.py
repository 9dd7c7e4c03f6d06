"""Grades each submitted file, and gathers the marks by student."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from pathlib import Path

from .course import Lesson, checked_names, lessons_in
from .errors import InputError
from .finding import File, find_files
from .private import PrivateChecks
from .reading import MAX_CHARACTERS, MAX_LINES, Notebook, read_notebook
from .running import Runner
from .sandbox import Sandbox
from .selecting import attempts
from .statements import Statement, split_cells
from .students import Owners, Student
from .verdict import Verdict


@dataclass(frozen=True)
class Marks:
    """One lesson in one file."""

    path: str
    lesson: Lesson
    verdicts: dict[str, Verdict]  # by exercise

    @property
    def points(self) -> int:
        return sum(verdict.status == "right" for verdict in self.verdicts.values())


@dataclass(frozen=True)
class Result:
    """What became of one file. It has either marks or a problem."""

    path: str
    students: tuple[Student, ...]  # several for a group's work, and none for a stray file
    marks: list[Marks] = field(default_factory=list)
    problem: str = ""
    is_clutter: bool = False
    is_other_lesson: bool = False
    is_damaged: bool = False
    has_solutions: bool = False


def grade_files(
    root: Path,
    owners: Owners,
    named: list[Lesson],
    private: PrivateChecks | None,
    timeout: float,
    sandbox: Sandbox | None,
) -> Iterator[Result]:
    """Grade the lessons that are `named`, or with none named, all."""
    for file in find_files(root, owners.level):
        notebook = read_notebook(file.content)
        held = lessons_in(notebook, owners.lessons, named) if notebook.code else []
        students = owners.of(file, is_notebook=bool(notebook.code))
        if lessons := [lesson for lesson in held if lesson in named or not named]:
            exercises = {exercise for lesson in lessons for exercise in lesson.answers}
            needed = private if private and exercises & set(private.exercises) else None
            yield Result(
                file.path,
                students,
                _grade(file.path, notebook, lessons, Runner(timeout, needed, sandbox)),
                is_damaged=notebook.damaged,
                has_solutions=any("BEGIN SOLUTION" in cell for cell in notebook.code.values()),
            )
        elif held:
            problem = f"lesson {' and '.join(lesson.number for lesson in held)} was not asked for"
            yield Result(file.path, students, problem=problem, is_other_lesson=True)
        elif not file.is_metadata:
            problem = _problem(file, notebook)
            yield Result(file.path, students, problem=problem, is_clutter=file.is_clutter)


def require_common_lessons(root: Path, owners: Owners) -> None:
    """Refuse to let a few students' extra notebooks lower everyone else's scaled grade."""
    students: dict[str, set[Student]] = defaultdict(set)
    for file in find_files(root, owners.level):
        notebook = read_notebook(file.content)
        for lesson in lessons_in(notebook, owners.lessons, []) if notebook.code else []:
            students[lesson.number].update(owners.of(file, is_notebook=True))
    everyone = len(set().union(*students.values()))
    if any(2 * len(some) <= everyone for some in students.values()):
        counts = ", ".join(f"{number} by {len(some)}" for number, some in sorted(students.items()))
        raise InputError(
            f"The {everyone} students handed in different lessons: {counts}. Each would count "
            "towards everyone's grade in the gradebook. Name those that you set with --lessons."
        )


def separate_namesakes(results: list[Result], level: int) -> list[Result]:
    """Make two students of `red/Ana` and `blue/Ana`, but one of `week1/Ana` and `week2/Ana`.

    They are two if both have the same lesson, and the folders otherwise hold different people.
    """

    def above(result: Result) -> str:
        return "/".join(result.path.split("/")[: level - 1])

    people: dict[str, set[Student]] = defaultdict(set)  # by folder
    folders: dict[tuple[Student, str], set[str]] = defaultdict(set)  # by student and lesson
    for result in results:
        people[above(result)].update(result.students)
        for student, marks in product(result.students, result.marks):
            folders[student, marks.lesson.number].add(above(result))
    namesakes = {
        student
        for (student, _), found in folders.items()
        for a, b in combinations(found, 2)
        if student.platform is None
        and 2 * len(people[a] & people[b]) <= min(len(people[a]), len(people[b]))
    }
    return [
        replace(result, students=(Student(f"{above(result)}/{result.students[0].name}"),))
        if namesakes.intersection(result.students)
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
    """Right if any definition is. If none is, what is wrong with the last that is filled in."""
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
