"""`python -m batchers.tutorials.grade SUBMISSIONS`: points and feedback for a class."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from .course import choose_lessons, course
from .errors import InputError
from .gradebook import read_gradebook
from .gradebook_update import require_matching_student
from .installed_paths import installed_paths
from .private_checks import read_checks
from .sandbox import Sandbox
from .students import Owners
from .submissions import find_files
from .submitters import find_submitters


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if not 0 < options.timeout <= 86_400:
        parser.error(f"--timeout is {options.timeout:g}. Give seconds, above 0 and up to 86400.")
    if options.level < 1:
        parser.error(f"--level is {options.level}. Give 1 or more.")
    if options.column is not None and options.gradebook is None:
        parser.error(f"--column is {options.column!r}, which needs --gradebook too.")
    try:
        _grade(options)
    except InputError as error:
        sys.exit(str(error))


def _grade(options: argparse.Namespace) -> None:
    try:
        from .grading import grade_files, require_common_lessons, separate_same_named_students
        from .reporting import not_graded, write_reports
        from .runner import Runner
    except ModuleNotFoundError as error:
        sys.exit(f"The grader needs {error.name}. Run: pip install ipython psutil")
    root, out = options.submissions, options.out
    installed = installed_paths()  # listed before the teacher's checks import further modules
    private = read_checks(options.checks) if options.checks else None
    lessons = course(private.exercises if private else ())
    requested = choose_lessons(lessons, options.lessons) if options.lessons else []
    book = read_gradebook(options.gradebook, options.column) if options.gradebook else None
    _prepare_output_folder(root, out)
    # A first pass finds out who handed in work. It keeps no notebook's content in memory.
    files = [
        file if file.is_metadata else replace(file, content=b"")
        for file in find_files(root, options.level)
    ]
    owners = Owners(options.level, lessons, find_submitters(files, options.level, book))
    if book is not None:
        require_matching_student(
            book, {s for file in files for s in owners.of(file, is_notebook=False)}
        )
        if not requested:
            require_common_lessons(root, owners)

    sandbox = None
    if not options.no_sandbox:
        hidden = [root, out, options.gradebook, options.checks]
        sandbox = Sandbox(installed, [path for path in hidden if path is not None])
        if private is not None and private.has_unnamed_data:
            raise InputError(private.explain_failure("it looks for files that it does not name"))
        for path in private.data if private else ():
            print(f"The checks can read {path}, and so can the answers that they judge.")
    if private is not None:
        with closing(Runner(options.timeout, private, sandbox)) as runner:
            runner.start()  # fails now if the checks cannot load in a worker

    results = []
    for result in grade_files(root, owners, requested, private, options.timeout, sandbox):
        results.append(result)
        for marks in result.marks:
            print(f"{marks.points} of {len(marks.verdicts)}  {result.path}", flush=True)
    if not any(result.marks for result in results):
        heading = f"{root} holds no notebook of the course that could be graded."
        sys.exit("\n  ".join([heading, *not_graded(results)]))
    results = separate_same_named_students(results, options.level)
    handed_in = [marks.lesson for result in results for marks in result.marks]
    counted = requested or [lesson for lesson in lessons if lesson in handed_in]
    try:
        summary = write_reports(results, counted, book, out)
    except OSError as error:
        sys.exit(f"Could not write the results to {out}: {error.strerror}. Give another --out.")
    tables = "grades.csv, gradebook.csv" if book else "grades.csv"
    print(f"\n{summary}\n\nWritten to {out}: {tables}, summary.txt and feedback/")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m batchers.tutorials.grade",
        description="Grade the course's notebooks with the package's own checks. Each notebook "
        "runs in a sandbox, which needs Linux and bubblewrap.",
    )
    parser.add_argument(
        "submissions",
        type=_path,
        metavar="SUBMISSIONS",
        help="a folder or a zip file, with a folder or a file for each student, or a download "
        "from Moodle, Canvas or Gradescope. It is never modified",
    )
    parser.add_argument(
        "--out",
        type=_path,
        default=Path("grades"),
        metavar="DIR",
        help="a new or empty folder for the results (default: grades)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=20,
        metavar="S",
        help="seconds of CPU time for one answer, with the code that it needs. An assignment's "
        "stage gets its own time limit on top (default: 20)",
    )
    parser.add_argument(
        "--level",
        type=int,
        default=1,
        metavar="N",
        help="which part of a path names the student: 2 for week1/ana.ipynb or "
        "group/ana/lesson.ipynb (default: 1)",
    )
    parser.add_argument(
        "--lessons",
        nargs="+",
        action="extend",
        metavar="LESSON",
        help="the lessons to grade, such as 2 3 or A H1 (default: all that anyone handed in)",
    )
    parser.add_argument(
        "--gradebook",
        type=_path,
        metavar="CSV",
        help="a gradebook or grading worksheet that Moodle or Canvas exported. A copy with the "
        "grades is written beside the other results",
    )
    parser.add_argument(
        "--column",
        metavar="NAME",
        help="the gradebook's column to fill, if it has several columns of grades",
    )
    parser.add_argument(
        "--checks",
        type=_path,
        metavar="FILE",
        help='a Python file with checks of your own exercises: CHECKS = {"lab1.entropy": function}',
    )
    parser.add_argument(
        "--no-sandbox",
        action="store_true",
        help="run the students' code with your rights, so that it can read and change your files "
        "and everyone's marks. Use it in a container that holds nothing else, or for trusted work",
    )
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _prepare_output_folder(root: Path, out: Path) -> None:
    """Create the results folder, or exit with an error before any grading is done."""
    try:
        if not root.exists():
            sys.exit(f"There is no {root}. Give the folder or the zip file of the submissions.")
        if out.resolve().is_relative_to(root.resolve()):
            sys.exit(f"{out} lies among the submissions. Give an --out that is outside {root}.")
        if out.exists() and (out.is_file() or any(out.iterdir())):
            sys.exit(f"{out} exists, and is never overwritten. Move it, or give another --out.")
        (out / "feedback").mkdir(parents=True)  # tests that the folder is writable
        (out / "feedback").rmdir()
    except OSError as error:
        sys.exit(f"Cannot use {error.filename}: {error.strerror}. Give another folder.")


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the console cannot show
    for name in ("SIGTERM", "SIGHUP"):  # raise KeyboardInterrupt, so that cleanup runs
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        print("\nInterrupted. Run the command again to grade the class.", file=sys.stderr)
        sys.exit(130)
