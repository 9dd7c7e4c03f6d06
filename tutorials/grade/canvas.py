"""Reads the user ids in the names of Canvas's files: `name_[LATE_]user_attachment_original`.

Names that people type can look the same, as `cs_101_123456_ana.ipynb` does. So a folder's names are
judged together, and against Canvas's gradebook if there is one.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .names import letters
from .students import Student

_NUMBERS = r"_(?:LATE_|late_)?(?P<user>[1-9]\d*)_(?P<attachment>[1-9]\d*)_"
_FIRST_NUMBERS = re.compile(rf"(?P<name>.+?){_NUMBERS}")
_GROUP = re.compile(rf"(?P<name>(?:[^_]*[^_\d][^_]*_)+?\d+){_NUMBERS}")  # such as team_101
_DATE = re.compile(r"20[0-3]\d((0[1-9]|1[0-2])[0-3]\d)?")


@dataclass(frozen=True)
class _Reading:
    name: str
    user: str
    attachment: str

    @property
    def is_plausible(self) -> bool:
        return len(self.attachment) >= 5 and not _DATE.fullmatch(self.user)

    def agrees_with(self, roster: Mapping[str, str]) -> bool:
        return self.user in roster and letters(self.name) == letters(roster[self.user])


def read_names(
    names: Collection[str], roster: Mapping[str, str], *, may_be_a_students: bool
) -> dict[str, Student]:
    """The students of the files in one folder, or none if Canvas did not name them.

    `roster` gives the gradebook's names by id. A folder that may be one student's needs more proof.
    """
    readings = {name: reading for name in names if (reading := _read(name, roster))}
    likely = [r for r in readings.values() if r.is_plausible or r.user in roster]
    is_class = len({r.name for r in likely}) > 1 and len({r.user for r in likely}) > 1
    is_single = len(likely) == len(readings) == 1 or all(
        _GROUP.match(name) and r.user in roster for name, r in readings.items()
    )
    if not (
        any(reading.agrees_with(roster) for reading in likely)
        or (is_class and 2 * len(readings) > len(names))
        or (not may_be_a_students and (is_class or is_single))
    ):
        return {}
    return {name: Student(r.name, r.user, "Canvas") for name, r in readings.items()}


def _read(name: str, roster: Mapping[str, str]) -> _Reading | None:
    """Of three numbers in a row, the first may end a group's name, or the last begin the file's."""
    first, group = (
        _Reading(*match.group("name", "user", "attachment")) if match else None
        for match in (_FIRST_NUMBERS.match(name), _GROUP.match(name))
    )
    if first is None or group is None or first.agrees_with(roster):
        return first
    has_groups_shape = len(first.user) <= 3 and int(group.attachment) > max(int(group.user), 9999)
    return group if group.user in roster or has_groups_shape else first
