"""Reads a CSV file, and writes it back with only the chosen cells changed."""

import codecs
import csv
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import InputError

RESAVE_ADVICE = 'Give the file as it was exported, or save it as "CSV UTF-8".'
_KEEP_BYTES = "surrogateescape"  # preserves bytes that are not UTF-8, as in Excel's plain CSV


@dataclass(frozen=True)
class Table:
    path: Path
    rows: list[list[str]]  # the first has the headings
    separator: str
    encoding: str

    @property
    def headings(self) -> list[str]:
        return [heading.strip() for heading in self.rows[0]]

    def column(self, heading: str) -> int | None:
        """The index of the column with this heading, ignoring case, or None."""
        found = [
            n
            for n, each in enumerate(self.headings)
            if normalize_text(each) == normalize_text(heading)
        ]
        if len(found) > 1:
            raise InputError(f"{self.path} has two columns {heading!r}. Delete or rename one.")
        return found[0] if found else None

    def cell(self, row: int, column: int | None) -> str:
        cells = self.rows[row]
        return cells[column].strip() if column is not None and column < len(cells) else ""

    def cell_under(self, heading: str, row: int) -> str:
        return self.cell(row, self.column(heading))

    def with_values(self, column: int, values: Mapping[int, str]) -> bytes:
        """The file's bytes, with `values`, keyed by row index, written into `column`."""
        rows = [list(row) for row in self.rows]
        for row, value in values.items():
            rows[row] += [""] * (column + 1 - len(rows[row]))
            rows[row][column] = value
        text = io.StringIO()
        csv.writer(text, delimiter=self.separator).writerows(rows)
        return text.getvalue().encode(self.encoding, _KEEP_BYTES)


def read_table(path: Path) -> Table:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a CSV file.") from None
    text = content.decode("utf-8-sig", _KEEP_BYTES)
    first = re.search("[,;\t:]", text)  # Moodle's four separators. No first heading has one
    if first is None or "\0" in text:
        raise InputError(f"{path} is not a CSV file: it begins with {text[:20]!r}. {RESAVE_ADVICE}")
    csv.field_size_limit(max(len(text), csv.field_size_limit()))  # a worksheet may hold essays
    rows: list[list[str]] = []
    try:
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=first[0], strict=True):
            rows.append(row)
    except csv.Error as error:
        raise InputError(f"{path}, row {len(rows) + 1}: {error}. {RESAVE_ADVICE}") from None
    encoding = "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
    return Table(path, rows, first[0], encoding)


def normalize_text(text: str) -> str:
    """`text` in lower case and with single spaces, for comparing."""
    return " ".join(text.casefold().split())
