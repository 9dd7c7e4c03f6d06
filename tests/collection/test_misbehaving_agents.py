import math
import threading

import gymnasium as gym
import pytest
import torch

from batchers import Agent, SegmentBatcher, WorkerError
from batchers.distributions import Categorical
from tests.helpers import Counter, Counting, Does, counter

ZEROS = torch.zeros(2, dtype=torch.int64)


class Returns(Agent):
    """Returns the given results in turn, for two environments."""

    def __init__(self, *results, initial=None):
        super().__init__()
        self.results, self.initial = list(results), initial or {}

    def initial_state(self, agent_info, n):
        return self.initial

    def forward(self, state, observation, agent_info):
        return self.results.pop(0)


def outputs(*dicts):
    return Returns(*[({"action": ZEROS} | output, {}) for output in dicts])


def collect(agent, env=Counter, n_timesteps=2, **settings):
    settings = {"n_envs": 2, "n_workers": 0} | settings
    with SegmentBatcher(agent, env, n_timesteps=n_timesteps, **settings) as batcher:
        return batcher.collect()


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (Agent(), "has no forward"),
        (Returns({"action": ZEROS, "x": ZEROS}), "returned a dict, not a pair"),
        (Returns((ZEROS, {})), "returned a Tensor as the output"),
        (Returns(({"act": ZEROS}, {})), r"returned \['act'\], but no \"action\""),
        (outputs({"action": ZEROS[:, None]}), r'"action" has shape \[2, 1\].*need \[2\]'),
        (outputs({"action": ZEROS.float()}), '"action" is torch.float32.*takes int64'),
        (outputs({"action": ZEROS.numpy()}), '"action" is a ndarray'),
        (outputs({}, {"action": ZEROS + 2}), '"action" is 2.*from 0 to 1'),
        (outputs({"action": ZEROS - 1}), '"action" is -1'),
        (outputs({"x": torch.zeros(1)}), r'"x" has shape \[1\], but the batch has 2 rows'),
        (outputs({"_x": ZEROS}), '"_x" is reserved'),
        (outputs({"reward": ZEROS}), '"reward" is reserved'),
        (outputs({"x": ZEROS.bfloat16()}), '"x" is torch.bfloat16'),
        (outputs({"x": torch.zeros(2, 3)}, {"x": torch.zeros(2, 1)}), r'"x" is \[n, 1\].*\[n, 3\]'),
        (outputs({"x": ZEROS}, {"x": ZEROS + 0.5}), '"x" is .*float32.*int64'),
        (outputs({"x": ZEROS}, {}), '"x" is missing'),
        (outputs({}, {"x": ZEROS}), '"x" .* no such key'),
        (Returns(({"action": ZEROS}, {"h": ZEROS})), 'state "h".*initial_state returned no such'),
        (Returns(initial={"h": torch.zeros(8)}), r'state "h" has shape \[8\].*2 rows'),
        (
            Returns(
                ({"action": ZEROS}, {"h": torch.zeros(2, 4)}), initial={"h": torch.zeros(2, 8)}
            ),
            r'state "h" is \[n, 4\].*\[n, 8\]',
        ),
        (
            Does(lambda *_: {"action": Categorical(logits=torch.ones(2, 2) * math.nan).sample()}),
            "NaN",
        ),
    ],
)
def test_the_error_names_the_key_the_value_and_what_was_expected(agent, message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        collect(agent)


@pytest.mark.parametrize(
    ("space", "action", "message"),
    [
        (gym.spaces.Box(-1, 1, (1,)), [[0.0], [math.nan]], r"is \[nan\].*finite"),
        (gym.spaces.Box(-math.inf, math.inf, (1,)), [[math.inf], [0]], r"is \[inf\]"),
        (gym.spaces.Box(-1, 1, (1,)), [[0], [1]], r"int64.*\.float\(\)"),
        (gym.spaces.MultiDiscrete([2, 3]), [[0, 2], [2, 0]], r"is \[2, 0\].*to \[1, 2\]"),
        (gym.spaces.MultiBinary(1), [[0], [256]], r"is \[256\]"),
        (gym.spaces.Dict(fire=gym.spaces.Discrete(2)), [0, 1], 'no "action/fire"'),
    ],
)
def test_actions_outside_their_space(space, action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        collect(outputs({"action": torch.tensor(action)}), counter(action_space=space))


def test_in_a_worker_the_same_message_comes_first():
    with pytest.raises(WorkerError, match=r'^worker 0 \(environments 0-1 .*"action" has shape'):
        collect(outputs({"action": ZEROS[:1]}), n_workers=1)


def test_what_cannot_be_pickled_is_named():
    agent, lock = Does(), threading.Lock()
    agent.inner = torch.nn.Linear(1, 1)
    agent.inner.lock = lock
    with pytest.raises(TypeError, match=r"agent\.inner\.lock, a lock, cannot be pickled"):
        collect(agent, n_workers=1)
    with pytest.raises(TypeError, match=r"env, a function, cannot be pickled.*lock"):
        collect(Does(), lambda: lock and Counter(), n_workers=1)
    assert collect(Does(), lambda: lock and Counter()).n_elems() == 2


def test_an_agent_may_keep_its_inputs_and_edit_its_initial_state():
    class KeepsInputs(Counting):
        start = torch.zeros(2)

        def initial_state(self, agent_info, n):
            return {"count": self.start, "previous": torch.zeros(n, 2)}

        def forward(self, state, observation, agent_info):
            state["count"] += 1
            output = {"action": ZEROS, **state}
            return output, {"count": state["count"], "previous": observation["frame"]}

    batch = collect(KeepsInputs(), n_timesteps=5)
    assert batch["count"][0].tolist() == [1, 2, 3, 1, 2]
    assert batch["previous"][0].tolist() == [[0, 0], [1, 0], [1, 1], [0, 0], [2, 0]]
