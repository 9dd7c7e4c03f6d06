"""Parses the user ids in Canvas's file names: `name_[LATE_]user_attachment_original`.

A name that a student typed can match the same pattern, as `cs_101_123456_ana.ipynb` does. So all
the names in a folder are judged together, and compared with Canvas's gradebook if there is one.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .name_matching import same_letters
from .students import Student

_NUMBERS = r"_(?:LATE_|late_)?(?P<user>[1-9]\d*)_(?P<attachment>[1-9]\d*)_"
_FIRST_NUMBERS = re.compile(rf"(?P<name>.+?){_NUMBERS}")
_GROUP = re.compile(rf"(?P<name>(?:[^_]*[^_\d][^_]*_)+?\d+){_NUMBERS}")  # such as team_101
_DATE = re.compile(r"20[0-3]\d((0[1-9]|1[0-2])[0-3]\d)?")


@dataclass(frozen=True)
class _ParsedName:
    name: str
    user: str
    attachment: str

    @property
    def is_plausible(self) -> bool:
        return len(self.attachment) >= 5 and not _DATE.fullmatch(self.user)

    def agrees_with(self, roster: Mapping[str, str]) -> bool:
        return self.user in roster and same_letters(self.name, roster[self.user])


def students_from_file_names(
    names: Collection[str], roster: Mapping[str, str], *, may_be_student_folder: bool
) -> dict[str, Student]:
    """Map each file name in one folder to its student. Empty if Canvas did not name the files.

    `roster` maps the gradebook's ids to names. More evidence is required if the folder may be a
    single student's submission, since that student chose the names in it.
    """
    parsed = {name: each for name in names if (each := _parse(name, roster))}
    likely = [p for p in parsed.values() if p.is_plausible or p.user in roster]
    is_class = len({p.name for p in likely}) > 1 and len({p.user for p in likely}) > 1
    is_single = len(likely) == len(parsed) == 1 or all(
        _GROUP.match(name) and p.user in roster for name, p in parsed.items()
    )
    if not (
        any(each.agrees_with(roster) for each in likely)
        or (is_class and 2 * len(parsed) > len(names))
        or (not may_be_student_folder and (is_class or is_single))
    ):
        return {}
    return {name: Student(p.name, p.user, "Canvas") for name, p in parsed.items()}


def _parse(name: str, roster: Mapping[str, str]) -> _ParsedName | None:
    """Split a file name into the student's name, user id and attachment id, or return None.

    Three numbers in a row are ambiguous: either the first ends a group's name, or the last begins
    the original file name.
    """
    first, group = (
        _ParsedName(*match.group("name", "user", "attachment")) if match else None
        for match in (_FIRST_NUMBERS.match(name), _GROUP.match(name))
    )
    if first is None or group is None or first.agrees_with(roster):
        return first
    looks_like_group = len(first.user) <= 3 and int(group.attachment) > max(int(group.user), 9999)
    return group if group.user in roster or looks_like_group else first
