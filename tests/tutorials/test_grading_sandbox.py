"""A notebook reaches for files, variables and a server that the test made, and finds none."""

import json
import os
import pickle
import re
import shutil
import signal
import site
import socket
import subprocess
import sys
import time
import venv

import psutil
import pytest

from batchers.tutorials.grade import sandbox
from batchers.tutorials.grade.installed_paths import installed_paths
from batchers.tutorials.grade.private_checks import read_checks
from batchers.tutorials.grade.verdict import MAX_BYTES, MAX_MESSAGE, Verdict, decode
from tests.helpers import linux

from .notebooks import ROOT
from .test_grading import (
    FOREVER,
    FORMULA,
    RIGHT,
    assert_all_end,
    grade,
    hand_in,
    mask,
    notebook,
    of_cells,
)

pytestmark = linux
needs_bwrap = pytest.mark.skipif(
    not shutil.which("bwrap") and "CI" not in os.environ, reason="needs bubblewrap"
)

REACHES = """
def reaches(*attempts):
    reached = []
    for attempt in attempts:
        try:
            if eval(attempt, {name: __import__(name) for name in ("glob", "os", "socket")}):
                reached.append(attempt)
        except OSError:
            pass
    return reached
"""
CONNECTION = """
def connection():
    import gc, socket
    return next(s for s in gc.get_objects() if type(s) is socket.socket and s.fileno() >= 0)
"""


def run_isolated(code, installed=(), hidden=()):
    with sandbox.Sandbox([*installed_paths(), *installed], hidden).start(["-c", code]) as process:
        return process.communicate()[1]


def sleeper(mark):
    """Code that starts a process in a session of its own."""
    command = f"[sys.executable, '-c', 'import time; time.sleep(200)', '{mark}']"
    return f"subprocess.Popen({command}, start_new_session=True)"


def marked(mark):
    """The processes that have `mark` in their command line."""
    return [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]


@needs_bwrap
def test_a_notebook_reaches_nothing_of_the_teachers_and_leaves_no_process(tmp_path, monkeypatch):
    home = hand_in(tmp_path / "home", {"exam.txt": b"secret", "class/bo/notes.pdf": b"secret"})
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TEACHERS_TOKEN", "secret")
    monkeypatch.chdir(home)
    monkeypatch.syspath_prepend(home)
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempts = [
            f"open('{home}/exam.txt').read()",
            f"open('{home}/class/bo/notes.pdf').read()",
            f"open('{home}/out/planted', 'w')",
            f"os.path.exists('{ROOT}/pyproject.toml')",
            "os.environ.get('TEACHERS_TOKEN')",
            "any(b'TEACHERS_' in open(f, 'rb').read() for f in glob.glob('/proc/*/environ'))",
            f"socket.create_connection({server.getsockname()}, 5)",
            "open('mine', 'w')",
        ]
        answer = mask(
            f"{sleeper(tmp_path)}\n"
            f"assert reaches(*{attempts}) == {attempts[-1:]}, reaches(*{attempts})\n"
            f"return {FORMULA}"
        )
        hand_in(home / "class", {"ana/a.ipynb": notebook(REACHES, answer)})
        rows, _ = grade(home / "class", isolated=True)
    assert rows["ana"]["total"] == "3", rows["ana"]["text"]
    assert sorted(os.listdir(home)) == ["class", "exam.txt", "out"]
    assert not marked(str(tmp_path))


@needs_bwrap
def test_the_installation_is_read_only_and_hides_the_class_inside_it(tmp_path):
    files = ["code.py", "class/bo.ipynb", "book.csv"]
    package = hand_in(tmp_path / "package", dict.fromkeys(files, b"text"))
    (tmp_path / "link").symlink_to("package")
    attempts = [
        *(f"open('{tmp_path}/link/{name}').read()" for name in files),
        f"open('{package}/code.py', 'a')",
        f"open('{package}/class/new', 'w')",
        *(f"os.access('{path}', os.W_OK)" for path in ("/", "/dev", "/proc/sys/kernel/hostname")),
    ]
    code = f"{REACHES}\nraise SystemExit(repr(reaches(*{attempts})))"
    hidden = [package / "class", package / "book.csv"]
    assert run_isolated(code, [tmp_path / "link"], hidden).strip() == repr(attempts[:1])


