"""A graph is checked for as long as it runs: it matches the agent, or the batcher raises."""

import signal
import sys
import types

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from batchers import Agent, SegmentBatcher, WorkerError, env_spaces
from batchers.agents import ActorCritic
from batchers.compile.captured import Captured
from batchers.compile.graph import Session
from batchers.worker import compiled_policy
from tests.compiling.test_agents import assert_compiled_matches_eager
from tests.helpers import Counter, Does, counter

slow = pytest.mark.compiled
SETTINGS = {"n_envs": 3, "n_timesteps": 20, "n_workers": 0, "seed": 0, "compile": True}
EPSILON, CONFIG = 1.0, types.SimpleNamespace(scale=1.0, learning_rate=0.1)


class Reads(Agent):
    """Reads Python values from everywhere."""

    shared = 1.0

    def __init__(self):
        super().__init__()
        self.epsilon, self.unread, self.options, self.rates = 1.0, 0, {"a": 1.0, "b": 1.0}, [1.0]
        self.array, self.tensor, self.layer = np.ones(1, np.float32), torch.ones(1), nn.LeakyReLU()
        self.register_buffer("level", torch.ones(1))
        enclosed = [1.0]
        self.function, self.enclosed_list = lambda: enclosed[0], enclosed

    def forward(self, state, observation, agent_info):
        x = self.epsilon * self.options["a"] * self.rates[0] * self.shared * self.function()
        x = x * EPSILON * CONFIG.scale * torch.from_numpy(self.array) * self.tensor * self.level
        reward = observation["reward"]
        return {"action": torch.zeros_like(reward).long(), "x": self.layer(x + reward)}, state


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ("agent.epsilon = 0.999", "epsilon"),
        ("agent.options['a'] = 2", "options.a"),
        ("agent.rates[0] = 2", "rates"),
        ("agent.array[0] = 2", "array"),
        ("agent.tensor.data.add_(1)", "tensor"),
        ("agent.shared = 2", "shared"),
        ("patch(Reads, 'shared', 2)", "__class__.shared"),
        ("agent.enclosed_list[0] = 2", "function.enclosed"),
        ("agent.layer.negative_slope = 0.5", "layer.negative_slope"),
        ("patch(sys.modules[__name__], 'EPSILON', 0.5)", f"{__name__}.EPSILON"),
        ("patch(CONFIG, 'scale', 2)", f"{__name__}.CONFIG.scale"),
        ("agent.unread += 1; agent.options['b'] = 2; agent.level += 1", None),
        ("patch(CONFIG, 'learning_rate', 0.0)", None),
    ],
)
def test_a_change_is_noticed_if_forward_reads_the_value(change, path, monkeypatch):
    agent = Reads()
    captured = Captured(agent, lambda: agent({}, {"reward": torch.zeros(2)}, {}))
    before = captured.checksums()
    exec(change, globals() | {"agent": agent, "patch": monkeypatch.setattr, "sys": sys})
    changed = [key for key, value in captured.checksums().items() if before[key] != value]
    assert changed == ([path] if path else []) and captured.unchanged() == (not path)


class ChangesAtReset(Reads):
    """Calls `change(self)` in `initial_state`."""

    def __init__(self, change):
        super().__init__()
        self.change, self.starts = change, 0

    def initial_state(self, agent_info, n):
        self.starts += 1
        self.change(self)
        return {"h": torch.zeros(n)}


@slow
def test_a_buffer_that_initial_state_reassigns_is_followed():
    assert_compiled_matches_eager(
        ChangesAtReset(lambda self: setattr(self, "level", self.level + 1)), Counter
    )


@slow
def test_the_weights_of_a_convolution_that_initial_state_changes_are_followed():
    class Convolves(ChangesAtReset):
        def forward(self, state, observation, agent_info):
            y = self.conv(observation["frame"][:, None])[:, 0]
            return {"action": torch.zeros_like(y[:, 0]).long(), "y": y}, state

    agent = Convolves(lambda self: self.conv.weight.data.add_(1))
    agent.conv = nn.Conv1d(1, 1, 1)
    assert_compiled_matches_eager(agent, Counter)


@slow
@pytest.mark.parametrize("start", [1, 20])  # before the export, and long after the first checks
def test_a_float_that_initial_state_changes_is_refused_before_the_next_step(start):
    def change(self):
        self.epsilon = 0.99999 if self.starts >= start else 1.0

    steps = []
    env = counter(on_step=lambda self, action: steps.append(action))
    with (
        SegmentBatcher(ChangesAtReset(change), env, **SETTINGS | {"n_timesteps": 99}) as batcher,
        pytest.raises(ValueError, match=r'reads "epsilon", which has changed.*agent_info'),
    ):
        batcher.collect()
    assert len(steps) == 3 * 3 * (start - 1)


