"""The losses by hand, and what the algorithms learn where the right answer is known."""

import math

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces

from batchers import EpisodeBatcher, env_spaces, replay
from batchers.agents import ActorCritic, a2c, evaluate, load_agent, reinforce
from tests.collection.test_against_reference import Random
from tests.helpers import Counter, close, counter, spoiled

QUICK = {"n_workers": 0, "eval_episodes": 0, "hidden_size": 16}
ALGORITHMS = [
    (a2c, {"reward_scale": 1.0, "n_envs": 4, "n_timesteps": 7}),
    (reinforce, {"reward_scale": 1.0, "n_episodes": 4}),
]


class Aim(Counter):
    """One step, which pays most, 3, for the action [5, 2]."""

    action_space = spaces.Box(2, 5, (2,))

    def step(self, action):
        assert action in self.action_space
        return self.frame(), action[0] - action[1], True, False, {}

    def frame(self):
        return [0, 1]


class Recall(Counter):
    """Shows a cue, and pays two steps later for the action that repeats it."""

    def on_reset(self):
        self.cue = self.np_random.integers(2)

    def frame(self):
        return [(2 * self.cue - 1) * (self.t == 0), 0]

    def step(self, action):
        frame, _, terminated, truncated, info = super().step(action)
        return frame, float(terminated and action == self.cue), terminated, truncated, info


gym.register("tests/Aim-v0", Aim)
gym.register("tests/Recall-v0", Recall)
gym.register("tests/Once-v0", counter(1, frame=lambda self: [0, 1]))


def play(agent, env, n=3, **request):
    with EpisodeBatcher(agent, env, n_envs=2, n_workers=0, seed=0) as batcher:
        return batcher.collect(n, **request)


def fixed_agent(critic=True):
    """Plays uniformly, and values everything at 2."""
    agent = ActorCritic(*env_spaces(Counter), critic=critic)
    agent.heads[0].layer.weight.data.zero_()
    if critic:
        agent.value.weight.data.zero_()
        agent.value.bias.data.fill_(2)
    return agent


@pytest.mark.parametrize(("terminates", "advantages"), [(True, [0.35, -1]), (False, [1.16, 0.8])])
def test_a2c_losses_by_hand(terminates, advantages):
    agent = fixed_agent()
    config = a2c.Config("", gamma=0.9, gae_lambda=0.5, reward_scale=1.0)
    terms = a2c.losses(agent, play(agent, counter(2, terminates)), config)
    close(terms["policy_loss"], math.log(2) * sum(advantages) / 2)
    close(terms["value_loss"], sum(a**2 for a in advantages) / 2)
    close(terms["entropy_loss"], -math.log(2))


def test_reinforce_with_credits_by_hand():
    agent = fixed_agent(critic=False)
    batch = play(agent, counter(4), 1)
    close(reinforce.credits(batch, 0.9), [[0.729, 0.81, 0.9, 1]])
    terms = reinforce.losses(
        agent, batch, reinforce.Config("", gamma=0.9, credit=0.9, baseline=False, reward_scale=1)
    )
    close(terms["policy_loss"], math.log(2) * (3.439 * 0.729 + 2.71 * 0.81 + 1.9 * 0.9 + 1) / 4)


@pytest.mark.parametrize("algorithm", [a2c, reinforce])
def test_each_loss_reaches_its_own_network_and_ignores_the_padding(algorithm):
    agent, config = ActorCritic(*env_spaces(Counter)), algorithm.Config("")
    batch = play(agent, Counter, env_info={"length": [1, 4, 2]})
    for name, own in [("policy_loss", {"actor", "heads"}), ("value_loss", {"critic", "value"})]:
        gradients = []
        for version in (batch, spoiled(batch, math.nan)):
            agent.zero_grad()
            algorithm.losses(agent, version, config)[name].backward()
            gradients.append({k: p.grad for k, p in agent.named_parameters() if p.grad is not None})
        assert {key.partition(".")[0] for key in gradients[0]} == own
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("algorithm", [a2c, reinforce])
@pytest.mark.parametrize("terminates", [True, False])
def test_the_final_observation_matters_only_after_a_time_limit(algorithm, terminates):
    agent = ActorCritic(*env_spaces(Counter))
    batch = play(agent, counter(3, terminates))
    before = algorithm.losses(agent, batch, algorithm.Config(""))["value_loss"]
    batch["_frame"][:, -1] = -5
    assert (
        algorithm.losses(agent, batch, algorithm.Config(""))["value_loss"] == before
    ) == terminates