@needs_bwrap
@pytest.mark.parametrize("folder", [".", "/dev/shm"])
def test_the_scratch_space_is_bounded(monkeypatch, folder):
    monkeypatch.setattr(sandbox, "SCRATCH_MEGABYTES", 1)
    assert "No space left" in run_isolated(f"open('{folder}/big', 'wb').write(bytes(2 * 10**6))")


@pytest.mark.parametrize(
    "bwrap", [None, "echo 'No permissions to create new namespace' >&2; exit 1"]
)
def test_without_a_working_sandbox_nothing_is_run(tmp_path, monkeypatch, bwrap):
    (tmp_path / "bin").mkdir()
    if bwrap:
        (tmp_path / "bin/bwrap").write_text(f"#!/bin/sh\n{bwrap}\n")
        (tmp_path / "bin/bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    files = {"ana.ipynb": notebook(mask(f"open('{tmp_path}/ran', 'w')"))}
    cause = "No permissions" if bwrap else "not installed"
    with pytest.raises(SystemExit, match=rf"(?s){cause}.*--no-sandbox"):
        grade(hand_in(tmp_path / "class", files), isolated=True)
    assert not (tmp_path / "ran").exists() and not os.listdir(tmp_path / "out")


@needs_bwrap
def test_a_worker_that_cannot_start_stops_the_grading_and_costs_no_points(tmp_path, monkeypatch):
    variables = sandbox._environment() | {"PYTHONPATH": str(tmp_path / "broken")}
    hand_in(
        tmp_path, {"broken/batchers/__init__.py": b"import absent", "c/a.ipynb": notebook(RIGHT)}
    )
    monkeypatch.setattr(sandbox, "_environment", lambda: variables)
    paths = [*installed_paths(), tmp_path / "broken"]
    monkeypatch.setattr("batchers.tutorials.grade.__main__.installed_paths", lambda: paths)
    with pytest.raises(SystemExit, match=r"(?s)No module named 'absent'.*--no-sandbox"):
        grade(tmp_path / "c", isolated=True)


@pytest.mark.parametrize(
    "reply",
    [
        b"",
        b"\xff",
        b"[]",
        b"[" * 100_000,
        b'{"status": "perfect"}',
        b'{"status": ["right"]}',
        b'{"status": "right", "message": 1}',
        b'{"status": "right", "points": 100}',
        Verdict("right").encode() * 2,
    ],
    ids=lambda reply: repr(reply[:40]),
)
def test_a_reply_that_is_no_verdict_is_an_error(reply):
    assert decode(reply).status == "error"


def test_the_longest_verdict_fits_in_a_reply():
    reply = Verdict("unanswered", "🙂" * 10**6).encode()
    assert len(reply) <= MAX_BYTES and decode(reply).message == "🙂" * MAX_MESSAGE


def test_a_forged_reply_is_never_unpickled_and_touches_nobody_else(tmp_path):
    class Plants:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "planted"),)

    replies = {"pickle": repr(pickle.dumps(Plants()) + b"\n"), "flood": "b'x' * 10**8"}
    files = {
        f"{name}.ipynb": notebook(CONNECTION, mask(f"connection().sendall({reply})\n{FOREVER}"))
        for name, reply in replies.items()
    }
    rows, _ = grade(hand_in(tmp_path / "class", files | {"zoe.ipynb": notebook(RIGHT)}))
    assert [row["total"] for row in rows.values()] == ["2", "2", "3"]
    assert all("wrote to the grader's connection" in rows[name]["text"] for name in replies)
    assert not (tmp_path / "planted").exists()


@needs_bwrap
@pytest.mark.parametrize(
    "data", ["Path(__file__).with_suffix('.json')", "HERE.glob('*.json'), 'a'"]
)
def test_checks_whose_data_the_sandbox_would_hide_are_refused(tmp_path, data):
    source = "from pathlib import Path\nHERE = Path(__file__).parent\n"
    source += f"CHECKS = {{'b.f': lambda f: ({data})}}"
    hand_in(tmp_path, {"checks.py": source.encode(), "a": b"", "class/a.ipynb": notebook(RIGHT)})
    with pytest.raises(SystemExit, match=r"does not name.*Put its data in a folder"):
        grade(tmp_path / "class", "--checks", str(tmp_path / "checks.py"), isolated=True)


def test_a_worker_is_not_sent_the_text_of_the_checks(tmp_path):
    (tmp_path / "checks.py").write_text("CHECKS = {'lab.f': abs}  # the solution is 42")
    assert b"solution" not in pickle.dumps(read_checks(tmp_path / "checks.py"))


