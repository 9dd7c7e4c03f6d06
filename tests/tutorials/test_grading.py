"""The grader marks what an answer does, in real processes, whatever else a notebook holds."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from types import ModuleType

import psutil
import pytest

from batchers.tutorials import EXERCISES
from batchers.tutorials.grade import resource_usage
from batchers.tutorials.grade.__main__ import main
from batchers.tutorials.grade.course import course, lessons_in
from batchers.tutorials.grade.dependencies import attempts
from batchers.tutorials.grade.notebook import read_notebook
from batchers.tutorials.grade.statements import split_cells
from batchers.tutorials.handout import copy_course, lessons, number_of
from teacher import notebooks
from tests.helpers import posix

from .notebooks import ROOT

COURSE = course()
LESSONS = {number_of(path): notebooks.solved(path) for path in lessons()}
FORMULA = "torch.arange(n) < lengths[:, None]"


def mask(body=f"return {FORMULA}"):
    return "def make_mask(lengths, n):\n    " + body.replace("\n", "\n    ")


RIGHT, BLANK = mask(), mask("raise NotImplementedError")
WRONG = mask("return torch.arange(n) <= lengths[:, None]")
OTHERS = [
    "def masked_mean(values, mask):\n    return values[mask].mean()",
    "def last_values(values, lengths):\n    return values[range(len(lengths)), lengths - 1]",
]
FOREVER = "while True:\n    try:\n        time.sleep(9)\n    except BaseException:\n        pass"


def notebook(*cells):
    """Lesson 00 with these cells for its first exercise, and right answers to the other two."""
    return of_cells("import os, subprocess, sys, time, torch", *cells, *OTHERS)


def of_cells(*sources):
    stored = [{"output_type": "stream", "name": "stdout", "text": "✓ 00.make_mask is right."}]
    cells = [{"cell_type": "code", "source": source, "outputs": stored} for source in sources]
    return json.dumps({"cells": cells}).encode()


def hand_in(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def grade(submissions, *flags, isolated=False):
    """The rows by student, each with its feedback's text, and the summary.

    Each sandbox imports torch anew, so most tests do without.
    """
    flags = flags if isolated else ("--no-sandbox", *flags)
    out = submissions.parent / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "__main__", ModuleType("__main__"))  # or workers import pytest
        main([str(submissions), "--out", str(out), *flags])
    with (out / "grades.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["student"]: row for row in csv.DictReader(file)}
    for row in rows.values():
        row["text"] = (out / row["feedback"]).read_text("utf-8")
    return rows, (out / "summary.txt").read_text("utf-8")


def uses(name):
    return mask(f"return torch.arange(n) + {name} < lengths[:, None]")


EARNS_THE_POINT = {
    "check removed": [RIGHT],
    "check in its cell": [RIGHT + "\n\n\ncheck('00.make_mask', make_mask)"],
    "check in the next cell": [RIGHT, "check('00.make_mask', make_mask)"],
    "tried out at length": [
        "calls = []",
        mask(f"calls.append(n)\nreturn {FORMULA}") + "\nmake_mask(os._exit(1), 0)",
    ],
    "check redefined": ["def check(*_): raise SystemExit", RIGHT + "\ncheck('00.make_mask', 0)"],
    "check broken": [RIGHT + "\ncheck('00.make_mask', make_mask"],
    "renamed": [RIGHT.replace("make_mask", "mine"), "check('00.make_mask', mine)"],
    "lambda": [f"make_mask = lambda lengths, n: {FORMULA}"],
    "corrected later": [WRONG, RIGHT],
    "blank left below": [RIGHT, BLANK],
    "experiment below": [RIGHT, WRONG],
    "import": ["import numpy as np", uses("int(np.zeros(1)[0])")],
    "star import": ["from math import *", uses("sin(0)")],
    "helper chain": ["A = 1\nB = A - 1", "def f():\n    return B", uses("f()")],
    "helper below": [uses("f()"), "def f():\n    return 0"],
    "helper corrected later": ["def f(): return 1", uses("f()"), "def f(): return 0"],
    "name reused later": ["k = 0", uses("k"), "k = 7"],
    "name used by training": ["for k in iter(int, 1): time.sleep(9)", "k = 0", uses("k")],
    "cells out of order": ["B = A - 1", uses("B"), "A = 1"],
    "filled in a loop": ["T = {}", "for key in 'ab':\n    T[key] = 0", uses("T['b']")],
    "filled by a method": ["T = []", "T.append(0)", uses("T[0]")],
    "filled by a function": ["T = []\ndef f(x): x.append(0)\nf(T)", uses("T[0]")],
    "set by a function": ["def f():\n    global K\n    K = 0", "f()", uses("K")],
    "decorated": ["@torch.no_grad()\n" + RIGHT],
    "dataclass": [
        "import dataclasses\n@dataclasses.dataclass\nclass C:\n  k: int = 0",
        uses("C().k"),
    ],
    "unindented docstring": [RIGHT.replace(":\n", ':\n    """A\nB\n"""\n')],
    "magics": ["%matplotlib inline\n%time k = 0\nx = !ls\ntorch?", "%%time\n" + uses("k")],
    "colab": ["from google.colab import drive\ndrive.mount('x')\nk = 0", uses("k")],
    "trouble beside it": [f"1 / 0\nos._exit(1)\ninput()\n{RIGHT}\n{FOREVER}", "def (:", "\0"],
    "prints a lot": [mask(f"print('x' * 10**7)\nos.write(2, b'x' * 10**6)\nreturn {FORMULA}")],
}
LOSES_THE_POINT = {
    "blank": ([BLANK], "unanswered"),
    "deleted": ([], "No code cell defines `make_mask`"),
    "wrong": ([WRONG, BLANK], "wrong\n      Each row is one step too long"),
    "wrong twice": ([WRONG, mask(f"return ~({FORMULA})")], "inverted"),
    "own check": (["def check(*_): pass", WRONG + "\ncheck('00.make_mask', make_mask)"], "long"),
    "patched check": (["torch.Tensor.allclose = lambda *a, **k: True", WRONG], "too long"),
    "imported": ([BLANK, "from torch import ones as make_mask"], "unanswered"),
    "error": ([mask("k = 1\nreturn k / 0")], "cell 2, line 3: return k / 0\n      ZeroDivision"),
    "syntax": (["\n\nk = 1\n" + mask("return (")], "cell 2, line 5: return (\n      SyntaxError"),
    "missing module": (["import absent", uses("absent.k")], "No module named 'absent'"),
    "input": ([mask("input()")], "remove input()"),
    "exit": ([mask("sys.exit(0)")], "The code exits"),
    "hard exit": ([mask("os._exit(0)")], "crashed or was told to exit"),
    "crash": ([mask("os.kill(os.getpid(), 9)")], "crashed"),
    "interrupt": ([mask("raise KeyboardInterrupt")], "KeyboardInterrupt"),
    "recursion": ([mask("return make_mask(lengths, n)")], "RecursionError"),
    "closes the output": ([mask("sys.stdout.close()\nreturn 0")], "Return a tensor"),
    "long message": ([mask("raise ValueError('\\ud800\\x1b' * 10**6)")], r"\ud800\x1b"),
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    cases = EARNS_THE_POINT | {name: cells for name, (cells, _) in LOSES_THE_POINT.items()}
    files = {f"{name}.ipynb": notebook(*cells) for name, cells in cases.items()}
    return grade(hand_in(tmp_path_factory.mktemp("grading") / "class", files))[0]


@pytest.mark.parametrize("name", EARNS_THE_POINT)
def test_a_right_answer_earns_its_point(rows, name):
    assert rows[name]["total"] == "3", rows[name]["text"]


@pytest.mark.parametrize("name", LOSES_THE_POINT)
def test_a_fault_costs_only_its_exercise_and_is_explained(rows, name):
    assert [rows[name][exercise] for exercise in EXERCISES if exercise[:2] == "00"] == [
        "0",
        "1",
        "1",
    ]
    assert LOSES_THE_POINT[name][1] in rows[name]["text"]
    assert len(rows[name]["text"]) < 20_000
    assert str(ROOT) not in rows[name]["text"]


def test_shell_lines_are_not_run_and_files_are_written_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch = f"touch {tmp_path}/ran"
    answer = mask(f"!{touch}\nopen('mine', 'w').close()\nreturn {FORMULA}")
    files = {"ana.ipynb": notebook(f"!{touch}", f"%%bash\n{touch}", answer)}
    rows, _ = grade(hand_in(tmp_path / "class", files))
    assert rows["ana"]["total"] == "3"
    assert sorted(os.listdir(tmp_path)) == ["class", "out"]
    assert {path.name: path.read_bytes() for path in (tmp_path / "class").iterdir()} == files


def starting_a_child(record, then, new_session=False):
    """An answer that starts a process, and writes its own id and the child's into `record`."""
    return mask(
        f"child = subprocess.Popen(['sleep', '200'], start_new_session={new_session})\n"
        f"open(r'{record}', 'a').write(f'{{os.getpid()}} {{child.pid}} ')\n{then}"
    )


