"""Says whose a file is, from its path. In doubt, two files belong to two students."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .course import Lesson
from .finding import File, Parts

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


def of_folder(name: str) -> Student:
    return Student(re.sub(r"(?i)\.zip$", "", name))


@dataclass(frozen=True)
class Owners:
    """What it takes to tell whose a file is."""

    level: int
    lessons: list[Lesson]
    submitters: Mapping[Parts, tuple[Student, ...]]  # by a submission's path, from `downloads`

    def of(self, file: File, *, is_notebook: bool) -> tuple[Student, ...]:
        """Those whom a platform names, or else the one in the path's part number `level`.

        Nobody for a stray file, such as the teacher's list of the class.
        """
        if file.is_clutter or file.is_metadata:
            return ()
        for n in range(1, len(file.parts) + 1):
            if group := self.submitters.get(file.parts[:n]):
                return group
        if len(file.parts) > self.level or (file.is_folder and len(file.parts) == self.level):
            return (of_folder(file.parts[self.level - 1]),)
        if not is_notebook and not re.search(r"(?i)\.(ipynb|zip)\b", file.parts[-1]):
            return ()
        return (Student(self._without_lesson(file.parts)),)

    def _without_lesson(self, parts: Parts) -> str:
        stem = name = _EXTENSIONS.sub("", parts[-1])
        for lesson in self.lessons:
            pattern = re.escape(lesson.stem)
            if lesson.is_own:  # "lab" is no part of "Alaba"
                pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
            name = re.sub(pattern, "", name, flags=re.IGNORECASE)
        name = name.strip(" _-") if name != stem else name
        if re.fullmatch(r"(?i)(copy( of)?)?[ _-]*(\(\d+\)|\d?)", name):  # no name, only a lesson's
            return "/".join([*parts[:-1], stem])
        return name
