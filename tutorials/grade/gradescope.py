"""Reads who handed in what from a Gradescope export, whose folders are only numbered."""

import re
from collections.abc import Sequence
from typing import Any

from .errors import InputError
from .students import Student
from .submissions import File, Parts, printable

_EXPORT = re.compile(r"assignment_\d+_export")
_SUBMISSION = re.compile(r"submission_\d+")
_DOCUMENT_MARKER = re.compile(rb"^(---|\.\.\.)[ \t\r]*$", re.MULTILINE)  # stray ones break YAML
_FIX = "Export the submissions from Gradescope again."


def read_submitters(files: Sequence[File]) -> dict[Parts, tuple[Student, ...]]:
    """Map each submission's path to its students. An unlisted one is named by its folder."""
    metadata = {file.parts[:-1]: file for file in files if file.is_metadata}
    listed: dict[Parts, dict[str, tuple[Student, ...]]] = {}  # by the export's path
    found = {}
    for file in files:
        for n, part in enumerate(file.parts):
            export = file.parts[:n]
            is_export = export in metadata or any(map(_EXPORT.match, export[-1:]))
            if is_export and _SUBMISSION.match(part):
                if export not in listed:
                    listed[export] = (
                        _parse_submitters(metadata[export]) if export in metadata else {}
                    )
                found[(*export, part)] = listed[export].get(part) or (Student(part),)
                break  # the students chose all deeper names
    return found


def _parse_submitters(file: File) -> dict[str, tuple[Student, ...]]:
    try:
        return {
            name: tuple(dict.fromkeys(map(_student, submission[":submitters"])))
            for name, submission in _load(file).items()
        }
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f"{file.path} does not give `:submitters:`, each with a `:name:`, for every "
            f"submission. {_FIX}"
        ) from None


def _student(submitter: dict[str, str]) -> Student:
    """Parse one submitter. The keys are Ruby symbols, so they begin with a colon."""
    name, sid, email = (
        printable(submitter.get(key, "").strip()) for key in (":name", ":sid", ":email")
    )
    if not (name or sid or email):
        raise KeyError(":name")
    return Student(name or email or sid, sid or email, "Gradescope", email)


def _load(file: File) -> Any:
    if file.problem:
        raise InputError(f"{file.path}, which has the students' names: {file.problem}. {_FIX}")
    try:
        import yaml  # type: ignore[import-untyped,unused-ignore]
    except ModuleNotFoundError:
        raise InputError(f"Reading {file.path} needs PyYAML. Run: pip install pyyaml") from None
    try:
        # This loader builds no objects and leaves each value as text: the id 0123 is not octal.
        return yaml.load(_DOCUMENT_MARKER.sub(b"", file.content), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{file.path} is damaged: {error}\n{_FIX}") from None