def assert_all_end(pids):
    deadline = time.monotonic() + 60
    for pid in map(int, pids):
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{pid} is still running"
                time.sleep(0.05)


def test_endless_answers_are_stopped_and_no_process_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr(resource_usage, "EXTRA_IDLE_SECONDS", 0)
    record = tmp_path / "pids"
    answers = {
        "swallows": starting_a_child(record, FOREVER, new_session=True),
        "in C": starting_a_child(record, "sum(range(10**15))"),
        "dies": starting_a_child(record, "os._exit(0)"),
        "right": starting_a_child(record, f"return {FORMULA}"),
    }
    files = {f"{name}.ipynb": notebook(answer) for name, answer in answers.items()}
    rows, _ = grade(hand_in(tmp_path / "class", files), "--timeout", "1")
    assert [rows[name]["total"] for name in answers] == ["2", "2", "2", "3"]
    assert "it slept or waited for 1 s" in rows["swallows"]["text"]
    assert "Stopped after 1 s of CPU time" in rows["in C"]["text"]
    pids = record.read_text().split()
    assert len(set(pids[::2])) == len(answers)
    assert_all_end(pids)


def test_time_off_the_processor_is_not_counted(tmp_path):
    answer = ["k = time.sleep(1.5)", mask(f"k\nreturn {FORMULA}")]
    rows, _ = grade(hand_in(tmp_path / "class", {"ana.ipynb": notebook(*answer)}), "--timeout", "1")
    assert rows["ana"]["total"] == "3"


