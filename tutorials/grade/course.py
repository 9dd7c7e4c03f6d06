"""Lists the lessons that can be graded, and recognises which one a notebook is a copy of."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..checks import EXERCISES
from ..handout import lessons, number_of
from .errors import InputError
from .notebook import Notebook, read_notebook

_CHECK = re.compile(r"""\bcheck\(\s*["']([^"']+)["']\s*,\s*(\w+)\s*,?\s*\)""")
_FIRST_TWELVE = [f"{number:02}" for number in range(12)]


@dataclass(frozen=True)
class Lesson:
    number: str  # "02", "A" or "H1", or the name of a teacher's notebook
    stem: str  # the file name without its extension
    title: str
    answers: dict[str, str]  # exercise -> the name of the function or class that answers it
    is_custom: bool = False  # whether it is a teacher's notebook


def course(custom_exercises: Sequence[str] = ()) -> list[Lesson]:
    """The course's lessons with any exercises that a teacher added, then the teacher's own."""
    found = {}
    for path in lessons():
        notebook, number = read_notebook(path.read_bytes()), number_of(path)
        names = dict(checked_names(notebook))
        answers = {e: names[e] for e in EXERCISES if e in names and e.startswith(f"{number}.")}
        title = notebook.text.partition("\n")[0].strip("# ")
        if answers:  # the introduction has no exercise
            found[_normalize_number(number)] = Lesson(number, path.stem, title, answers)
    for exercise in custom_exercises:
        number, _, name = exercise.partition(".")
        custom = Lesson(number, number, number, {}, is_custom=True)
        found.setdefault(_normalize_number(number), custom).answers[exercise] = name
    return list(found.values())


def choose_lessons(available: list[Lesson], typed: Sequence[str]) -> list[Lesson]:
    """The lessons that `--lessons` names, as "2", "02,03", "a" or "H1", in the course's order."""
    words = " ".join(typed).replace(",", " ").split()
    for word in words or [""]:
        if not any(
            _normalize_number(word) == _normalize_number(lesson.number) for lesson in available
        ):
            raise InputError(
                f"--lessons has {word!r}, which is no lesson. Give some of these, with spaces "
                f"between them: {' '.join(lesson.number for lesson in available)}"
            )
    return [
        lesson
        for lesson in available
        if _normalize_number(lesson.number) in map(_normalize_number, words)
    ]


def checked_names(notebook: Notebook) -> list[tuple[str, str]]:
    """The exercise and the answer's name in each of a notebook's `check` calls."""
    return _CHECK.findall("\n".join(notebook.code.values()))


def lessons_in(
    notebook: Notebook, available: list[Lesson], requested: list[Lesson]
) -> list[Lesson]:
    """The lesson that `notebook` is a copy of, or several if they were pasted together.

    A lesson is recognised by its title or by a `check` call, and failing that by the names of its
    answers. Any notebook may define a `train`, and a wrong guess would raise the whole class's
    `out_of`. So names alone identify only lessons 00 to 11 and the `requested` ones.

    A teacher's notebook is always recognised by names: it has no known title and no `check` call,
    and it may have started as a copy of a lesson.
    """
    code = "\n".join(notebook.code.values())
    defined = set(re.findall(r"^[ \t]*(?:def|class)\s+(\w+)", code, re.MULTILINE))
    checked = {exercise for exercise, name in checked_names(notebook) if name in defined}
    headings = {line.strip("# ") for line in notebook.text.splitlines()}
    known = [
        lesson
        for lesson in available
        if not lesson.is_custom and (lesson.title in headings or checked & set(lesson.answers))
    ]

    def is_guessed(lesson: Lesson) -> bool:
        names = set(lesson.answers.values())  # the stages of an assignment share one
        is_candidate = not known and (lesson.number in _FIRST_TWELVE or lesson in requested)
        return (lesson.is_custom or is_candidate) and 2 * len(defined & names) > len(names)

    return [lesson for lesson in available if lesson in known or is_guessed(lesson)]


def _normalize_number(number: str) -> str:
    return re.sub(r"^0+(?=\d)", "", number).casefold()
