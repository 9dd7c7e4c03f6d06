"""Lists every submitted file. Zip files are read in memory, and nothing is ever unpacked."""

import io
import os
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

Parts = tuple[str, ...]
_Member = tuple[Parts, zipfile.ZipInfo]

MAX_MEGABYTES = 200
_MAX_NESTED_ZIPS = 3
_METADATA = "submission_metadata.yml"  # Gradescope's list of who handed in what
_NOTEBOOK = re.compile(r"(\.ipynb|\.json|\.txt|^[^.]*)$|\.ipynb\b", re.IGNORECASE)
_ARCHIVE = re.compile(r"\.(7z|bz2|gz|rar|tar|tgz|xz|zip)$", re.IGNORECASE)
_IGNORED = re.compile(
    r"\._.*|\.(?!.*_assignsubmission_).*"  # Moodle's folder for the group ".NET" is not hidden
    r"|__MACOSX|__pycache__|site-packages|venv|Thumbs\.db|desktop\.ini"
)


@dataclass(frozen=True)
class File:
    parts: Parts  # the path relative to the submissions. A zip file counts as a folder
    content: bytes = b""
    problem: str = ""  # why it cannot be graded
    is_ignored: bool = False  # an automatic copy, or a hidden or system file
    is_folder: bool = False

    @property
    def path(self) -> str:
        return "/".join(self.parts)

    @property
    def is_metadata(self) -> bool:
        return self.parts[-1:] == (_METADATA,)


def find_files(root: Path, level: int = 1) -> Iterator[File]:
    """Yield every file in `root`, which is a folder, a zip file or a single notebook.

    Symbolic links are followed down to the `level` that names the students. A deeper link was made
    by a student, and could point to another student's work or to the teacher's files.
    """
    if root.is_dir():
        yield from _walk_folder(root.resolve(), (), level)
    elif root.suffix.lower() == ".zip":
        yield from _walk_zip(root, (), root.stem, depth=1)
    else:
        yield from _read_file((printable(root.name),), partial(_open, root), depth=0)


def printable(text: str) -> str:
    """Normalise `text` to Unicode NFC, and escape control codes and undecodable bytes."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c
        for c in unicodedata.normalize("NFC", text)
    )


def _walk_folder(folder: Path, parent_parts: Parts, level: int) -> Iterator[File]:
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        yield File(parent_parts, problem=f"cannot be read: {error.strerror}", is_folder=True)
        return
    if parent_parts and all(_IGNORED.fullmatch(path.name) for path in paths):
        yield File(parent_parts, problem="a folder with no work in it", is_folder=True)
    for path in paths:
        parts = (*parent_parts, printable(path.name))
        if _IGNORED.fullmatch(path.name):
            yield _ignored_file(parts)
        elif len(parts) > level and os.path.islink(path):
            yield File(parts, problem="a link, which is not followed. Hand in the file itself")
        elif os.path.isfile(path):
            yield from _read_file(parts, partial(_open, path), depth=0)
        elif not os.path.isdir(path):
            yield File(parts, problem="cannot be read: a broken link, or no ordinary file")
        elif any(path.samefile(parent) for parent in path.parents):
            yield File(parts, problem="a link to a folder above it")
        else:
            yield from _walk_folder(path, parts, level)


def _read_file(parts: Parts, opener: Callable[[], IO[bytes]], depth: int) -> Iterator[File]:
    name = parts[-1]
    is_zip = name.lower().endswith(".zip") and depth < _MAX_NESTED_ZIPS
    if not is_zip and _ARCHIVE.search(name):
        yield File(parts, problem="an archive that the grader does not open. Unpack it")
        return
    if not is_zip and name != _METADATA and not _NOTEBOOK.search(name):
        yield File(parts, problem="not a notebook")
        return
    try:
        with opener() as file:
            content = file.read(MAX_MEGABYTES * 10**6 + 1)
    except Exception as error:  # each compression method raises different exceptions
        locked = isinstance(error, RuntimeError) and "password" in str(error)
        reason = "it has a password" if locked else getattr(error, "strerror", None) or error
        yield File(parts, problem=f"cannot be read: {reason}")
        return
    if len(content) > MAX_MEGABYTES * 10**6:
        fix = "Unpack it" if is_zip else "Clear its outputs"
        yield File(parts, problem=f"larger than {MAX_MEGABYTES} MB. {fix}")
    elif is_zip:
        yield from _walk_zip(io.BytesIO(content), parts, name[:-4], depth + 1)
    else:
        yield File(parts, content)


def _walk_zip(
    source: Path | IO[bytes], parent_parts: Parts, stem: str, depth: int
) -> Iterator[File]:
    try:
        archive = zipfile.ZipFile(source)
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        yield File(
            parent_parts or (printable(f"{stem}.zip"),), problem=f"cannot be unzipped: {error}"
        )
        return
    with archive:
        members = _strip_top_folder(
            [(_member_path(each), each) for each in archive.infolist()], stem
        )
        nonempty_folders = {path[:n] for path, _ in members for n in range(len(path))}
        if parent_parts and not nonempty_folders:
            yield File(parent_parts, problem="an empty zip file")
        for path, member in sorted(members, key=lambda pair: pair[0]):
            if any(map(_IGNORED.fullmatch, path)):
                if not member.is_dir():
                    yield _ignored_file(parent_parts + path)
            elif path and not member.is_dir():
                yield from _read_file(parent_parts + path, partial(archive.open, member), depth)
            elif path and path not in nonempty_folders:
                yield File(
                    parent_parts + path, problem="a folder with no work in it", is_folder=True
                )


def _member_path(member: zipfile.ZipInfo) -> Parts:
    name = member.filename
    if not member.flag_bits & 0x800:  # macOS writes UTF-8 without setting the flag that says so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return tuple(printable(part) for part in re.split(r"[/\\]", name) if part.strip("."))


def _strip_top_folder(members: list[_Member], stem: str) -> list[_Member]:
    """Remove the top folder from the paths if it has the zip file's name and holds everything."""
    wrapper = (printable(stem),)
    work = [(path, each) for path, each in members if path and not _IGNORED.fullmatch(path[0])]
    if not all(path[:1] == wrapper and (len(path) > 1 or each.is_dir()) for path, each in work):
        return members
    return [(path[1:] if path[:1] == wrapper else path, each) for path, each in members]


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _ignored_file(parts: Parts) -> File:
    return File(parts, problem="an automatic copy, or a hidden or system file", is_ignored=True)
