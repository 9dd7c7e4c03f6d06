"""What a language model needs of a batcher: groups, text for `reset`, and a large state."""

import io
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from batchers import Agent, EpisodeBatcher, SegmentBatcher, VectorEnvs, replay
from batchers.distributions import Categorical, Gaussian
from tests.helpers import Counter, close

WORKERS = pytest.mark.parametrize("n_workers", [0, 2])


class Remembers(Agent):
    """A state of 16 KB, which starts from a parameter and from `agent_info`, and a random `z`."""

    def __init__(self, random=None):
        super().__init__()
        self.start, self.random = nn.Parameter(torch.randn(4096)), random

    def initial_state(self, agent_info, n):
        cache = self.start + agent_info.get("shift", torch.zeros(n))[:, None]
        z = torch.zeros(n, 1)
        if self.random:
            z = torch.randn(n, 1) if self.random == "torch" else Gaussian(mean=z, std=1).sample()
        return {"cache": cache + z if self.random == "cache" else cache, "z": z}

    def forward(self, state, observation, agent_info):
        cache = state["cache"].roll(1, 1)
        logits = cache[:, :2] + state["z"]
        output = {"action": Categorical(logits=0 * logits).sample(), "logits": logits}
        return output, {"cache": cache, "z": state["z"]}


class Instance(Counter):
    """Observes a number that its seed decides, and the length of its prompt."""

    def on_reset(self):
        self.number = self.np_random.random()

    def frame(self):
        return np.array([self.number, len(self.options.get("prompt", ""))], np.float32)


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@WORKERS
def test_a_group_plays_one_instance_with_different_draws(n_workers):
    sizes = {"n_envs": 3, "n_workers": n_workers}
    with EpisodeBatcher(Remembers(), lambda: Instance(30), **sizes) as batcher:
        batch = batcher.collect(6, env_seeds=[5, 5, 5, 9, 9, 5])
        batcher.load_state_dict(saved_and_loaded(batcher.state_dict()))
        batcher.reexecute()
        again, plain = batcher.get(), batcher.collect(2, seeds=[5, 9])
        repeated = batcher.collect(6, seeds=batch.info["seed"], env_seeds=batch.info["env_seed"])
    assert batch.info["env_seed"].tolist() == [5, 5, 5, 9, 9, 5] and "env_seed" not in plain.info
    assert batch["frame"].equal(plain["frame"][[0, 0, 0, 1, 1, 0]])
    assert again["frame"].equal(batch["frame"]) and repeated == batch
    assert len(torch.cat([batch["action"], again["action"]]).unique(dim=0)) == 12


def test_bad_env_seeds_are_refused():
    with EpisodeBatcher(Remembers(), Instance, n_workers=0) as batcher:
        with pytest.raises(ValueError, match="env_seeds has 1 values, but 2 episodes"):
            batcher.collect(2, env_seeds=[1])
        with pytest.raises(ValueError, match=r"env_seeds\[0\]"):
            batcher.collect(1, env_seeds=[-1])
    batcher = EpisodeBatcher(
        Remembers(), VectorEnvs(lambda n: gym.make_vec("CartPole-v1", n)), n_workers=0
    )
    with batcher, pytest.raises(ValueError, match="env_seeds cannot be used with VectorEnvs"):
        batcher.collect(1, env_seeds=[1])


@pytest.mark.parametrize(
    "values",
    [
        ["=1+1", "naïve 🙂\0"],
        np.array(["a", "bc"]),
        ("text", 3),
        [[1, 2], [3]],
        [None, {"role": "user", "content": ["hi"]}],
        [("a", "b"), ("c", "d")],
    ],
    ids=repr,
)
def test_values_that_are_no_tensor_reach_reset_as_they_are(values):
    with EpisodeBatcher(Remembers(), Counter, n_envs=2, n_workers=0) as batcher:
        batch = batcher.collect(2, env_info={"own": values, "shared": np.array("all"), "length": 2})
        batcher.load_state_dict(saved_and_loaded(batcher.state_dict()))
        for _ in range(2):
            options = batcher.get_attr("options")
            assert [each["own"] for each in options] == list(values)
            assert [each["shared"] for each in options] == ["all", "all"]
            batcher.reexecute()
            batcher.get()
    assert list(batch.info.strip_prefix("env_info/")) == ["length"]


