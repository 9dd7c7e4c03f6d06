import math

import gymnasium as gym
import pytest
import torch

from batchers import Agent, EpisodeBatcher, SegmentBatcher, replay
from batchers.distributions import rand
from batchers.losses import masked_mean
from tests.helpers import Counter, Counting, Does, Recurrent, close, counter, spoiled


def segments(agent, env, n_timesteps, count, **settings):
    with SegmentBatcher(
        agent, env, n_envs=3, n_timesteps=n_timesteps, n_workers=0, seed=0, **settings
    ) as batcher:
        return [batcher.collect() for _ in range(count)]


def episodes(agent, lengths):
    with EpisodeBatcher(agent, counter(), n_envs=2, n_workers=0, seed=0) as batcher:
        return batcher.collect(len(lengths), env_info={"length": lengths})


def test_segments_start_from_the_stored_state():
    batches = segments(Counting(), counter(length=10), 4, 3)
    assert [batch.info["agent_state/count"][0].item() for batch in batches] == [0, 4, 8]
    out = replay(Counting(), batches[2], bootstrap=True)
    assert out["count"][0].tolist() == [8, 9, 0, 1]
    assert out["_count"][0].tolist() == [9, 10, 1, 2]
    assert out["_echo"][0].tolist() == [[1, 9], [1, 10], [2, 1], [2, 2]]
    assert "action" not in out and "_action" not in out


def test_a_recurrent_agent_gives_what_it_gave_when_acting():
    agent = Recurrent()
    first, second = segments(agent, "CartPole-v1", 25, 2)
    out = replay(agent, first, bootstrap=True)
    assert first["_done"].any() and not out["_value"].requires_grad
    close(out["logits"], first["logits"])
    close(replay(agent, second)["logits"], second["logits"])
    following = torch.cat([first["value"], second["value"]], 1)[:, 1:26]
    close(out["_value"][~first["_done"]], following[~first["_done"]])


def test_the_bootstrap_at_a_time_limit_is_the_value_had_the_episode_gone_on():
    agent = Recurrent()
    (cut,) = segments(agent, "CartPole-v1", 6, 1, max_episode_steps=4)
    (whole,) = segments(agent, "CartPole-v1", 6, 1)
    assert cut["_truncated"][:, 3].all()
    close(replay(agent, cut, bootstrap=True)["_value"][:, 3], whole["value"][:, 4])


def test_the_successor_sees_the_clipped_action_and_the_next_info():
    def outputs(observation, agent_info):
        seen = {"last": observation["last_action"], "clock": observation["t"].float()}
        return {"action": torch.full((observation.n_elems(), 1), 9.0), **seen}

    env = counter(2, action_space=gym.spaces.Box(2, 5, (1,)), info=lambda self: {"t": self.t})
    (batch,) = segments(Does(outputs), env, 3, 1, info_keys=["t"])
    out = replay(Does(outputs), batch, bootstrap=True)
    assert out["last"][0, :, 0].tolist() == [0, 5, 0] and (out["_last"] == 5).all()
    assert out["_clock"][0].tolist() == [1, 2, 1]


class Linear(Agent):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = torch.nn.Linear(2, 1), 0

    def forward(self, state, observation, agent_info):
        self.calls += 1
        value = self.layer(observation["frame"] / observation["frame"].sum(1, keepdim=True))[:, 0]
        return {"action": (value > 0).long(), "value": value}, state


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@pytest.mark.parametrize("make", [Linear, lambda: Recurrent(2)])
def test_the_padding_changes_no_value_and_no_gradient(make, garbage):
    agent, results = make(), []
    batch = episodes(agent, [1, 4, 2])
    for version in (batch, spoiled(batch, garbage)):
        out = replay(agent, version, bootstrap=True)
        loss = masked_mean(out["value"] * out["_value"], version.mask())
        gradients = torch.autograd.grad(loss, list(agent.parameters()))
        assert all(gradient.any() for gradient in gradients)  # the learned initial state too
        assert not out["value"][~version.mask()].any()
        results.append(torch.cat([loss[None], *(gradient.flatten() for gradient in gradients)]))
    close(*results)


@pytest.mark.parametrize("training", [True, False])
def test_a_stateless_agent_takes_one_pass_and_keeps_its_mode(training):
    agent = Linear().train(training)
    replay(agent, episodes(agent, [3, 5]))
    assert (agent.calls, agent.training) == (1, training)


def test_gradients_stop_at_an_episodes_start():
    agent = Recurrent(2)
    (batch,) = segments(agent, counter(3), 6, 1)
    batch["frame"].requires_grad_()
    replay(agent, batch)["value"][0, 4].backward()
    assert batch["frame"].grad[0].any(1).tolist() == [False, False, False, True, True, False]


def test_an_agent_that_edits_its_inputs_leaves_the_batch_alone():
    class EditsInputs(Counting):
        def forward(self, state, observation, agent_info):
            output = {"action": observation["last_action"] * 0, "count": state["count"].clone()}
            for tensor in (observation["frame"], state["count"], agent_info["start"]):
                tensor += 1
            return output, state

    with SegmentBatcher(EditsInputs(), counter(3), n_envs=1, n_timesteps=5, n_workers=0) as batcher:
        batch = batcher.collect({"start": 10.0})
    before = batch.clone()
    out = replay(EditsInputs(), batch, bootstrap=True)
    assert batch == before and batch["frame"][0, :, 1].tolist() == [0, 1, 2, 0, 1]
    assert out["count"].tolist() == batch["count"].tolist() == [[10, 11, 12, 10, 11]]
    assert out["_count"].tolist() == [[11, 12, 13, 11, 12]]


def test_a_stateful_agent_without_a_stored_state_is_refused():
    with pytest.raises(ValueError, match="agent_state/count"):
        replay(Counting(), episodes(Counting(), [3]).time_slice(1))


class RandomStart(Counting):
    def initial_state(self, agent_info, n):
        return {"count": rand(n)}


def test_a_random_initial_state_is_replayed_as_it_was_drawn_or_refused():
    with SegmentBatcher(RandomStart(), Counter, n_envs=3, n_timesteps=2, n_workers=0) as batcher:
        first, second = batcher.collect(), batcher.collect()
    close(replay(RandomStart(), first)["count"], first["count"])
    with pytest.raises(ValueError, match="initial_state draws random numbers"):
        replay(RandomStart(), second)