@slow
def test_load_state_dict_may_assign_a_buffer_but_not_change_a_float():
    class Loads(Reads):
        def load_state_dict(self, state_dict):
            self.level = 2 * state_dict["level"]
            self.epsilon = min(self.epsilon, float(state_dict["level"]))

    with SegmentBatcher(Loads(), Counter, **SETTINGS | {"n_workers": 1}) as batcher:
        assert batcher.collect()["x"][0, 0] == 1
        batcher.update({"level": torch.tensor([3.0])})
        assert batcher.collect()["x"][0, 1] == 6
        batcher.update({"level": torch.tensor([0.99999])})
        with pytest.raises(WorkerError, match='reads "epsilon", which has changed'):
            batcher.collect()


@slow
def test_a_graph_that_goes_wrong_late_is_caught_by_the_next_check(monkeypatch):
    agent = Does(lambda observation, _: {"x": observation["frame"] + 1})
    run, steps = Session.run, []

    def wrong(self, inputs, n):
        steps.append(results := run(self, inputs, n))
        results["output"]["x"][-1, 0] *= 1.01
        return results

    with SegmentBatcher(agent, Counter, **SETTINGS) as batcher:
        batcher.collect()
        monkeypatch.setattr(Session, "run", wrong)
        with pytest.raises(ValueError, match=r'different values for "x": \S+ in the graph'):
            for _ in range(60):
                batcher.collect()
    assert 20 + len(steps) == compiled_policy.CHECK_EVERY + 1


class Tied(Agent):
    """Takes the argmax of two sums that differ only by rounding, and keeps it in its state."""

    def __init__(self):
        super().__init__()
        self.cell, self.mix = (
            nn.GRUCell(5, 16),
            nn.utils.parametrizations.weight_norm(nn.Linear(16, 64)),
        )

    def initial_state(self, agent_info, n):
        return {"h": torch.zeros(n, 16), "choice": torch.zeros(n, 1)}

    def forward(self, state, observation, agent_info):
        h = self.cell(torch.cat([observation["frame"], state["choice"]], 1), state["h"])
        terms = self.mix(h).tanh()
        action = torch.stack([terms.sum(1), terms.flip(1).cumsum(1)[:, -1]], 1).argmax(1)
        return {"action": action}, {"h": h, "choice": action[:, None].float()}


@slow
@pytest.mark.parametrize(
    "make", [Tied, lambda: ActorCritic(*env_spaces("CartPole-v1"), cell="lstm")]
)
def test_checking_every_step_raises_no_false_alarm_and_changes_no_result(make, monkeypatch):
    torch.manual_seed(0)
    agent, batches = make(), []
    for every in (1, 10**9):
        monkeypatch.setattr(compiled_policy, "CHECK_EVERY", every)
        monkeypatch.setattr(compiled_policy, "FIRST_CHECKS", 0)
        with SegmentBatcher(agent, "CartPole-v1", **SETTINGS | {"n_timesteps": 300}) as batcher:
            batches.append(batcher.collect())
    assert batches[0] == batches[1]


@slow
@pytest.mark.parametrize(
    ("space", "valid", "outside"),
    [
        (spaces.Discrete(4), 1, -1),
        (spaces.Discrete(4), 1, 4),
        (spaces.MultiDiscrete([2, 3]), np.array([0, 0]), np.array([2, 0])),
    ],
)
def test_an_observation_outside_its_space_gets_the_eager_error(space, valid, outside):
    env = counter(
        99, observation_space=space, frame=lambda self: outside if self.t == 30 else valid
    )
    with SegmentBatcher(ActorCritic(*env_spaces(env)), env, **SETTINGS) as batcher:
        batcher.collect()
        with pytest.raises(ValueError, match=r'The observation "frame" is .*, which is not in'):
            batcher.collect()


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")
def test_what_a_signal_handler_reads_is_not_watched():
    agent = Reads()

    def step():
        signal.raise_signal(signal.SIGUSR1)
        agent({}, {"reward": torch.zeros(2)}, {})

    previous = signal.signal(signal.SIGUSR1, lambda *_: CONFIG.learning_rate)
    try:
        paths = Captured(agent, step).values()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert f"{__name__}.CONFIG.scale" in paths and f"{__name__}.CONFIG.learning_rate" not in paths