def test_neither_the_caller_nor_the_environment_edits_a_request():
    class Edits(Instance):
        def on_reset(self):
            super().on_reset()
            self.options["prompt"].append(0)

    prompts = [[1], [1, 2]]
    with SegmentBatcher(Remembers(), Edits, n_envs=2, n_timesteps=7, n_workers=0) as batcher:
        batcher.execute(env_info={"prompt": prompts})
        prompts[0] += [5, 5]
        assert batcher.get()["frame"][..., 1].tolist() == [[2] * 7, [3] * 7]


@WORKERS
def test_segments_with_text_resume_exactly(n_workers):
    agent, sizes = Remembers(), {"n_envs": 2, "n_timesteps": 4, "n_workers": n_workers}
    with SegmentBatcher(agent, Instance, **sizes) as batcher:
        batcher.collect(env_info={"prompt": [[1, 2], [3, 4]]})  # equal lengths make a tensor
        second = batcher.collect(env_info={"prompt": ["abc", torch.arange(5)]})
        state, expected = saved_and_loaded(batcher.state_dict()), batcher.collect()
    assert second["frame"][..., 1].tolist() == [[2, 2, 3, 3], [2, 2, 5, 5]]
    assert second["env_info/prompt?"].tolist() == [[True, True, False, False]] * 2
    assert "env_info/prompt" not in expected
    with SegmentBatcher(agent, Instance, **sizes) as batcher:
        batcher.load_state_dict(state)
        assert batcher.collect() == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env_info": {"prompt": ["a", "b", "c"]}}, ValueError, "has 3 rows, but 2 episodes"),
        ({"env_info": {"prompt": {"a": 1, "b": 2}}}, TypeError, r"\[value\] \* 2"),
        ({"env_info": {"prompt": ["a", object()]}}, TypeError, r'"prompt"\]\[1\] is a object'),
        ({"env_info": {"prompt": itertools.cycle("a")}}, TypeError, "Give a list"),
        ({"agent_info": {"prompt": "a"}}, TypeError, "Only env_info may hold text"),
    ],
)
def test_bad_values_are_refused_before_anything_is_played(arguments, error, message):
    with EpisodeBatcher(Remembers(), Instance, n_workers=0) as batcher:
        with pytest.raises(error, match=message):
            batcher.collect(2, **arguments)
        assert batcher.collect(2).n_elems() == 2


@WORKERS
@pytest.mark.parametrize(
    ("random", "stored"), [(None, []), ("z", ["z"]), ("torch", ["z"]), ("cache", ["cache", "z"])]
)
def test_episodes_store_only_what_is_random_of_a_large_state(n_workers, random, stored):
    agent = Remembers(random)
    with EpisodeBatcher(agent, Counter, n_envs=2, n_workers=n_workers) as batcher:
        batch = batcher.collect(5, {"shift": torch.arange(5.0)}, {"length": [1, 4, 2, 4, 3]})
    assert list(batch.info.strip_prefix("agent_state/")) == stored
    for rows in (batch, batch[[3, 0]]):
        close(replay(agent, rows, burn_in=1)["logits"], rows["logits"])
    assert replay(agent, batch, bootstrap=True)["logits"].requires_grad == (random != "cache")
    with pytest.raises(ValueError, match="no stored state"):
        replay(agent, batch.time_slice(1))


def test_segments_store_a_large_state():
    agent = Remembers()
    with SegmentBatcher(agent, Counter, n_envs=2, n_timesteps=2, n_workers=0) as batcher:
        for batch in (batcher.collect(), batcher.collect()):
            assert batch.info["agent_state/cache"].shape == (2, 4096)
            close(replay(agent, batch)["logits"], batch["logits"])


def test_a_game_takes_text_and_env_seeds_and_stores_no_large_state():
    tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")

    class Game(tictactoe.raw_env):
        def reset(self, seed=None, options=None):
            self.given = seed, options
            return super().reset(seed)

    class Player(Remembers):
        def forward(self, state, observation, agent_info):
            output, state = super().forward(state, observation, agent_info)
            return output | {"action": observation["frame/action_mask"].argmax(1)}, state

    agent, prompts = Player(), ["x", [1, 2]]
    with EpisodeBatcher(agent, Game, n_envs=2, n_workers=0) as batcher:
        batch = batcher.collect(2, env_info={"prompt": prompts}, env_seeds=[3, 3])
        assert batcher.get_attr("given") == tuple((3, {"prompt": each}) for each in prompts)
    assert not batch.info.strip_prefix("agent_state/")
    close(replay(agent, batch)["logits"], batch["logits"])
