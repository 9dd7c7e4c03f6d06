"""Both batchers against `reference.py`, over random spaces, endings and sequences of calls."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from batchers import Agent, DictTensor, EpisodeBatcher, SegmentBatcher, flatten_space

from .reference import Player

SPACES = st.recursive(
    st.sampled_from(
        [
            spaces.Box(2, 5, (2,)),
            spaces.Box(-1, 1, (), np.float64),
            spaces.Box(0, 200, (2, 3, 1), np.uint8),
            spaces.Box(2**24, 2**24 + 9, (1,), np.int64),
            spaces.Discrete(3, start=-1),
            spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -5]]),
            spaces.MultiBinary(3),
        ]
    ),
    lambda parts: (
        st.lists(parts, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("ba"), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=3,
)


class Random(gym.Env):
    """Its seed determines its frames and endings, and is in its info. Rewards depend on actions."""

    def __init__(self, observation_space, action_space):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.first_seed = seed
            self.observation_space.seed(seed)
        self.left = int(self.np_random.integers(1, options["longest"] + 1))
        return self.observation_space.sample(), {"seed": self.first_seed}

    def step(self, action):
        self.left -= 1
        terminated, truncated = [(True, False), (False, True), (True, True)][
            self.np_random.integers(3)
        ]
        reward = round(float(spaces.flatten(self.action_space, action).astype(float).sum())) % 7
        info = {"note": self.left / 2} if self.left % 2 else {"text": "hello"}
        ended = self.left == 0
        return (
            self.observation_space.sample(),
            reward,
            ended and terminated,
            ended and truncated,
            info,
        )


class Exact(Agent):
    """Computes with integers from its weight, state and inputs, and then zeroes those inputs."""

    def __init__(self, action_space):
        super().__init__()
        self.parts = flatten_space(action_space, "action")
        self.register_buffer("weight", torch.tensor(0))

    def initial_state(self, agent_info, n):
        return {"sum": agent_info["skill"] + self.weight}

    def forward(self, state, observation, agent_info):
        total = state["sum"] + observation["reward"].long() + agent_info["skill"] + self.weight
        output = {"total": total}
        for key, space in self.parts.items():
            x = total.view(-1, *[1] * len(space.shape)).expand(-1, *space.shape)
            if isinstance(space, spaces.Box):  # often outside the bounds
                x = x % 9 + torch.as_tensor(space.low).long() - 2
                output[key] = x.float() if space.dtype.kind == "f" else x
            else:
                output[key] = x % 2 + torch.as_tensor(getattr(space, "start", 0))
        for tensor in (*observation.values(), *state.values(), *agent_info.values()):
            tensor.zero_()
        return output, {"sum": total}


def compare(batch, rows, action_space):
    """`rows` has a list of (step, state before it) for each row."""
    assert batch.lengths.tolist() == [len(row) for row in rows]
    assert batch.n_timesteps() == max(map(len, rows), default=0)
    parts = flatten_space(action_space, "_last_action")
    unclipped = {key for key, space in parts.items() if not isinstance(space, spaces.Box)}
    for i, row in enumerate(rows):
        assert set(batch) - {"seed", "_seed"} == set(row[0][0]) - unclipped
        assert batch.info["agent_state/sum"][i] == row[0][1]["sum"][0]
        for key in set(row[0][0]) - unclipped:
            expected = torch.stack([step[key] for step, _ in row])
            assert batch[key].dtype == expected.dtype, key
            assert batch[key][i, : len(row)].equal(expected), key
            assert not batch[key][i, len(row) :].any(), key


def per_row(data, n, choices):
    return data.draw(st.lists(st.sampled_from(choices), min_size=n, max_size=n))


def play_out(data, batcher, agent, max_pending, execute, verify):
    """Mix updates, requests and gets. `verify` gets the batches in order, with their weights."""
    pending, version = [], 0
    calls = data.draw(
        st.lists(st.sampled_from(["update", "execute", "execute", "get"]), max_size=14)
    )
    for call in ["execute", *calls, *["get"] * max_pending]:
        if call == "update":
            version += 1
            agent.weight += 3
            batcher.update(agent.state_dict())
        elif call == "execute" and len(pending) < max_pending:
            pending.append((version, copy.deepcopy(agent), execute(idle=not pending)))
        elif pending:
            played_version, played, request = pending.pop(0)
            batch = batcher.get()
            assert (batch.info["policy_version"] == played_version).all()
            verify(batch, played, *request)


def check_segments(data, make, agent, n_envs, **common):
    n_timesteps, autoreset = data.draw(st.integers(1, 6)), data.draw(st.booleans())
    players, current = [Player(make()) for _ in range(n_envs)], {}

    def execute(idle):
        reset = not current or (idle and (not batcher.n_running or data.draw(st.booleans())))
        if reset:
            current["longest"] = per_row(data, n_envs, [1, 3, 9])
            batcher.reset(env_info={"longest": current["longest"]})
        new = "skill" not in current or data.draw(st.booleans())
        if new:
            current["skill"] = per_row(data, n_envs, [0, 1, 2])
        if not batcher.n_running:
            batcher.n_running = 1  # request anyway, as a user may before receiving the last batch
        batcher.execute({"skill": current["skill"]} if new else None)
        return reset, current["skill"], current["longest"]

    def verify(batch, played, reset, skills, longest):
        rows = {}
        for i, player in enumerate(players):
            if reset:
                player.reset(batch["seed"][i, 0].item(), {"longest": longest[i]})
            for _ in range(n_timesteps):
                if player.done and autoreset:
                    player.reset(None, {"longest": longest[i]})
                if not player.done:
                    info = DictTensor({"skill": torch.tensor([skills[i]])})
                    step, state = player.step(played, info)
                    step["env_info/longest"] = torch.tensor(longest[i])
                    rows.setdefault(i, []).append((step, state))
        compare(batch, list(rows.values()), players[0].env.action_space)
        assert batch.info["env_index"].tolist() == list(rows)
        assert batch.info["agent_info/skill"].tolist() == [skills[i] for i in rows]
        assert batcher.n_running == sum(autoreset or not player.done for player in players)

    segment_settings = {"n_timesteps": n_timesteps, "autoreset": autoreset}
    with SegmentBatcher(agent, make, n_envs=n_envs, **segment_settings, **common) as batcher:
        play_out(data, batcher, agent, common["max_pending"], execute, verify)


def check_episodes(data, make, agent, **common):
    last = []

    def execute(idle):
        if last and data.draw(st.booleans()):
            batcher.reexecute()
        else:
            n = data.draw(st.integers(1, 7))
            last[:] = per_row(data, n, [0, 1, 2]), per_row(data, n, [1, 4, 30])  # slots grow
            batcher.execute(n, {"skill": last[0]}, {"longest": last[1]})
        return tuple(last)

    def verify(batch, played, skills, longest):
        player, rows = Player(make()), [[] for _ in skills]
        for i, row in enumerate(rows):
            player.reset(batch.info["seed"][i].item(), {"longest": longest[i]})
            while not player.done:
                row.append(player.step(played, DictTensor({"skill": torch.tensor([skills[i]])})))
        compare(batch, rows, player.env.action_space)

    with EpisodeBatcher(agent, make, **common) as batcher:
        play_out(data, batcher, agent, common["max_pending"], execute, verify)


@pytest.mark.parametrize("check", [check_segments, check_episodes])
@pytest.mark.parametrize(
    ("workers", "examples", "compile"),
    [
        ([0], 50, False),
        ([3, 2, 1], 5, False),
        pytest.param([2, 0, 3], 6, True, marks=pytest.mark.compiled),
    ],
)
def test_batchers_agree_with_the_plain_loop(check, workers, examples, compile):
    @settings(max_examples=examples, phases=[Phase.generate])  # shrinking would take minutes
    @given(
        st.data(),
        SPACES,
        SPACES,
        st.sampled_from([5, 4, 2, 1]),
        st.sampled_from(workers),
        st.integers(1, 3),
    )
    def run(data, observation_space, action_space, n_envs, n_workers, max_pending):
        check(
            data, lambda: Random(observation_space, action_space), Exact(action_space),
            n_envs=n_envs, n_workers=n_workers, max_pending=max_pending, seed=0,
            info_keys=["seed", "note?"], compile=compile,
        )  # fmt: skip

    run()
