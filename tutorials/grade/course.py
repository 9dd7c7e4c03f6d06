"""What there is to grade: the package's own lessons, and a teacher's exercises."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..checks import EXERCISES
from ..handout import lessons, number_of
from .errors import InputError
from .reading import Notebook, read_notebook

_CHECK = re.compile(r"""\bcheck\(\s*["']([^"']+)["']\s*,\s*(\w+)\s*,?\s*\)""")
_FIRST_TWELVE = [f"{number:02}" for number in range(12)]


@dataclass(frozen=True)
class Lesson:
    number: str  # "02", "A" or "H1", or the name of a teacher's notebook
    stem: str  # of its file
    title: str
    answers: dict[str, str]  # exercise -> the name of the function or class that answers it
    is_own: bool = False  # a teacher's notebook


def course(own_exercises: Sequence[str] = ()) -> list[Lesson]:
    """The lessons with the exercises that a teacher has added, and then the teacher's notebooks."""
    found = {}
    for path in lessons():
        notebook, number = read_notebook(path.read_bytes()), number_of(path)
        names = dict(checked_names(notebook))
        answers = {e: names[e] for e in EXERCISES if e in names and e.startswith(f"{number}.")}
        title = notebook.text.partition("\n")[0].strip("# ")
        found[_key(number)] = Lesson(number, path.stem, title, answers)
    for exercise in own_exercises:
        number, _, name = exercise.partition(".")
        own = Lesson(number, number, number, {}, is_own=True)
        found.setdefault(_key(number), own).answers[exercise] = name
    return list(found.values())


def choose(among: list[Lesson], typed: Sequence[str]) -> list[Lesson]:
    """The lessons that a teacher means by "2", "02,03", "a" or "H1", in the course's order."""
    words = " ".join(typed).replace(",", " ").split()
    for word in words or [""]:
        if not any(_key(word) == _key(lesson.number) for lesson in among):
            raise InputError(
                f"--lessons has {word!r}, which is no lesson. Give some of these, with spaces "
                f"between them: {' '.join(lesson.number for lesson in among)}"
            )
    return [lesson for lesson in among if _key(lesson.number) in map(_key, words)]


def checked_names(notebook: Notebook) -> list[tuple[str, str]]:
    """The exercise and the answer's name in each of a notebook's `check` calls."""
    return _CHECK.findall("\n".join(notebook.code.values()))


def lessons_in(notebook: Notebook, among: list[Lesson], named: list[Lesson]) -> list[Lesson]:
    """The lesson that this is a copy of, or several if they were pasted together.

    A lesson is known by its title or by a checked answer, and failing that by its answers' names.
    Any notebook may define a `train`, and a wrong guess would raise the whole class's `out_of`. So
    names alone tell only the first twelve lessons, and those that the teacher has `named`.
    A teacher's notebook has no known title and no `check`, and may have begun as a lesson's copy.
    """
    code = "\n".join(notebook.code.values())
    defined = set(re.findall(r"^[ \t]*(?:def|class)\s+(\w+)", code, re.MULTILINE))
    checked = {exercise for exercise, name in checked_names(notebook) if name in defined}
    headings = {line.strip("# ") for line in notebook.text.splitlines()}
    known = [
        lesson
        for lesson in among
        if not lesson.is_own and (lesson.title in headings or checked & set(lesson.answers))
    ]

    def is_guessed(lesson: Lesson) -> bool:
        names = set(lesson.answers.values())  # the stages of an assignment share one
        is_candidate = not known and (lesson.number in _FIRST_TWELVE or lesson in named)
        return (lesson.is_own or is_candidate) and 2 * len(defined & names) > len(names)

    return [lesson for lesson in among if lesson in known or is_guessed(lesson)]


def _key(number: str) -> str:
    return re.sub(r"^0+(?=\d)", "", number).casefold()
