"""Every algorithm on every kind of observation, action and mask."""

import functools
import math
import random
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from batchers import SegmentBatcher
from batchers.agents import ActorCritic, evaluate, export_policy, load_agent, load_policy, resume
from batchers.agents.networks.images import image_axes
from batchers.compile import onnx_runtime
from tests.agents.probes import SMALL, train
from tests.collection.reference import flat

pytestmark = pytest.mark.usefixtures("elsewhere")


def vector(dtype, low, high, off, on, noise):
    """A space, and how it shows a bit: as `off` or `on`, beside a number of the size `noise`."""
    space = spaces.Box(np.full(2, low, dtype), np.full(2, high, dtype), dtype=dtype)
    return space, lambda bit, rng: np.array([on if bit else off, rng.random() * noise], dtype)


def image(shape, dtype, high, on):
    def show(bit, rng):
        frame = np.zeros(shape, dtype)
        frame.flat[: frame.size // 3] = on * bit
        frame.flat[-1] = on * rng.integers(2)
        return frame

    return spaces.Box(0, high, shape, dtype), show


OBSERVATIONS = {
    "floats": vector(np.float32, -np.inf, np.inf, 0, 1, 1e6),
    "tiny floats": vector(np.float32, -1, 1, 0, 1e-7, 1),
    "floats far from zero": vector(np.float64, 0, np.inf, 1e5, 1e5 + 1, 1),
    "half floats": vector(np.float16, -6e4, 6e4, 0, 1, 5e4),
    "flag and count": vector(np.int32, 0, 50_000, 0, 1, 50_000),
    "flag and million": vector(np.int64, 0, 10**6, 0, 1, 10**6),
    "integers without bounds": vector(np.int64, -(2**63), 2**63 - 1, -1, 1, 1e9),
    "bytes": vector(np.uint8, 0, 255, 0, 1, 255),
    "scalar": (spaces.Box(0, 500, ()), lambda bit, rng: np.float32(100 + bit)),
    "discrete": (spaces.Discrete(3, start=-1), lambda bit, rng: int(bit) - 1),
    "multi-discrete": (spaces.MultiDiscrete([[2, 9]]), lambda b, rng: [[b, rng.integers(9)]]),
    "bits": (spaces.MultiBinary(2), lambda bit, rng: [bit, rng.integers(2)]),
    "nested": (
        spaces.Dict(a=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1e4)])),
        lambda bit, rng: {"a": (int(bit), [1e4 * rng.random()])},
    ),
    "codes in bytes": image((7, 7, 3), np.uint8, 255, 1),
    "grid of bits": image((6, 6, 4), bool, 1, 1),
    "depths": image((1, 8, 8), np.float32, np.inf, 3e4),
    "grey": image((36, 36), np.uint8, 255, 200),
    "stack of colour": image((2, 8, 8, 3), np.uint8, 255, 200),
    "stack of grey": image((2, 8, 8, 1), np.int16, 32767, 9),
}
ACTIONS = {  # each with a mask that leaves the last value of each choice out
    "discrete": (spaces.Discrete(3, start=2), [1, 1, 0]),
    "multi-discrete": (spaces.MultiDiscrete([5, 3]), [1, 1, 1, 1, 0, 1, 1, 0]),
    "bits": (spaces.MultiBinary(2), [1, 0, 1, 0]),
    "integers": (spaces.Box(-1, 1, (1,), np.int8), [1, 1, 0]),
    "nested": (spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(2)]), [1, 0]),
    "floats": (spaces.Box(2, 5, (2, 1), np.float64), None),
    "floats without bounds": (spaces.Box(-3.4e38, 3.4e38), None),
}
TAKES = {"dqn": {"discrete"}, "dpo": {"discrete", "floats"}}
TAKES |= {algorithm: {"floats"} for algorithm in ("ddpg", "td3", "sac")}


class Bit(gym.Env):
    """Shows a bit at each step. In Discrete(2), naming it pays 1. It refuses an illegal action."""

    def __init__(self, observation, action=None, mask=None):
        self.observation_space, self.show = OBSERVATIONS[observation]
        self.action_space, legal = ACTIONS[action] if action else (spaces.Discrete(2), None)
        self.mask, self.legal = mask, np.array(legal if mask else [], np.int8)
        if mask == "frame":
            parts = {"seen": self.observation_space, "action_mask": spaces.MultiBinary(len(legal))}
            self.observation_space = spaces.Dict(parts)
        if mask == "method":
            self.action_masks = lambda: self.legal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = self.np_random.integers(2)
        frame = self.show(self.bit, self.np_random)
        if self.mask == "frame":
            frame = {"seen": frame, "action_mask": self.legal}
        return frame, {"action_mask": self.legal} if self.mask == "info" else {}

    def step(self, action):
        assert action in self.action_space
        if self.mask:
            choice = action[1] if isinstance(action, tuple) else action
            last = {3: [4], 8: [4, 2], 4: [1, 1], 2: [1]}[len(self.legal)]
            assert (np.ravel(choice) != ([1] if self.action_space.shape == (1,) else last)).all()
        reward = float(self.action_space == spaces.Discrete(2) and action == self.bit)
        frame, info = self.reset()
        return frame, reward, self.np_random.random() < 0.5, False, info