@pytest.mark.parametrize(("algorithm", "settings"), ALGORITHMS)
@pytest.mark.parametrize(
    ("env", "steps", "value"), [("batchers/Forever-v0", 6000, 10), ("tests/Once-v0", 600, 1)]
)
def test_the_critic_learns_the_true_value(tmp_path, algorithm, settings, env, steps, value):
    config = algorithm.Config(
        env, steps=steps, gamma=0.9, learning_rate=0.03, logdir=tmp_path, **settings, **QUICK
    )
    agent = load_agent(algorithm.train(config))
    assert replay(agent, play(agent, env))["value"][0, 0].item() == pytest.approx(value, rel=0.1)


@pytest.mark.parametrize(("algorithm", "settings"), [*ALGORITHMS, (reinforce, {"baseline": False})])
@pytest.mark.parametrize(
    ("env", "steps", "least"), [("batchers/TwoArms-v0", 600, 2), ("tests/Aim-v0", 1200, 2.9)]
)
def test_the_policy_learns_the_best_action(tmp_path, algorithm, settings, env, steps, least):
    config = algorithm.Config(
        env, steps=steps, learning_rate=0.01, logdir=tmp_path, **settings, **QUICK
    )
    assert evaluate(algorithm.train(config), 4, n_workers=0)["mean_return"] >= least


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_a_recurrent_agent_remembers(tmp_path, cell):
    settings = {
        "recurrent": True,
        "cell": cell,
        "n_timesteps": 6,
        "n_envs": 16,
        "learning_rate": 0.01,
    }
    folder = a2c.train(
        a2c.Config("tests/Recall-v0", steps=6000, logdir=tmp_path, **settings, **QUICK)
    )
    assert evaluate(folder, 20, n_workers=0)["mean_return"] == 1


@pytest.mark.parametrize("cell", [None, "lstm"])
def test_every_fixed_shape_space_has_an_encoder_and_a_head(cell):
    simple = [
        spaces.Box(2, 5, (2, 2)),
        spaces.Box(-math.inf, math.inf, (), "float64"),
        spaces.Box(-2, 2, (2,), "int8"),
        spaces.Box(0, 1, (2,), bool),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -5]]),
        spaces.MultiBinary((2, 2)),
    ]
    images = [
        spaces.Box(0, 255, shape, "uint8")
        for shape in [(7, 7, 3), (4, 40, 36), (40, 40), (8, 4, 6)]
    ]
    frames = spaces.Dict({"a.b": spaces.Tuple(simple), "images": spaces.Tuple(images)})
    actions = spaces.Tuple([spaces.Dict(inner=spaces.Tuple(simple))])
    agent = ActorCritic(frames, actions, 8, cell)
    request = {"agent_info": {"stochastic": [True, False, True]}, "env_info": {"longest": 5}}
    batch = play(agent, lambda: Random(frames, actions), **request)
    sum(a2c.losses(agent, batch, a2c.Config("")).values()).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in agent.parameters())
    convolutions = [m.in_channels for m in agent.actor.modules() if isinstance(m, torch.nn.Conv2d)]
    assert convolutions == [3, 16, 4, 32, 64, 1, 32, 64]


def test_floats_are_standardised_by_all_that_was_observed():
    agent = ActorCritic(*env_spaces(Counter))
    for value, lengths in [(0, [1, 3]), (10, [2, 2])]:
        env = counter(frame=lambda self, value=value: [100 + value, 7])
        agent.observe(play(agent, env, 2, env_info={"length": lengths}))
    copy = ActorCritic(*env_spaces(Counter))
    copy.load_state_dict(agent.state_dict())
    close(copy.critic.encoders[0](torch.tensor([[105.0, 7], [95, 7]])), [[0, 0], [-2, 0]], 1e-4)
