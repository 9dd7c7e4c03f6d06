"""What students do to a kernel leaves no worker behind, and no confusing error."""

import os
import signal
import time

import nbformat
import psutil
import pytest

from .notebooks import kernel, printed, run

SETUP = """
import os, pathlib, time
import torch
from batchers import Agent, EpisodeBatcher
from batchers.tutorials import check
print(os.getpid())
"""
AGENT = """
class Pusher(Agent):
    def forward(self, state, observation, agent_info):
        n = observation.n_elems()
        if agent_info["stall"].any():
            pathlib.Path("stalled").write_text(str(os.getpid()))
            os.kill({kernel}, {interrupt})
            time.sleep(600)
        return {{"action": torch.full((n,), {action}), "pid": torch.full((n,), os.getpid())}}, state
"""
COLLECT = """
with EpisodeBatcher(Pusher(), "CartPole-v1", n_workers=1) as batcher:
    step = batcher.collect(1, {{"stall": {stall}}}).step(0)
print(step["action"].item(), step["pid"].item())
"""
LEAVE_OPEN = """
batcher = EpisodeBatcher(Pusher(), "CartPole-v1", n_workers=1)
print(batcher.collect(1, {"stall": False})["pid"][0, 0].item())
"""


def ends(pid):
    """Whether the process is gone, or goes soon."""
    for _ in range(600):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def define_agent(client, pid, action):
    assert not run(client, AGENT.format(kernel=pid, interrupt=int(signal.SIGINT), action=action))


@pytest.mark.skipif(os.name != "posix", reason="interrupts the kernel with a signal")
@pytest.mark.course
def test_a_students_session(tmp_path):
    """One kernel goes through everything, because starting one takes seconds."""
    with kernel(nbformat.v4.new_notebook(), tmp_path, allow_errors=True) as client:
        pid = int(printed(run(client, SETUP)))

        # An unanswered exercise shows one line, and no traceback.
        blank = "def answer(*_):\n    raise NotImplementedError\ncheck('00.make_mask', answer)"
        (error,) = run(client, blank)
        assert len(error.traceback) == 1
        assert "has no answer yet" in error.traceback[0]

        # The kernel is interrupted while its worker is busy.
        define_agent(client, pid, action=0)
        (error,) = run(client, COLLECT.format(stall=True))
        assert error.ename == "KeyboardInterrupt"
        assert ends(int((tmp_path / "stalled").read_text()))

        # The cell runs again, and plays the agent's new code.
        define_agent(client, pid, action=1)
        (output,) = run(client, COLLECT.format(stall=False))
        action, worker = map(int, output.text.split())
        assert action == 1
        assert ends(worker)

        # A cell without `with` runs twice: the first batcher's worker ends.
        first, second = (int(printed(run(client, LEAVE_OPEN))) for _ in range(2))
        assert ends(first)

        # The harshest restart: only the kernel is killed, and it cannot clean up.
        helpers = [child.pid for child in psutil.Process(pid).children(recursive=True)]
        assert second in helpers
        os.kill(pid, signal.SIGKILL)
        assert all(ends(helper) for helper in helpers)
