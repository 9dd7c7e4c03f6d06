"""Identifies a file's student from its path. In doubt, two files belong to two students."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .course import Lesson
from .submissions import File, Parts

Platform = Literal["Canvas", "Gradescope", "Moodle"]

_EXTENSIONS = re.compile(r"(\.(ipynb|json|txt|zip))+$", re.IGNORECASE)


@dataclass(frozen=True)
class Student:
    name: str
    id: str = ""  # on the platform
    platform: Platform | None = None
    email: str = ""

    def __str__(self) -> str:
        return f"{self.name} ({self.id})" if self.id else self.name


def student_from_folder(name: str) -> Student:
    return Student(re.sub(r"(?i)\.zip$", "", name))


@dataclass(frozen=True)
class Owners:
    """Maps submitted files to their students."""

    level: int
    lessons: list[Lesson]
    submitters: Mapping[Parts, tuple[Student, ...]]  # the result of `find_submitters`

    def of(self, file: File, *, is_notebook: bool) -> tuple[Student, ...]:
        """The students that a platform lists for the file, or else the one named at `level`.

        A stray file, such as the teacher's class list, has no students.
        """
        if file.is_ignored or file.is_metadata:
            return ()
        for n in range(1, len(file.parts) + 1):
            if group := self.submitters.get(file.parts[:n]):
                return group
        if len(file.parts) > self.level or (file.is_folder and len(file.parts) == self.level):
            return (student_from_folder(file.parts[self.level - 1]),)
        if not is_notebook and not re.search(r"(?i)\.(ipynb|zip)\b", file.parts[-1]):
            return ()
        return (Student(self._without_lesson(file.parts)),)

    def _without_lesson(self, parts: Parts) -> str:
        stem = name = _EXTENSIONS.sub("", parts[-1])
        for lesson in self.lessons:
            pattern = re.escape(lesson.stem)
            if lesson.is_custom:  # match whole words, so that "lab" is not cut out of "Alaba"
                pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
            name = re.sub(pattern, "", name, flags=re.IGNORECASE)
        name = name.strip(" _-") if name != stem else name
        if re.fullmatch(r"(?i)(copy( of)?)?[ _-]*(\(\d+\)|\d?)", name):  # no student's name is left
            return "/".join([*parts[:-1], stem])
        return name
