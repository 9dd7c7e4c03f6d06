"""A compiled agent plays the episodes that the eager one does, also after an `update`."""

import queue
import re
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from batchers import Agent, EpisodeBatcher, SegmentBatcher, VectorEnvs, env_spaces, exploration
from batchers.agents import ActorCritic, DeterministicAgent, DistillationAgent, QAgent
from batchers.compile import translation
from batchers.distributions import Categorical, Gaussian
from tests.helpers import ROOT, Counter, Does, Recurrent, close, counter
from tests.test_docs import code_of

slow = pytest.mark.compiled
TAXI = "Taxi-v4"
MASKED = {"info_keys": ["action_mask"]}


def eager_and_compiled(agent, env, agent_info=None, **settings):
    """Two batches of segments in each mode. The weights are changed before the second."""
    changed = {
        name: tensor + 0.05 * torch.rand_like(tensor) if tensor.is_floating_point() else tensor
        for name, tensor in agent.state_dict().items()
    }
    settings = {"n_envs": 3, "n_timesteps": 12, "n_workers": 0, "max_episode_steps": 7} | settings
    for compile in (False, True):
        with SegmentBatcher(agent, env, seed=0, compile=compile, **settings) as batcher:
            first = batcher.collect(agent_info)
            batcher.update(changed)
            yield first, batcher.collect()


def assert_compiled_matches_eager(*arguments, **settings):
    for eager, compiled in zip(*eager_and_compiled(*arguments, **settings), strict=True):
        assert eager.lengths.equal(compiled.lengths) and eager.lengths.sum() > 0
        for expected, found in ((eager, compiled), (eager.info, compiled.info)):
            assert list(found) == list(expected)
            for key in expected:
                assert found[key].dtype == expected[key].dtype, key
                close(found[key], expected[key], 1e-3)


def random_frames(observation_space, action_space=Counter.action_space):
    def frame(self):
        observation_space.seed(int(self.np_random.integers(1000)))
        return observation_space.sample()

    return counter(5, observation_space=observation_space, action_space=action_space, frame=frame)


IMAGE = spaces.Box(0, 255, (40, 40, 3), np.uint8)
MIXED = spaces.Dict(image=IMAGE, cell=spaces.Discrete(4), speed=spaces.Box(-1, 1, (2,), np.float64))
ACTIONS = spaces.Dict(aim=spaces.Box(-1, 1, (2,)), keys=spaces.MultiDiscrete([2, 3], start=[1, 0]))
SOME_GREEDY = {"stochastic": [True, False, True]}
BUILT_IN = [
    pytest.param(ActorCritic, {"cell": "gru"}, TAXI, SOME_GREEDY, MASKED, id="gru and a mask"),
    pytest.param(
        ActorCritic, {}, random_frames(MIXED, ACTIONS), None, {}, marks=slow, id="images and dicts"
    ),
    pytest.param(ActorCritic, {"cell": "lstm"}, "Pendulum-v1", None, {}, marks=slow, id="lstm"),
    pytest.param(QAgent, {}, TAXI, {"epsilon": [0.0, 0.5, 1.0]}, MASKED, marks=slow, id="dqn"),
    pytest.param(DeterministicAgent, {}, "Pendulum-v1", {"sigma": 0.3}, {}, marks=slow, id="ddpg"),
    pytest.param(DistillationAgent, {}, "Pendulum-v1", SOME_GREEDY, {}, marks=slow, id="dpo, beta"),
    pytest.param(DistillationAgent, {}, TAXI, None, MASKED, marks=slow, id="dpo, a mask"),
]


@pytest.mark.parametrize(("kind", "arguments", "env", "agent_info", "settings"), BUILT_IN)
def test_a_built_in_agent(kind, arguments, env, agent_info, settings):
    assert_compiled_matches_eager(kind(*env_spaces(env), **arguments), env, agent_info, **settings)


@slow
@pytest.mark.parametrize(
    ("page", "env", "agent_info", "settings"),
    [
        ("docs/first-steps.md", "CartPole-v1", None, {}),
        ("docs/agents.md", TAXI, {"temperature": [0.5, 1.0, 2.0]}, MASKED),
        ("docs/off-policy.md", "CartPole-v1", {"epsilon": 0.5}, {}),
    ],
)
def test_an_agent_of_the_manual(page, env, agent_info, settings):
    code, names = code_of(ROOT / page), {}
    found = re.search(r"(?ms)^class (\w+)\(Agent\):.*?(?=^\S)", code)
    exec("\n".join([*re.findall(r"(?m)^(?:import|from) .*", code), found[0]]), names)
    assert_compiled_matches_eager(names[found[1]](), env, agent_info, **settings)


