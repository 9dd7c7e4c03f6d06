"""Finds the submissions that Moodle, Canvas or Gradescope named, and the students behind each.

Students name their files as they like, so a path inside one submission is never treated as another
submission.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from . import canvas
from .gradebook import Gradebook
from .gradebook_update import has_row
from .gradescope import read_submitters
from .students import Student, student_from_folder
from .submissions import File, Parts

_MOODLE = re.compile(r"(?P<name>.+?)(_(?P<id>\d+))?_assignsubmission_")  # no id: the default group


def find_submitters(
    files: Sequence[File], level: int, book: Gradebook | None
) -> dict[Parts, tuple[Student, ...]]:
    """Map the path of each submission to its students."""
    entries: dict[Parts, set[str]] = defaultdict(set)
    for file in files:
        for n, part in enumerate(() if file.is_ignored else file.parts):
            entries[file.parts[:n]].add(part)
    candidates = {
        path[:level] for path in entries if len(path) >= level
    }  # possible student folders
    roster = {row.id: row.name for row in book.rows} if book and book.platform == "Canvas" else {}

    def walk(folder: Parts) -> Iterator[tuple[Parts, Student]]:
        if len(folder) == level and book and has_row(student_from_folder(folder[-1]), book):
            yield folder, student_from_folder(folder[-1])
            return
        may_be_student_folder = len(folder) >= level and len(candidates) > 1
        named = canvas.students_from_file_names(
            entries[folder], roster, may_be_student_folder=may_be_student_folder
        )
        for name in sorted(entries[folder]):
            match, student = _MOODLE.match(name), named.get(name)
            # Either platform's pattern may turn up in the part that the student chose.
            if match and (student is None or not re.search(r"_\d+_\d+_", match[0])):
                student = Student(match["name"], match["id"] or "", "Moodle")
            if student is not None:
                yield (*folder, name), student
            elif (*folder, name) in entries:
                yield from walk((*folder, name))

    found = dict(walk(()))
    # A single Moodle folder inside one of several student folders is that student's upload,
    # and not the download of a whole class.
    on_moodle = {path: each for path, each in found.items() if each.platform == "Moodle"}
    is_stray = len(set(on_moodle.values())) == 1 and all(len(path) > level for path in on_moodle)
    if is_stray and len(candidates) > 1:
        found = {path: each for path, each in found.items() if path not in on_moodle}

    def is_inside_submission(file: File) -> bool:
        return any(file.parts[:n] in found for n in range(len(file.parts)))

    others = [file for file in files if not (file.is_metadata and is_inside_submission(file))]
    return {path: (student,) for path, student in found.items()} | read_submitters(others)
