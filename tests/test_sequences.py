"""Compares `forward_sequence` and `burn_in` with stepping through time."""

import copy

import gymnasium as gym
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from batchers import EpisodeBatcher, SegmentBatcher, replay
from batchers.agents import ActorCritic, QAgent
from batchers.core.sequences import pieces_of
from tests.helpers import Counter, Counting, Recurrent, close, spoiled


class Uneven(Counter):
    """Episodes of 1 to 12 steps that end either way, with a mask."""

    observation_space = gym.spaces.Box(-1, 1, (4,))

    def on_reset(self):
        length, terminates = self.np_random.choice([1, 1, 2, 12]), self.np_random.integers(2)
        self.options = {"length": length, "terminates": terminates}

    def frame(self):
        return self.np_random.uniform(-1, 1, 4)

    def info(self):
        return {"action_mask": [1, self.np_random.integers(2)]}


class WithSequence(Recurrent):
    """A recurrent agent with a learned initial state, which reads the reward and last action."""

    def forward_sequence(self, state, observation, agent_info):
        rest = [observation[key].float() for key in ("reward", "last_action", "episode_start")]
        h, steps = state["h"], []
        for x in torch.cat([observation["frame"], torch.stack(rest, 2)], 2).unbind(1):
            steps.append(h := self.cell(x, h))
        out = self.head(torch.stack(steps, 1))
        return {"logits": out[..., :2], "value": out[..., 2]}


SPACES = Uneven.observation_space, Uneven.action_space
AGENTS = {
    "gru": lambda: ActorCritic(*SPACES, 8, "gru"),
    "lstm": lambda: ActorCritic(*SPACES, 8, "lstm", share_encoder=True, net_arch=[5]),
    "q": lambda: QAgent(*SPACES, 8, cell="lstm"),
    "own": WithSequence,
}


def stepwise(agent):
    """The same agent as a subclass that defines `forward` again, so its sequences are not used."""
    twin, kind = copy.deepcopy(agent), type(agent)
    twin.__class__ = type("Stepwise", (kind,), {"forward": kind.forward})
    return twin


def batch_of(agent, seed, segments=True):
    common = {"n_envs": 3, "n_workers": 0, "seed": seed}
    common["info_keys"] = [] if isinstance(agent, Recurrent) else ["action_mask"]
    if not segments:
        with EpisodeBatcher(agent, Uneven, **common) as batcher:
            return batcher.collect(5)
    with SegmentBatcher(agent, Uneven, n_timesteps=14, **common) as batcher:
        return [batcher.collect() for _ in range(2)][1]


def with_gradients(agent, batch, **settings):
    out = replay(agent, batch, **settings)
    total = sum(value.clamp(-9, 9).sin().sum() for value in out.values())
    weights = list(agent.parameters())
    if not total.requires_grad:
        return out, []
    return out, torch.autograd.grad(total, weights, allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("kind", AGENTS)
@settings(max_examples=12)
@given(st.integers(0, 999), st.booleans(), st.booleans(), st.sampled_from([0, 0, 1, 5, 99]))
def test_values_and_gradients_are_those_of_single_steps(kind, seed, segments, bootstrap, burn_in):
    torch.manual_seed(seed)
    agent = AGENTS[kind]()
    batch = spoiled(batch_of(agent, seed, segments), torch.nan)
    found = with_gradients(agent, batch, bootstrap=bootstrap, burn_in=burn_in)
    expected = with_gradients(stepwise(agent), batch, bootstrap=bootstrap, burn_in=burn_in)
    plain = replay(stepwise(agent), batch, bootstrap)
    assert found[0].keys() == plain.keys()
    for key, value in plain.items():
        close(found[0][key], value)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        close(ours, theirs, 1e-4)


def test_it_is_used_unless_a_subclass_has_changed_forward_alone(monkeypatch):
    agent = AGENTS["gru"]()
    batch = batch_of(agent, 0)
    monkeypatch.setattr(ActorCritic, "forward_sequence", lambda *_: [])
    replay(stepwise(agent), batch)
    with pytest.raises(TypeError, match="forward_sequence returned a list"):
        replay(agent, batch)


def test_an_edited_successor_is_still_the_one_that_is_bootstrapped_from():
    agent = WithSequence()
    batch = batch_of(agent, 0)
    batch["_reward"] = 5 * batch["_reward"]
    close(replay(agent, batch, True)["_value"], replay(stepwise(agent), batch, True)["_value"])


def test_no_gradient_reaches_a_burn_in_or_flows_through_it():
    class Sums(Counting):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))

        def forward(self, state, observation, agent_info):
            count = state["count"] + self.weight
            return {"action": torch.zeros(len(count)).long(), "count": count}, {"count": count}

    agent = Sums()
    with EpisodeBatcher(agent, lambda: Counter(4), n_envs=1, n_workers=0) as batcher:
        counts = replay(agent, batcher.collect(1), burn_in=2)["count"][0]
    assert counts.tolist() == [1, 2, 3, 4]
    slopes = [torch.autograd.grad(count, agent.weight, retain_graph=True)[0] for count in counts]
    assert slopes == [0, 0, 1, 2]


def test_one_long_piece_does_not_pad_many_short_ones():
    firsts = torch.tensor([True] * 200 + [False] * 99)
    assert [list(group.steps.shape) for group in pieces_of(firsts)] == [[2, 100], [198, 1]]