class Awkward(Agent):
    """Uses len(), edits its inputs, and has weights that are tied, transposed, 0-d and unused."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(1, 1)
        self.second.weight = self.first.weight
        self.last, self.std = nn.Parameter(torch.randn(1, 3).T), nn.Parameter(torch.tensor(0.3))
        self.mix = nn.Parameter(torch.randn(3, 3).T)
        self.plain = torch.tensor([1.0, 2.0, 3.0])

    def initial_state(self, agent_info, n):
        return {"noise": torch.zeros(n, 1), "kept": torch.ones(n)}

    def forward(self, state, observation, agent_info):
        frame = observation["frame"].mul_(self.plain)
        mean = self.second(self.first(frame).tanh()) @ self.mix @ self.last
        noise = exploration.ornstein_uhlenbeck(state["noise"], 0.2)
        action = Gaussian(mean=mean, std=self.std).sample() + noise
        output = {"action": action, "same": action, "echo": frame, "one": torch.ones(len(frame))}
        return output, {"noise": noise, "kept": state["kept"]}


@slow
def test_an_awkward_agent_in_a_batch_that_shrinks():
    agent = Awkward()
    env = counter(
        observation_space=spaces.Box(-9, 9, (3,)),
        action_space=spaces.Box(-2, 2, (1,)),
        frame=lambda self: self.np_random.random(3, np.float32),
        on_reset=lambda self: self.options.update(length=self.np_random.integers(2, 30)),
    )
    assert_compiled_matches_eager(agent, env, n_envs=6, autoreset=False, max_episode_steps=None)


@slow
def test_a_module_that_replaces_its_tensors_when_it_loads():
    class Replacing(Recurrent):
        def load_state_dict(self, state_dict):
            copies = {name: tensor.clone() for name, tensor in state_dict.items()}
            return super().load_state_dict(copies, assign=True)

    assert_compiled_matches_eager(Replacing(), "CartPole-v1")


@slow
@pytest.mark.parametrize("n_envs", [1, 5])
def test_a_vector_environment(n_envs):
    env = VectorEnvs(lambda n: gym.make_vec("CartPole-v1", n))
    settings = {"n_envs": n_envs, "n_timesteps": 40, "max_episode_steps": None}
    assert_compiled_matches_eager(Recurrent(), env, n_workers=2, **settings)


@slow
def test_one_export_serves_every_worker_and_update_until_the_inputs_change(monkeypatch):
    exports, translate = [], translation.translate
    monkeypatch.setattr(translation, "translate", lambda *a: exports.append(0) or translate(*a))
    agent = Does(lambda observation, info: {"seen": info.get("x", observation["reward"]) + 0})
    with EpisodeBatcher(agent, Counter, n_envs=4, max_pending=2, compile=True) as batcher:
        for n_episodes in (7, 1):
            batcher.update(agent.state_dict())
            assert batcher.collect(n_episodes)["seen"].tolist() == [[0, 1, 1]] * n_episodes
        assert len(exports) == 1
        batcher.execute(2, {"x": [5.0, 6.0]})
        batcher.execute(2)
        assert batcher.get()["seen"].tolist() == [[5] * 3, [6] * 3]
        assert batcher.get()["seen"].tolist() == [[0, 1, 1]] * 2
        assert len(exports) == 2


@slow
def test_an_info_entry_that_widens_in_the_middle_of_a_request():
    env = counter(9, info=lambda self: {"level": 1 if self.t < 3 else 0.5})
    agent = Does(lambda observation, _: {"twice": 2 * observation["level"].float()})
    with SegmentBatcher(
        agent, env, n_envs=2, n_timesteps=5, info_keys=["level"], compile=True
    ) as batcher:
        assert batcher.collect()["twice"].tolist() == [[2, 2, 2, 1, 1]] * 2


@slow
def test_another_batchers_threads_can_play_in_the_middle_of_an_export():
    """An evaluation does this during training, while the exporter has patched torch's modules."""
    settings, during = {"backend": "thread", "n_envs": 4}, queue.SimpleQueue()
    agent = ActorCritic(*env_spaces("CartPole-v1"), cell="gru")
    with EpisodeBatcher(agent, "CartPole-v1", **settings) as eager, ThreadPoolExecutor(1) as pool:
        before = eager.collect(4, seeds=range(4))

        class Waits(Recurrent):
            def forward(self, state, observation, agent_info):
                if type(observation["frame"]) is not torch.Tensor:  # it is being traced
                    during.put(pool.submit(eager.collect, 4, seeds=range(4)).result())
                return super().forward(state, observation, agent_info)

        assert_compiled_matches_eager(Waits(), "CartPole-v1")
    assert during.qsize() and all(during.get() == before for _ in range(during.qsize()))


class Chooses(Agent):
    """Takes its logits, its mask and a shift of its action from `agent_info`."""

    def forward(self, state, observation, agent_info):
        policy = Categorical(logits=agent_info["logits"], action_mask=agent_info["mask"])
        return {"action": policy.sample() + agent_info["shift"]}, state


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"logits": [[0.0, torch.nan]]}, "The logits hold NaN"),
        pytest.param({"logits": [[-torch.inf] * 2]}, "no action is legal", marks=slow),
        pytest.param({"mask": [[0, 0]]}, "no action is legal", marks=slow),
        pytest.param({"shift": 2}, r'"action" is [23], .* from 0 to 1', marks=slow),
        pytest.param({"shift": [[0]]}, r'"action" has shape \[1, 1\]', marks=slow),
    ],
)
def test_an_invalid_action_gets_its_usual_error(wrong, message):
    right = {"logits": [[0.0, 0.0]], "mask": [[1, 1]], "shift": 0}
    with EpisodeBatcher(Chooses(), Counter, n_workers=0, compile=True) as batcher:
        batcher.collect(1, right)
        with pytest.raises(ValueError, match=message):
            batcher.collect(1, right | wrong)


@slow
def test_nan_weights_get_through_clipping_to_the_error():
    agent = DeterministicAgent(*env_spaces("Pendulum-v1"))
    with EpisodeBatcher(agent, "Pendulum-v1", n_workers=0, compile=True) as batcher:
        batcher.collect(1)
        next(agent.parameters()).data.fill_(torch.nan)
        batcher.update(agent.state_dict())
        with pytest.raises(ValueError, match=r'"action" is \[nan\]'):
            batcher.collect(1)
