"""Loads a teacher's file of checks, in which `CHECKS` maps "lesson.answer" to a function."""

import ast
import inspect
import marshal
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from ..checks import EXERCISES
from .errors import InputError
from .installed_paths import module_paths

Check = Callable[[Any], object]

_PSEUDO_FILENAME = "<private checks>"  # keeps tracebacks from quoting the checks' source
_EXERCISE = re.compile(r"[^\W_][\w-]*\.[^\W\d]\w*")
_EXAMPLE = 'CHECKS = {"lab1.entropy": check_entropy}'
_LISTING_FUNCTIONS = {"glob", "iglob", "iterdir", "listdir", "rglob", "scandir", "walk"}
_DATA_FILES_ADVICE = (
    "In the sandbox, a check reads only the files and folders beside it whose names it spells "
    'out. Put its data in a folder, and write Path(__file__).parent / "cases".'
)


@dataclass(frozen=True)
class PrivateChecks:
    """A snapshot of the teacher's file. Workers get its bytecode, and never its source."""

    path: Path
    bytecode: bytes
    exercises: tuple[str, ...] = ()
    # What a sandbox must let the checks read:
    modules: tuple[Path, ...] = ()
    data: tuple[Path, ...] = ()
    has_unnamed_data: bool = False  # whether it uses `__file__` but names no data to expose

    def load(self) -> dict[str, Check]:
        module = sys.modules["_private_checks"] = ModuleType("_private_checks")
        module.__file__ = str(self.path)
        exec(marshal.loads(self.bytecode), vars(module))
        checks: dict[str, Check] = vars(module).get("CHECKS", {})
        return checks

    def explain_failure(self, error: str) -> str:
        return f"{self.path} cannot run while grading: {error}. {_DATA_FILES_ADVICE}"


def read_checks(path: Path) -> PrivateChecks:
    """Compile and validate the teacher's file, and find the modules and data that it needs."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a Python file.") from None
    imported_before = set(sys.modules)
    try:
        # Under `python -O`, every `assert` would be dropped and every answer right.
        code = compile(source, _PSEUDO_FILENAME, "exec", optimize=0)
        private = PrivateChecks(path.resolve(), marshal.dumps(code))
        checks = private.load()
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = [f", line {frame.lineno}" for frame in frames if frame.filename == _PSEUDO_FILENAME]
        raise InputError(
            f"{path}{''.join(where[-1:])}: {type(error).__name__}: {error}. "
            "Correct it, so that Python can run the file."
        ) from None
    if not isinstance(checks, dict) or not checks:
        raise InputError(f"{path} lists no checks. End it with a dict such as {_EXAMPLE}.")
    for name, check in checks.items():
        if problem := _problem(name, check):
            raise InputError(f"In {path}, {name!r} {problem}.")
    nodes = list(ast.walk(ast.parse(source)))
    modules = module_paths({*sys.modules, *_imports(nodes)} - imported_before)
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    data = sorted(set(_data_files(nodes, private.path))) if "__file__" in names else []
    # A check that lists a hidden folder would find no cases, and pass every answer.
    is_named = any(map(Path.is_dir, data)) if names & _LISTING_FUNCTIONS else bool(data)
    return replace(
        private,
        exercises=tuple(checks),
        modules=tuple(modules),
        data=tuple(data),
        has_unnamed_data="__file__" in names and not is_named,
    )


def _imports(nodes: list[ast.AST]) -> Iterator[str]:
    """The packages that the file imports, even if only inside a check."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _data_files(nodes: list[ast.AST], checks: Path) -> Iterator[Path]:
    """The files and folders next to `checks` whose names appear in it as string literals."""
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value.lstrip("/")  # as in f"{folder}/cases.json"
            path = Path(os.path.normpath(checks.parent / name))
            if checks.parent in path.parents and path != checks and os.path.exists(path):
                yield path


def _problem(name: object, check: Check) -> str:
    if not isinstance(name, str) or not _EXERCISE.fullmatch(name):
        return (
            "names no exercise. Give a lesson or your notebook, a dot, and the function or class "
            f"that students write: {_EXAMPLE}"
        )
    if name in EXERCISES:
        return "is an exercise of the course, whose check cannot be replaced. Rename yours"
    try:
        inspect.signature(check).bind("answer")
    except (TypeError, ValueError):
        return "has no check. Give a function whose one argument is the student's answer"
    return ""