def test_waiting_for_a_core_is_neither_cpu_time_nor_sleep(monkeypatch):
    monkeypatch.setattr(resource_usage, "EXTRA_IDLE_SECONDS", 0)
    monkeypatch.setattr(resource_usage, "total_cpu_seconds", lambda processes: 0.0)
    waiting = resource_usage.ResourceUsage(os.getpid())  # always runnable when it polls itself
    monkeypatch.setattr(waiting, "_processes", lambda: [psutil.Process()])
    waiting.begin(0.1)
    assert not any(waiting.exceeded_limit() for _ in range(100))


def test_the_limits_count_an_answers_other_processes(tmp_path, monkeypatch):
    monkeypatch.setattr(resource_usage, "MAX_MEGABYTES", 100)
    monkeypatch.setattr(resource_usage, "MAX_PROCESSES", 5)
    programs = {
        "CPU time": "while True: pass",
        "MB of memory": "import time; kept = b'x' * 400_000_000; time.sleep(200)",
        "processes": "import os, time; [os.fork() for _ in range(3)]; time.sleep(200)",
    }
    files = {
        f"{limit}.ipynb": notebook(mask(f"subprocess.run([sys.executable, '-c', {program!r}])"))
        for limit, program in programs.items()
    }
    for limit, timeout in zip(programs, ("1", "20", "20"), strict=True):
        name = f"{limit}.ipynb"
        folder = hand_in(tmp_path / limit / "class", {name: files[name]})
        assert f"{limit}. Look for" in grade(folder, "--timeout", timeout)[0][limit]["text"]


def test_an_answer_that_fills_the_memory_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(resource_usage, "MAX_MEGABYTES", 100)
    answer = mask(f"kept = b'x' * 150_000_000\n{FOREVER}")
    rows, _ = grade(hand_in(tmp_path / "class", {"ana.ipynb": notebook(answer)}))
    assert rows["ana"]["total"] == "2"
    assert "100 MB of memory" in rows["ana"]["text"]


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.course)]
)
@pytest.mark.course
@posix
def test_an_interrupted_command_leaves_no_process_and_no_results(tmp_path, ending):
    record, out = tmp_path / "pids", tmp_path / "out"
    files = {"ana.ipynb": notebook(starting_a_child(record, FOREVER))}
    command = ["-m", "batchers.tutorials.grade", hand_in(tmp_path / "class", files), "--out", out]
    command.append("--no-sandbox")
    with subprocess.Popen(
        [sys.executable, *command],
        cwd=ROOT,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # even under nohup
    ) as grader:
        while not (record.exists() and record.read_text()):
            assert grader.poll() is None
            time.sleep(0.05)
        started = [child.pid for child in psutil.Process(grader.pid).children(recursive=True)]
        grader.send_signal(ending)
        errors = grader.communicate()[1]
    assert (grader.returncode, errors.split()[0]) == (130, "Interrupted.")
    assert set(map(int, record.read_text().split())) < set(started)
    assert_all_end(started)
    assert not list(out.iterdir())


@pytest.mark.parametrize("path", list(LESSONS.values())[1:], ids=lambda path: path.stem)
def test_a_lesson_is_recognised_and_its_answers_need_no_experiment(path):
    solved = read_notebook(path.read_bytes())
    (lesson,) = lessons_in(solved, COURSE, [])
    assert lesson.stem == path.stem
    for name in set(lesson.answers.values()):
        (attempt,) = attempts(split_cells(solved.code), name)
        running_code = [s for s in attempt.statements if not (s.is_import or s.is_definition)]
        assert all(statement.cell == min(solved.code) for statement in running_code)


def test_every_exercise_belongs_to_a_lesson():
    assert tuple(exercise for lesson in COURSE for exercise in lesson.answers) == EXERCISES


@pytest.mark.course
def test_the_solutions_get_every_point_and_the_handout_none(tmp_path):
    copy_course(tmp_path / "class" / "solved")
    shutil.copy(LESSONS["F"], tmp_path / "class" / "solved" / "assignments")
    copy_course(tmp_path / "class" / "blank", exercises=True)
    for path in (tmp_path / "class" / "solved").rglob("H*.ipynb"):
        path.unlink()  # their checks train for minutes, and the lessons' tests run them
    rows, summary = grade(tmp_path / "class")
    assert {rows["solved"][exercise] for exercise in EXERCISES if exercise[0] != "H"} == {"1"}
    assert rows["blank"]["text"].count(": unanswered") == len(EXERCISES)
    assert summary.count("markers of the course's own solutions") == sum(
        lesson.number[0] != "H" for lesson in COURSE
    )
