"""Environments and agents whose right answers can be worked out by hand."""

import contextlib
import gc
import importlib
import inspect
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from torch import nn

from batchers import Agent, EpisodeBatcher, TemporalDictTensor
from batchers.backends.process import launching
from batchers.distributions import Categorical

ROOT = Path(__file__).parent.parent
IMPORTS = "import os, sys, time\nfrom batchers import *\nfrom tests.helpers import *\n"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


class Counter(gym.Env):
    """Observes [episode, step] and pays 1. The options `length` and `terminates` set the ending."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=3, terminates=True):
        self.defaults = {"length": length, "terminates": terminates}
        self.episode = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options = self.defaults | (options or {})
        self.episode, self.t = self.episode + 1, 0
        self.on_reset()
        return self.frame(), self.info()

    def step(self, action):
        self.t += 1
        self.on_step(action)
        ends, terminates = self.t >= self.options["length"], bool(self.options["terminates"])
        return self.frame(), 1.0, ends and terminates, ends and not terminates, self.info()

    def frame(self):
        return np.array([self.episode, self.t], np.float32)

    def info(self):
        return {}

    def on_reset(self):
        pass

    def on_step(self, action):
        pass


def counter(length=3, terminates=True, **overrides):
    """An env function for a `Counter` with some methods or attributes replaced."""
    return lambda: type("Custom", (Counter,), overrides)(length, terminates)


def fails_at(moment, fault):
    """An env function that calls `fault` at "start", or in a `doomed` row's "reset" or "step"."""

    def maybe(self, now):
        if now and self.options["doomed"]:
            fault()

    return {
        "start": fault,
        "reset": counter(on_reset=lambda self: maybe(self, self.episode == 2)),
        "step": counter(on_step=lambda self, action: maybe(self, self.t == 3)),
    }[moment]


class Does(Agent):
    """Action 0, and whatever `outputs(observation, agent_info)` adds or replaces."""

    def __init__(self, outputs=lambda observation, agent_info: {}):
        super().__init__()
        self.outputs = outputs

    def forward(self, state, observation, agent_info):
        action = torch.zeros(observation.n_elems(), dtype=torch.int64)
        return {"action": action, **self.outputs(observation, agent_info)}, state


class Versioned(Agent):
    """Outputs the ends of a parameter and of a buffer."""

    def __init__(self, size=1):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size))
        self.register_buffer("buffer", torch.zeros(size))

    def holding(self, value):
        for tensor in self.state_dict().values():
            tensor.fill_(value)
        return self.state_dict()

    def forward(self, state, observation, agent_info):
        n = observation.n_elems()
        ends = torch.cat([self.weight[[0, -1]], self.buffer[[0, -1]]])
        return {"action": torch.zeros(n, dtype=torch.int64), "ends": ends.expand(n, 4)}, state


class Counting(Agent):
    """Its state counts the steps of the episode."""

    def initial_state(self, agent_info, n):
        return {"count": agent_info.get("start", torch.zeros(n))}

    def forward(self, state, observation, agent_info):
        action = torch.zeros(observation.n_elems(), dtype=torch.int64)
        seen = {"count": state["count"], "echo": observation["frame"]}
        return {"action": action, **seen}, {"count": state["count"] + 1}


class Recurrent(Agent):
    """A GRU with a learned initial state that reads all that it observes."""

    def __init__(self, n_inputs=4):
        super().__init__()
        self.cell, self.head = nn.GRUCell(n_inputs + 3, 8), nn.Linear(8, 3)
        self.start = nn.Parameter(torch.randn(8))

    def initial_state(self, agent_info, n):
        return {"h": self.start.expand(n, 8)}

    def forward(self, state, observation, agent_info):
        rest = [observation[key].float() for key in ("reward", "last_action", "episode_start")]
        h = self.cell(torch.cat([observation["frame"], torch.stack(rest, 1)], 1), state["h"])
        logits, value = self.head(h)[:, :2], self.head(h)[:, 2]
        action = Categorical(logits=logits).sample()
        return {"action": action, "logits": logits, "value": value}, {"h": h}


def steps(reward, terminated=(), truncated=()):
    """One row with these rewards, which ends at the listed steps."""
    t = torch.arange(len(reward))[None]
    return TemporalDictTensor(
        {
            "_reward": torch.tensor([reward], dtype=torch.float32),
            "_terminated": torch.isin(t, torch.tensor(terminated, dtype=torch.int64)),
            "_truncated": torch.isin(t, torch.tensor(truncated, dtype=torch.int64)),
        }
    )


def spoiled(batch, garbage, extra=2):
    """`batch` with `extra` more steps of padding, and `garbage` in all of its float padding."""
    longer = {
        k: torch.cat([v, v[:, :1].expand(-1, extra, *v.shape[2:])], 1) for k, v in batch.items()
    }
    result = TemporalDictTensor(longer, batch.lengths, batch.info)
    for tensor in result.values():
        tensor[~result.mask()] = garbage if tensor.is_floating_point() else 77
    return result


def close(actual, expected, tolerance=1e-5):
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(actual.detach(), expected.detach(), atol=tolerance, rtol=tolerance)


def tensorboard_events(folder, name):
    """What TensorBoard's own loader shows under `name`."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return EventAccumulator(str(folder)).Reload().Tensors(name)


def pids(batcher):
    """The process ids of a batcher's workers."""
    return [process.pid for _, process in sorted(batcher._dispatcher.backend._processes.items())]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextlib.contextmanager
def nothing_left():
    """Fails if the block leaves a process, a thread, a descriptor or shared memory behind."""
    me = psutil.Process()

    def held():
        maps = Path("/proc/self/maps")
        shared = maps.read_text().count("memfd:batchers") if maps.exists() else 0
        return set(me.children(recursive=True)), me.num_fds() if os.name == "posix" else 0, shared

    if launching.FORK:  # conftest.py keeps the fork server; tests that run a script see it end
        EpisodeBatcher(Does(), Counter, n_envs=1).close()
    children, fds, shared = held()
    yield
    gc.collect()
    now = held()
    assert now[0] <= children and now[1] <= fds and now[2] <= shared
    assert eventually(lambda: not any("batchers" in t.name for t in threading.enumerate()))


@contextlib.contextmanager
def script(tmp_path, code, header=IMPORTS):
    """Runs `code` as a script without a main guard, in a process group of its own."""
    (tmp_path / "script.py").write_text(header + textwrap.dedent(code))
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, "-u", "script.py"], cwd=tmp_path, env=env,
        stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True,
    ) as process:  # fmt: skip
        try:
            yield process
        finally:
            process.kill()


def output_of(tmp_path, code):
    with script(tmp_path, code) as process:
        out, err = process.communicate(timeout=200)
    assert (process.returncode, err) == (0, "")
    return out


def public_modules():
    """The names of the three packages, and of the modules that they export."""
    for package in map(
        importlib.import_module, ["batchers", "batchers.agents", "batchers.tutorials"]
    ):
        yield package.__name__
        members = (getattr(package, name) for name in package.__all__)
        yield from (member.__name__ for member in members if inspect.ismodule(member))
