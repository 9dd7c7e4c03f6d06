"""`load_policy` and an exported file act as the agent does in a batcher."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from batchers import EpisodeBatcher, flatten_space, to_onnx
from batchers.agents import export_policy, load_agent, load_policy
from batchers.compile import onnx_runtime
from tests.agents import own_parts
from tests.agents.probes import train
from tests.helpers import Counter, Recurrent, close, counter

pytestmark = pytest.mark.usefixtures("elsewhere")
TAXI = "Taxi-v4"


class Nested(Counter):
    observation_space = spaces.Dict(a=spaces.Box(0, 9, (2,), np.float64), b=spaces.Discrete(3))
    action_space = spaces.Dict(aim=spaces.Box(0, 0.1, (2,)), keys=spaces.MultiBinary(2))

    def frame(self):
        return {"a": 9 * self.np_random.random(2), "b": self.t % 3}

    def on_step(self, action):
        assert action in self.action_space


CASES = [
    ("ppo", TAXI, {"action_mask": True, "recurrent": True, "cell": "lstm"}),
    ("a2c", Nested, {}),
    ("ppo", "CartPole-v1", {"encoder": own_parts.Remembers}),
    ("dqn", TAXI, {"action_mask": True}),
    ("ddpg", "Pendulum-v1", {"noise": "ornstein-uhlenbeck"}),
    ("dpo", "Pendulum-v1", {}),
    ("sac", "Pendulum-v1", {}),
    ("dqn", TAXI, {"action_mask": True, "recurrent": True}),
]


def trained(algorithm, env, settings):
    """A run, and one greedy episode of it from a batcher."""
    folder = train(algorithm, env, steps=150, **settings)
    own = {"info_keys": ["action_mask"] * (env == TAXI), "max_episode_steps": 12, "n_workers": 0}
    with EpisodeBatcher(load_agent(folder), env, **own) as batcher:
        return folder, batcher.collect(1, {"stochastic": False}, seeds=[5])


@pytest.mark.parametrize(("algorithm", "env", "settings"), CASES)
def test_predict_takes_and_gives_what_the_environment_does(algorithm, env, settings):
    folder, episode = trained(algorithm, env, settings)
    policy, env = load_policy(folder), gym.make(env) if isinstance(env, str) else env()
    (observation, info), state, reward = env.reset(seed=5), None, 0.0
    for t in range(episode.n_timesteps()):
        action, state = policy.predict(observation, state, info=info, reward=reward)
        assert action in env.action_space
        for key in flatten_space(env.action_space, "action"):
            part = action[key[7:]] if "/" in key else action
            close(episode.get(f"_last_{key}", episode[key])[0, t], part)
        observation, reward, _, _, info = env.step(action)


def test_predict_samples_when_asked_and_names_what_is_missing():
    policy = load_policy(train("ppo", TAXI, steps=1, action_mask=True))
    observation, info = gym.make(TAXI).reset(seed=0)
    actions = {policy.predict(observation, deterministic=False, info=info)[0] for _ in range(60)}
    assert actions == set(np.flatnonzero(info["action_mask"]))
    with pytest.raises(ValueError, match="info=info"):
        policy.predict(observation)
    with pytest.raises(ValueError, match=r'"frame" has shape \[2\].*Give one observation'):
        policy.predict([0, 1], info=info)


class Paid(Counter):
    """Gives a level at every step, and a bonus at the second."""

    def info(self):
        return {"level": 3} | ({"bonus": 0.5} if self.t == 2 else {})

    def action_masks(self):
        return np.array([True, True])


class ReadsAll(nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        type(self).seen = {key: observation[key][0].item() for key in ("level", "bonus", "bonus?")}
        return torch.stack([observation[key].float() for key in ("reward", "level", "bonus")], 1)


def test_predict_never_makes_up_what_the_agent_reads():
    folder = train("ppo", Paid, steps=1, encoder=ReadsAll, info_keys=["level", "bonus?"])
    policy, frame = load_policy(folder), np.zeros(2, np.float32)
    with pytest.raises(ValueError, match=r"info keys \['level', 'bonus'\].*info=info"):
        policy.predict(frame)
    with pytest.raises(ValueError, match='info has no "level"'):
        policy.predict(frame, info={})
    _, state = policy.predict(frame, info={"level": 3})
    assert ReadsAll.seen == {"level": 3, "bonus": 0, "bonus?": False}
    with pytest.raises(ValueError, match="reward=reward"):
        policy.predict(frame, state, info={"level": 3})
    policy.predict(frame, state, info={"level": 4, "bonus": 0.5}, reward=1.0)
    assert ReadsAll.seen == {"level": 4, "bonus": 0.5, "bonus?": True}


def test_predict_names_the_method_that_gives_the_mask():
    policy, frame = load_policy(train("ppo", Paid, steps=1, action_mask=True)), np.zeros(2)
    with pytest.raises(ValueError, match=r"action_masks\(\)"):
        policy.predict(frame, info={"level": 3})
    action, state = policy.predict(frame, info={"action_mask": [False, True]})
    assert (action, policy.predict(frame, state, info={"action_mask": [1, 0]})[0]) == (1, 0)


class Angles(nn.Module):
    """Operations that ONNX gets wrong at (0, -3), or has no float64 kernel for."""

    def __init__(self, space):
        super().__init__()

    def forward(self, observation):
        y, x = observation["frame"].double().unbind(1)
        return torch.stack([y.atan2(x), y.atan(), nn.functional.elu(x)], 1)


class Compass(Counter):
    action_space = spaces.Dict(
        {
            kind: spaces.Box(0, 3, (2,), np.dtype(kind))
            for kind in ("int8", "uint8", "int16", "uint16", "uint32", "float16", "float64")
        }
    )

    def frame(self):
        return np.array([self.t % 2, -3], np.float32)


@pytest.mark.compiled
def test_an_exported_file_acts_as_predict_does_in_every_dtype():
    folder = train("ppo", Compass, steps=1, encoder=Angles)
    session = onnx_runtime.load().InferenceSession(export_policy(folder))
    for frame in np.float32([[0, -3], [-0.0, -3], [1, 2], [0, 0]]):
        expected, _ = load_policy(folder).predict(frame)
        results = session.run(None, {"frame": frame[None]})
        for output, found in zip(session.get_outputs(), results, strict=True):
            action = expected[output.name.removeprefix("action/")]
            np.testing.assert_allclose(
                found[0], action, 2e-3 if found.itemsize == 2 else 1e-6, strict=True
            )


@pytest.mark.compiled
def test_a_file_that_would_act_otherwise_is_not_written():
    class WrongLater(Angles):
        def forward(self, observation):
            frame = observation["frame"]
            return 0.3 * frame * (1 + (frame[:, 1:] == 2) * torch.compiler.is_exporting())

    env = counter(action_space=spaces.Box(-np.inf, np.inf, (1,)))
    folder = train("ppo", env, steps=1, encoder=WrongLater)
    with pytest.raises(ValueError, match=r'cannot be exported: .* different values for "action"'):
        export_policy(folder, env=env, encoder=WrongLater)
    assert not list(folder.glob("policy*"))


@pytest.mark.compiled
@pytest.mark.parametrize(("algorithm", "env", "settings"), CASES)
def test_onnx_runtime_alone_plays_the_exported_file(algorithm, env, settings):
    folder, episode = trained(algorithm, env, settings)
    file = export_policy(folder)
    assert b".py" not in file.read_bytes()
    session = onnx_runtime.load().InferenceSession(file)
    inputs, outputs = session.get_inputs(), [each.name for each in session.get_outputs()]
    assert "episode_start" not in [each.name for each in inputs]  # which none of them reads
    state = {
        each.name: np.zeros((1, *each.shape[1:]), np.float32)
        for each in inputs
        if each.name.startswith("state/")
    }
    for t in range(episode.n_timesteps()):
        feeds = {e.name: episode[e.name][:, t].numpy() for e in inputs if e.name not in state}
        for name, result in zip(outputs, session.run(None, feeds | state), strict=True):
            if name.startswith("action"):
                close(episode.get(f"_last_{name}", episode[name])[:, t], result, 1e-4)
            elif name.removeprefix("next_") in state:
                state[name.removeprefix("next_")] = result


def test_a_random_action_or_a_learned_first_state_is_not_exported():
    agent, example = Recurrent(), {"frame": torch.zeros(2, 4), "reward": torch.zeros(2)}
    example |= {"last_action": torch.zeros(2).long(), "episode_start": torch.ones(2).bool()}
    with pytest.raises(ValueError, match="not all zeros"):
        to_onnx(agent, example)
    agent.start.data.zero_()
    with pytest.raises(ValueError, match='"action" is random'):
        to_onnx(agent, example)
