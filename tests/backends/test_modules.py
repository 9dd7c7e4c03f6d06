"""The user's modules in a worker process match the caller's, or the worker fails to start."""

import importlib
import os
import sys
import types

import numpy as np
import psutil
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from batchers import SegmentBatcher, WorkerError
from batchers.weights import user_modules
from tests.helpers import Counter, Does, pids

SETTINGS = """
import dataclasses, os, time
import gymnasium as gym, numpy as np, torch

START, GRAVITY, LATER = time.time(), 10, None
TABLE, LEVELS, NAMES = np.random.rand(300), [1], []
NETWORK, SPACE = torch.nn.Linear(1, 1), gym.spaces.Discrete(2)
MIXED = {"reward": lambda x: x + 1, "size": 1}
RNG, _engine, _ready = np.random.default_rng(), None, False

@dataclasses.dataclass
class Config:
    speed: float = 1.0

CONFIG = Config()

def scaled_by(factor):
    return lambda x: factor * x

scaled = scaled_by(1)

def began(at=time.time()):
    return at

def engine():
    global _engine, _ready
    if not _ready:
        _engine, _ready = iter(range(7, 100)), True
    return next(_engine)
"""
WORLD = """
import torch
import settings
from settings import LEVELS
from tests.helpers import Counter

settings.NAMES.append("world")

class World(Counter):
    LIMIT = 1

    def __init__(self):
        super().__init__()
        self.gravity = settings.GRAVITY

    @torch.no_grad()
    def step(self, action):
        return self.frame(), self.bonus + settings.GRAVITY * 1.0, False, False, {}

    @property
    def bonus(self):
        return 0.0

    def evaluate(self, expression):
        return eval(expression)
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.syspath_prepend(tmp_path)
    texts = {"settings": SETTINGS, "world": WORLD, "late": "SIZE = 1\ndef f(): return 1"}
    for name, text in texts.items():
        (tmp_path / f"{name}.py").write_text(text)
    yield types.SimpleNamespace(**{name: importlib.import_module(name) for name in texts})
    for name in texts:
        del sys.modules[name]


def batcher_of(env, **settings):
    return SegmentBatcher(Does(), env, n_envs=1, n_timesteps=1, **settings)


@pytest.mark.filterwarnings("error")
def test_workers_get_the_callers_plain_values(modules):
    settings, world = modules.settings, modules.world
    settings.GRAVITY, settings.CONFIG.speed, settings.MIXED["size"] = 3, 4.0, 5
    settings.LATER, settings.ADDED = settings.Config(6.0), {"a": {1, 2}}
    settings.LEVELS.append(2)
    settings.SPACE, settings.scaled = type(settings.SPACE)(9), settings.scaled_by(8)
    world.World.LIMIT, modules.late.SIZE = 7, 11
    assert settings.engine() == 7
    expressions = [
        *(f"settings.{name}" for name in ("START", "began()", "TABLE.sum()", "NAMES", "ADDED")),
        *(f"settings.{name}" for name in ("CONFIG.speed", "LATER.speed", "MIXED['size']")),
        *(f"settings.{name}" for name in ("NETWORK.bias.item()", "SPACE.n", "scaled(1)")),
        *("self.gravity", "self.LIMIT", "LEVELS", "LEVELS is settings.LEVELS"),
        "__import__('late').SIZE",
    ]
    with batcher_of(world.World) as batcher:
        assert batcher.collect()["_reward"].item() == 3
        for expression in expressions:
            expected = world.World().evaluate(expression)
            assert batcher.call("evaluate", expression) == (expected,), expression
        assert batcher.call("evaluate", "settings.engine()") == (7,)  # the worker started its own


@pytest.mark.parametrize("change", ["settings.LEVELS[0] = 2", "settings.MIXED['size'] = 2"])
def test_a_later_batcher_sees_a_change_in_place(modules, change):
    batcher_of(modules.world.World).close()
    exec(change, vars(modules))
    with batcher_of(modules.world.World) as batcher:
        assert batcher.call("evaluate", change.removesuffix(" = 2")) == (2,)


def test_a_replacement_worker_gets_the_original_values(modules):
    modules.settings.GRAVITY = 3
    with batcher_of(modules.world.World, max_restarts=1) as batcher:
        modules.settings.GRAVITY = 4
        psutil.Process(pids(batcher)[0]).kill()
        with pytest.warns(RuntimeWarning, match="Restart 1"):
            assert batcher.collect()["_reward"].item() == 3


def edit(module, old, new):
    with open(module.__file__, "r+") as file:
        text = file.read().replace(old, new)
        file.seek(0), file.write(text), file.truncate()


CODE_CHANGES = {
    "edit(world, '* 1.0', '* 25.0')": "World.step",
    "edit(world, 'return 0.0', 'return 5.0')": "World.bonus",
    "edit(world, 'LIMIT = 1', 'def frame(self): return np.ones(2)')": "World",
    "edit(settings, 'x + 1', 'x + 2')": "MIXED.reward",
    "world.World.evaluate = lambda self: 0": "World.evaluate",
    "settings.began = np.sin": "began",
    "settings.LATER = lambda: 0": "LATER",
    "settings.NETWORK = world.torch.nn.ReLU()": "NETWORK",
}


@pytest.mark.parametrize("change", CODE_CHANGES)
def test_code_that_differs_raises(modules, change):
    exec(change, vars(modules) | {"edit": edit, "np": np})
    with pytest.raises(WorkerError, match=f"this program: {CODE_CHANGES[change]} differs"):
        batcher_of(modules.world.World)


def test_a_new_comment_is_harmless_and_a_module_is_compared_at_a_later_import(modules):
    edit(modules.world, "class World", "# A comment.\n\nclass World")
    with batcher_of(modules.world.World) as batcher:
        edit(modules.late, "return 1", "return 2")
        with pytest.raises(ValueError, match=r"module late .* f differs"):
            batcher.call("evaluate", "__import__('late').f()")


def test_a_value_too_large_to_send_is_compared(modules, monkeypatch):
    monkeypatch.setattr(user_modules, "LARGEST", 2000)
    monkeypatch.setattr(user_modules, "_records", {})
    with pytest.raises(WorkerError, match="TABLE differs"):
        batcher_of(modules.world.World)


def test_an_installed_environment_is_compared_too(monkeypatch):
    monkeypatch.setattr(CartPoleEnv, "step", Counter.step)
    with pytest.raises(WorkerError, match=r"CartPoleEnv\.step differs"):
        batcher_of("CartPole-v1")


def test_a_value_that_the_environment_reads_may_not_change_after_the_start(modules):
    with batcher_of(modules.world.World) as batcher:
        modules.settings.START = os.getpid()  # which no step reads
        batcher.update({})
        modules.settings.GRAVITY = 3
        with pytest.raises(ValueError, match=r'"settings.GRAVITY", which has changed.*set_attr'):
            batcher.update({})