def combinations():
    """Each algorithm with each action space, and with observations and masks in a seeded order."""
    rng, observations = random.Random(0), []
    for algorithm in SMALL:
        for action, (_, legal) in ACTIONS.items():
            if action in TAKES.get(algorithm, ACTIONS):
                observations = observations or rng.sample(sorted(OBSERVATIONS), len(OBSERVATIONS))
                mask = rng.choice(["info", "frame", "method", None]) if legal else None
                yield algorithm, observations.pop(), action, mask


def trained(algorithm, observation, action, mask):
    env = functools.partial(Bit, observation, action, mask)
    folder = train(algorithm, env, steps=100, action_mask=mask in ("info", "method"))
    return env, resume(folder, 150, env=env)


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize(("algorithm", "observation", "action", "mask"), list(combinations()))
def test_it_trains_resumes_and_plays_legal_actions(algorithm, observation, action, mask):
    make, folder = trained(algorithm, observation, action, mask)
    assert math.isfinite(evaluate(folder, 2, n_workers=0, env=make)["mean_return"])
    env, policy = make(), load_policy(folder, env=make)
    for seed in range(5):
        frame, _ = env.reset(seed=seed)
        env.step(policy.predict(frame, None, False, info={"action_mask": env.legal})[0])


@pytest.mark.compiled
@pytest.mark.parametrize(("algorithm", "observation", "action", "mask"), [*combinations()][1::3])
def test_its_export_acts_as_it_does(algorithm, observation, action, mask):
    make, folder = trained(algorithm, observation, action, mask)
    session = onnx_runtime.load().InferenceSession(export_policy(folder, env=make))
    env, policy = make(), load_policy(folder, env=make)
    for seed in range(5):
        frame, _ = env.reset(seed=seed)
        given = {k: v.numpy() for k, v in flat(env.observation_space, frame, "frame").items()}
        given["action_mask"] = env.legal
        inputs = {each.name: given[each.name][None] for each in session.get_inputs()}
        expected = policy.predict(frame, info={"action_mask": env.legal})[0]
        for key, value in flat(env.action_space, expected, "action").items():
            np.testing.assert_allclose(session.run([key], inputs)[0][0], value, atol=1e-4)


@pytest.mark.parametrize("algorithm", TAKES)
def test_what_it_cannot_act_in_is_refused_before_a_folder_is_made(algorithm, tmp_path):
    for action in ACTIONS.keys() - TAKES[algorithm]:
        with pytest.raises(ValueError, match=rf"{algorithm}.* cannot act in.*Use .*ppo"):
            train(algorithm, functools.partial(Bit, "floats", action))
    assert not list(tmp_path.iterdir())


@pytest.mark.course
@pytest.mark.parametrize("observation", OBSERVATIONS)
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_rewarded_bit_is_found_in_any_observation(algorithm, observation):
    env = functools.partial(Bit, observation)
    settings = {"gamma": 0.0, "learning_rate": 3e-3, "n_envs": 8}
    folder = train(algorithm, env, steps=2048 if algorithm == "ppo" else 1024, **settings)
    score = evaluate(folder, 64, n_workers=0, env=env)
    assert score["mean_return"] / score["mean_length"] > 0.9


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("trpo", {}), ("dpo", {"learner": "trpo", "n_critic_updates": 1})]
)
def test_a_trust_region_takes_a_channels_last_image(algorithm, settings):
    env = functools.partial(Bit, "codes in bytes")
    folder = train(algorithm, env, steps=48, cg_max_steps=1, **settings)
    assert any(isinstance(part, nn.Conv2d) for part in load_agent(folder, env=env).modules())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("shape", "layout", "axes"),
    [
        ((4, 84, 84), "auto", (1, 2)),
        ((210, 160, 3), "auto", (0, 1)),
        ((10, 10, 12), "auto", (0, 1)),
        ((50, 40, 40), "auto", (1, 2)),
        ((4, 96, 96, 3), "auto", (1, 2)),
        ((4, 84, 84, 1), "auto", (1, 2)),
        ((4, 3, 60, 80), "auto", (2, 3)),
        ((3, 3, 2), "auto", None),
        ((50, 41, 40), "channels_first", (1, 2)),
        ((4, 84, 84), "flat", None),
    ],
)
def test_an_images_sides_are_found(shape, layout, axes):
    assert image_axes(spaces.Box(0, 255, shape, np.uint8), "frame", layout) == axes


@pytest.mark.parametrize(
    ("space", "value"), [(spaces.Discrete(5), 5), (spaces.MultiDiscrete([2, 3]), [2, 0])]
)
def test_a_value_outside_its_space_is_named(space, value):
    agent = ActorCritic(spaces.Dict(cell=space), spaces.Discrete(2))
    with pytest.raises(ValueError, match=r'"frame/cell" is .*[52].*not in .*Discrete'):
        agent.policy({"frame/cell": torch.tensor([value])})


def test_a_flat_mask_reaches_the_loss():
    env = functools.partial(Bit, "floats", "multi-discrete", "info")
    agent = ActorCritic(env().observation_space, env().action_space)
    nn.init.zeros_(agent.heads[0].layer.weight)
    settings = {"n_envs": 2, "n_timesteps": 20, "n_workers": 0, "info_keys": ["action_mask"]}
    with warnings.catch_warnings(), SegmentBatcher(agent, env, **settings) as batcher:
        warnings.simplefilter("error")
        steps = batcher.collect().valid_steps()
    assert agent.log_prob(agent.policy(steps), steps).exp().tolist() == pytest.approx([1 / 8] * 40)
