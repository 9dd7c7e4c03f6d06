"""`ActorCritic`, and the losses of the algorithms that train it, by hand."""

import math

import pytest
import torch
from gymnasium import spaces

from batchers import SegmentBatcher, env_spaces
from batchers.agents import ActorCritic, a2c, ppo, reinforce, trpo
from tests.agents.probes import play
from tests.collection.test_against_reference import Random
from tests.helpers import Counter, close, counter, spoiled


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


def losses(algorithm, agent, batch):
    config = algorithm.Config("")
    if algorithm is not ppo:
        return algorithm.losses(agent, batch, config)
    return ppo.losses(agent, ppo.with_targets(agent, batch, batch["_reward"], config), 0.2)


@pytest.mark.parametrize("algorithm", [ppo, trpo])
@pytest.mark.parametrize(("terminates", "targets"), [(True, [2.35, 1]), (False, [3.16, 2.8])])
def test_targets_by_hand(algorithm, terminates, targets):
    agent, config = fixed_agent(), algorithm.Config("", gamma=0.9, gae_lambda=0.5)
    batch = play(agent, counter(2, terminates), 1)
    data = algorithm.with_targets(agent, batch, batch["_reward"], config)
    close(data["target"], targets)
    close(data["advantage"], [1, -1])


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_a_shuffled_minibatch_of_rows_replays_the_policy_that_acted(cell):
    agent = ActorCritic(*env_spaces(Counter), cell=cell)
    agent.heads[0].layer.weight.data.normal_()
    with SegmentBatcher(agent, Counter, n_envs=3, n_timesteps=4, n_workers=0) as batcher:
        batcher.reset(env_info={"length": [3, 9, 5]})
        _, batch = batcher.collect(), batcher.collect()
    data = ppo.with_targets(agent, batch, batch["_reward"], ppo.Config("", recurrent=True))
    close(data["old_log_prob"], agent.log_prob(batch, batch))
    close(ppo.diagnostics(agent, data[torch.tensor([2, 0])], 0.2)["approx_kl"], 0, 1e-10)


@pytest.mark.parametrize("algorithm", [a2c, reinforce, ppo])
def test_each_loss_reaches_its_own_network_and_ignores_the_padding(algorithm):
    agent = ActorCritic(*env_spaces(Counter))
    batch = play(agent, Counter, env_info={"length": [1, 4, 2]})
    for name, own in [("policy_loss", {"actor", "heads"}), ("value_loss", {"critic", "value"})]:
        gradients = []
        for version in (batch, spoiled(batch, math.nan)):
            agent.zero_grad()
            losses(algorithm, agent, version)[name].backward()
            gradients.append({k: p.grad for k, p in agent.named_parameters() if p.grad is not None})
        assert {key.partition(".")[0] for key in gradients[0]} == own
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("algorithm", [a2c, reinforce, ppo])
@pytest.mark.parametrize("terminates", [True, False])
def test_the_final_observation_matters_only_after_a_time_limit(algorithm, terminates):
    agent = ActorCritic(*env_spaces(Counter))
    batch = play(agent, counter(3, terminates))
    before = losses(algorithm, agent, batch)["value_loss"]
    batch["_frame"][:, -1] = -5
    assert (losses(algorithm, agent, batch)["value_loss"] == before) == terminates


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