@needs_bwrap
@pytest.mark.course
def test_a_venv_in_the_home_folder_and_private_checks_with_data(tmp_path):
    """The venv is the course's folder itself, is reached by a link, and has an editable install."""
    (tmp_path / "disk").mkdir()
    (home := tmp_path / "home").symlink_to("disk")
    venv.create(tmp_path / "disk", symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages())
    )
    checks = """
import json, pathlib
def check_double(double):
    import comparing
    cases = json.loads((pathlib.Path(__file__).parent / "cases" / "1.json").read_text())
    assert all(comparing.same(double(x), y) for x, y in cases)
CHECKS = {"lab.double": check_double}
"""
    secrets = [
        f"open('{home}/{name}').read()" for name in ("checks.py", "exam.txt", "cases/1.json")
    ]
    secrets.append(f"open('{ROOT}/pyproject.toml').read()")
    double = f"def double(x):\n    assert reaches(*{secrets}) == {secrets[2:3]}\n    return 2 * x"
    files = {
        "checks.py": checks.encode(),
        "comparing.py": b"from operator import eq as same",
        "cases/1.json": b"[[2, 4]]",
        "exam.txt": b"secret",
        "class/ana/lab.ipynb": of_cells(REACHES, double),
        "class/ana/00.ipynb": notebook(
            REACHES, mask(f"assert not reaches(*{secrets})\nreturn {FORMULA}")
        ),
    }
    hand_in(home, files)
    done = subprocess.run(
        [
            home / "bin/python",
            "-m",
            "batchers.tutorials.grade",
            "class",
            "--checks",
            home / "checks.py",
        ],
        cwd=home,
        env=os.environ | {"HOME": str(home)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    feedback = (home / "grades/feedback/ana-feedback.txt").read_text("utf-8")
    assert feedback.startswith("ana: 4 of 4"), feedback


@needs_bwrap
@pytest.mark.course
def test_an_answer_can_start_workers_and_an_endless_one_is_stopped(tmp_path):
    workers = """
import batchers
class Left(batchers.Agent):
    def forward(self, state, observation, agent_info):
        return {"action": torch.zeros(len(observation["frame"]), dtype=torch.long)}, state
def play():
    with batchers.SegmentBatcher(Left(), "CartPole-v1", n_envs=2, n_timesteps=4) as batcher:
        assert batcher.collect()["action"].shape == (2, 4)
"""
    answers = {
        "workers": ([workers, "k = play()", mask(f"k\nreturn {FORMULA}")], "60", "3 of 3"),
        "loop": ([mask("sum(range(10**15))")], "2", "Stopped after 2 s of CPU time"),
    }
    for name, (cells, timeout, words) in answers.items():
        folder = hand_in(tmp_path / name / "class", {"ana.ipynb": notebook(*cells)})
        assert words in grade(folder, "--timeout", timeout, isolated=True)[0]["ana"]["text"]


@pytest.mark.course
def test_the_manuals_gradescope_autograder_writes_its_results(tmp_path):
    page = (ROOT / "docs/reference/grader.md").read_text("utf-8")
    (script,) = re.findall(r'```sh title="run_autograder"\n(.*?)```', page, re.DOTALL)
    script = script.replace("/autograder", str(tmp_path)).replace("--lessons 2", "--lessons 0")
    hand_in(tmp_path, {"submission/a.ipynb": notebook(), "results/stdout": b""})
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, check=True)
    results = json.loads((tmp_path / "results/results.json").read_text())
    assert results["score"] == 2 and "No code cell defines `make_mask`" in results["output"]


@needs_bwrap
@pytest.mark.course
def test_a_killed_grader_leaves_no_process(tmp_path):
    answer = mask(f"{sleeper(tmp_path)}\n{FOREVER}")
    folder = hand_in(tmp_path / "class", {"ana.ipynb": notebook(answer)})
    command = [sys.executable, "-m", "batchers.tutorials.grade", folder, "--out", tmp_path / "out"]
    with subprocess.Popen(command, cwd=ROOT) as grader:
        while not marked(str(tmp_path)):
            assert grader.poll() is None
            time.sleep(0.1)
        started = [child.pid for child in psutil.Process(grader.pid).children(recursive=True)]
        grader.send_signal(signal.SIGKILL)
    assert_all_end(started)
