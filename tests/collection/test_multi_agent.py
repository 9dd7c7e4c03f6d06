"""Multi-agent games, compared with a plain loop over one game at a time."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from batchers import Agent, DictTensor, EpisodeBatcher, NStep, SegmentBatcher, env_spaces, replay
from batchers.agents import ActorCritic, evaluate, load_policy, record_video, resume
from batchers.distributions import Categorical
from batchers.normalization import RewardNormalizer
from tests.agents.probes import train
from tests.agents.test_resume import assert_same_run, interrupt_at
from tests.helpers import Does, close

pettingzoo = pytest.importorskip("pettingzoo")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
NAMES = ["a", "b", "c"]


class Rules:
    """Players join, move, get rewards and leave at random. A frame is [seed, step, player]."""

    possible_agents, metadata = NAMES, {}

    def __init__(self):
        self.array = np.zeros(3, np.float64)  # every observation reuses this array

    def observation_space(self, agent):
        return gym.spaces.Box(0, np.inf, (3,), np.float64)

    def action_space(self, agent):
        return gym.spaces.Discrete(2)

    def state(self):
        return np.array([self.t, len(self.agents) > 9], np.float32)

    def begin(self, seed):
        self.seed, self.t, self.rng = seed, 0, np.random.default_rng(seed)
        self.agents, self.late = NAMES[:2], NAMES[2:]

    def observe(self, agent):
        self.array[:] = self.seed, self.t, NAMES.index(agent)
        return self.array

    def play(self, action):
        """One step's rewards, terminations and truncations."""
        self.t += 1
        if self.late and self.rng.random() < 0.3:
            self.agents = [*self.agents, self.late.pop()]
        draws = {name: self.rng.random() for name in self.agents}
        rewards = {name: float(self.rng.integers(4) + action) for name in self.agents}
        return (
            rewards,
            {n: x < 0.15 for n, x in draws.items()},
            {n: x > 0.9 for n, x in draws.items()},
        )


class ParallelGame(Rules, pettingzoo.ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {name: self.observe(name).copy() for name in self.agents}, {}

    def step(self, actions):
        assert list(actions) == self.agents
        rewards, terminations, truncations = self.play(sum(actions.values()))
        frames = {name: self.observe(name).copy() for name in self.agents}
        self.agents = [n for n in self.agents if not (terminations[n] or truncations[n])]
        return frames, rewards, terminations, truncations, {}


class TurnBasedGame(Rules, pettingzoo.AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.terminations, self.truncations = (dict.fromkeys(NAMES, False) for _ in range(2))
        self._cumulative_rewards, self.infos = dict.fromkeys(NAMES, 0.0), {n: {} for n in NAMES}
        self.select()

    def select(self):
        done = [n for n in self.agents if self.terminations[n] or self.truncations[n]]
        if self.agents:
            self.agent_selection = done[0] if done else str(self.rng.choice(self.agents))

    def step(self, action):
        if action is None:
            self.agents = [name for name in self.agents if name != self.agent_selection]
        else:
            self._cumulative_rewards[self.agent_selection] = 0.0
            self.rewards, self.terminations, self.truncations = self.play(action)
            for name, reward in self.rewards.items():
                self._cumulative_rewards[name] += reward
        self.select()


class Counts(Agent):
    """Acts at random. Its state counts the player's own moves."""

    def initial_state(self, agent_info, n):
        return {"count": torch.zeros(n)}

    def forward(self, state, observation, agent_info):
        action = Categorical(logits=observation["reward"][:, None] * torch.zeros(2)).sample()
        output = {"action": action, "count": state["count"] + 100 * observation["player"]}
        return output, {"count": state["count"] + 1}


def reference(kind, seed, limit, action_at):
    """By player, each move whose outcome is known: [frame, action, reward, next frame, ends]."""
    env, moves, pending, rewards = (
        kind(),
        {name: [] for name in NAMES},
        {},
        dict.fromkeys(NAMES, 0.0),
    )
    env.reset(seed=seed)

    def complete_move(name, terminated, truncated):
        if name in pending:
            after = [
                rewards[name],
                env.observe(name).tolist(),
                terminated,
                truncated or env.t == limit,
            ]
            moves[name].append(pending.pop(name) + after)
            rewards[name] = 0.0

    while env.agents and env.t != limit:
        movers = list(env.agents) if kind is ParallelGame else [env.agent_selection]
        if kind is TurnBasedGame:
            _, _, terminated, truncated, _ = env.last()
            complete_move(movers[0], terminated, truncated)
            if terminated or truncated:
                env.step(None)
                continue
        actions = {name: action_at.get((seed, env.t, NAMES.index(name))) for name in movers}
        if None in actions.values():
            return moves  # the batches end here
        pending |= {name: [env.observe(name).tolist(), actions[name]] for name in movers}
        result = env.step(actions if kind is ParallelGame else actions[movers[0]])
        for name, reward in (result[1] if kind is ParallelGame else env.rewards).items():
            rewards[name] += reward
        for name in movers if kind is ParallelGame else ():
            complete_move(name, result[2][name], result[3][name])
    for name in list(pending):
        complete_move(name, env.terminations[name], env.truncations[name])
    return moves


def moves_of(steps):
    keys = ("frame", "action", "_reward", "_frame", "_terminated", "_truncated")
    return [list(move) for move in zip(*(steps[key].tolist() for key in keys), strict=True)]


def check_games(kind, limit, steps, seeds):
    """Check that `steps` has each move of these games exactly once, as the plain loop does."""
    action_at = {tuple(map(int, m[0])): m[1] for m in moves_of(steps)}
    assert len(action_at) == steps.n_elems() and seeds
    for seed in seeds:
        for player, expected in enumerate(reference(kind, seed, limit, action_at).values()):
            player_steps = steps[(steps["frame"][:, 0] == seed) & (steps["player"] == player)]
            n = len(expected)
            assert moves_of(player_steps) == expected and (not n or player_steps["_done"][-1])
            assert player_steps["_episode_length"].tolist() == [*range(1, n + 1)]
            assert player_steps["count"].tolist() == [100 * player + t for t in range(n)]
            assert player_steps["episode_start"].tolist() == [t == 0 for t in range(n)]
            close(player_steps["_episode_return"], player_steps["_reward"].cumsum(0))
            assert player_steps["reward"].tolist() == [0, *player_steps["_reward"].tolist()][:n]
            assert player_steps["last_action"].tolist() == [0, *player_steps["action"].tolist()][:n]


KINDS, LIMITS = st.sampled_from([ParallelGame, TurnBasedGame]), st.sampled_from([None, 1, 4])


@settings(max_examples=25)
@given(KINDS, LIMITS, st.integers(0, 999), st.integers(1, 3))
def test_episodes_agree_with_the_plain_loop(kind, limit, seed, n_envs):
    arguments = {
        "n_envs": n_envs,
        "n_workers": 0,
        "max_episode_steps": limit,
        "info_keys": ["state"],
    }
    with EpisodeBatcher(Counts(), kind, seed=seed, **arguments) as batcher:
        batch = batcher.collect(5, agent_info={"row": torch.arange(15)})
    assert batch.info["agent_info/row"].equal(3 * batch.info["game"] + batch.info["player"])
    assert batch["frame"][:, 0, 0].long().equal(batch.info["seed"])
    assert batch["_state"][..., 0].equal(batch["_frame"][..., 1].float())
    check_games(kind, limit, batch.valid_steps(), batch.info["seed"].unique().tolist())


@settings(max_examples=25)
@given(KINDS, LIMITS, st.integers(0, 999), st.integers(1, 6))
def test_segments_cut_anywhere_agree_with_the_plain_loop(kind, limit, seed, n_timesteps):
    arguments = {
        "n_envs": 2,
        "n_timesteps": n_timesteps,
        "n_workers": 0,
        "max_episode_steps": limit,
    }
    with SegmentBatcher(Counts(), kind, seed=seed, **arguments) as batcher:
        batches = [batcher.collect() for _ in range(60 // n_timesteps)]
    n_step, rewards, transitions, finished = NStep(2, 1.0), RewardNormalizer(1.0), [], []
    for batch in batches:
        transitions.append(n_step.push(batch))
        rewards.observe(batch)
        if batch.n_elems():
            assert replay(Counts(), batch)["count"].equal(batch["count"])
    steps = DictTensor.cat([batch.valid_steps() for batch in batches])
    for game in (0, 1):
        seen = [b[b.info["env_index"] == game].valid_steps()["frame"][:, 0] for b in batches]
        recent = torch.cat([part for part in seen if len(part)][-1:])
        finished += set(torch.cat(seen).long().tolist()) - set(recent.long().tolist())
    check_games(kind, limit, steps, finished)
    both = DictTensor.cat(transitions)
    assert both["frame"][:, ::2].equal(both["_frame"][:, ::2])  # the same game, and the same player
    close(rewards.sums.mean, steps["_episode_return"].mean(), 1e-4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", [ParallelGame, TurnBasedGame])
@pytest.mark.parametrize(
    "workers",
    [{}, {"backend": "thread"}, pytest.param({"compile": True}, marks=pytest.mark.compiled)],
)
def test_any_workers_play_the_same_games_and_resume_from_a_saved_state(kind, workers):
    arguments = {"n_envs": 3, "n_timesteps": 5, "seed": 0, "info_keys": ["state"]}
    with SegmentBatcher(Counts(), kind, n_workers=0, **arguments) as batcher:
        expected = [batcher.collect() for _ in range(4)]
    with SegmentBatcher(Counts(), kind, **arguments, **workers) as batcher:
        assert [batcher.collect(), batcher.collect()] == expected[:2]
        state = copy.deepcopy(batcher.state_dict())
    with SegmentBatcher(Counts(), kind, **arguments, **workers) as batcher:
        batcher.load_state_dict(state)
        assert [batcher.collect(), batcher.collect()] == expected[2:]


@pytest.mark.parametrize("kind", [ParallelGame, TurnBasedGame])
def test_each_move_has_the_env_info_of_its_own_game(kind):
    class Notes(kind):
        def reset(self, seed=None, options=None):
            goals[seed] = options["goal"]
            return super().reset(seed)

    goals, n_inherited = {}, 0
    with SegmentBatcher(Counts(), Notes, n_envs=2, n_timesteps=3, n_workers=0) as batcher:
        for goal in range(20):
            steps = batcher.collect(env_info={"goal": goal}).valid_steps()
            assert steps["env_info/goal"].tolist() == [
                goals[s] for s in steps["frame"][:, 0].tolist()
            ]
            n_inherited += (steps["env_info/goal"] < goal).sum()
    assert n_inherited > 20


class Generous(TurnBasedGame):
    """Pays a bonus that grows from game to game, and a `tip`."""

    n_games = tip = 0

    def play(self, action):
        rewards, *ends = super().play(action)
        return {name: r + self.n_games + self.tip * self.t for name, r in rewards.items()}, *ends

    def begin(self, seed):
        super().begin(seed)
        self.n_games += 1


class Saves(Generous):
    def state_dict(self):
        return self.n_games

    def load_state_dict(self, state):
        self.n_games = state


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_games_state_and_attributes_are_saved_and_its_rewards_compared():
    def make(kind):
        return SegmentBatcher(Counts(), kind, n_envs=3, n_timesteps=9, n_workers=0, seed=0)

    with make(Saves) as first, make(Saves) as second:
        for tip in (1, 2, 3):
            first.collect()
            first.set_attr("tip", tip)
        second.load_state_dict(first.state_dict())
        assert all(first.collect() == second.collect() for _ in range(2))
    with make(Generous) as first, make(Generous) as second:
        first.collect(), first.collect()
        with pytest.warns(RuntimeWarning, match="somewhere else"):
            second.load_state_dict(first.state_dict())


def test_rewards_that_come_while_a_finished_player_is_removed_count():
    class Clears(TurnBasedGame):
        def step(self, action):
            super().step(action)
            if action is None:
                self.rewards = dict.fromkeys(self.agents, 0.0)

    def env():
        return pytest.importorskip("pettingzoo.utils.wrappers").FrameSkipV1(Clears(), 3)

    with EpisodeBatcher(Does(), env, n_workers=0) as batcher:
        batch = batcher.collect(30, seeds=range(30))
    for seed in range(30):
        game, returns = env(), dict.fromkeys(NAMES, 0.0)
        game.reset(seed=seed)
        for name in game.agent_iter():
            _, reward, terminated, truncated, _ = game.last()
            returns[name] += reward
            game.step(None if terminated or truncated else 0)
        rows = batch[batch.info["seed"] == seed]
        assert rows["_reward"].sum(1).tolist() == [returns[NAMES[p]] for p in rows.info["player"]]


def test_players_get_independent_noise_whatever_numpys_default_integer_is(monkeypatch):
    arange = np.arange
    monkeypatch.setattr(np, "arange", lambda *a, dtype=np.int32: arange(*a, dtype=dtype))
    with EpisodeBatcher(Counts(), ParallelGame, n_workers=0) as batcher:
        batch = batcher.collect(20)
    first, second = (batch["action"][batch.info["player"] == player, 0] for player in (0, 1))
    assert not first.equal(second)


def test_a_replacement_starts_new_games_with_the_latest_attributes():
    class Fails(ParallelGame):
        level = 0

        def reset(self, seed=None, options=None):
            self.resets = getattr(self, "resets", 0) + 1
            assert not (options and self.resets > 1)
            return super().reset(seed)

    # With this seed no game ends at its first step, which would fail the replacement as well.
    arguments = {"n_envs": 2, "n_timesteps": 1, "max_restarts": 2, "seed": 0}
    with SegmentBatcher(Counts(), Fails, **arguments) as batcher:
        batcher.set_attr("level", [1, 2])
        batcher.collect()
        batcher.reset(env_info={"doomed": 1})
        with pytest.warns(RuntimeWarning, match="Restart"):
            assert batcher.collect()["episode_start"].all()
        assert batcher.get_attr("level") == (1, 2)


def test_without_autoreset_a_finished_game_leaves():
    arguments = {"n_envs": 3, "n_timesteps": 2, "n_workers": 0, "autoreset": False, "seed": 0}
    with SegmentBatcher(Counts(), TurnBasedGame, **arguments) as batcher:
        batches = [batcher.collect() for _ in iter(lambda: batcher.n_running, 0)]
    steps = DictTensor.cat([batch.valid_steps() for batch in batches])
    seeds = steps["frame"][:, 0].unique().long().tolist()
    assert len(seeds) == 3
    check_games(TurnBasedGame, None, steps, seeds)


def test_players_whose_spaces_differ_raise_an_error_that_names_the_wrapper():
    odd = type("Odd", (ParallelGame,), {"action_space": lambda _, n: gym.spaces.Discrete(ord(n))})
    with pytest.raises(ValueError, match=r'"a" is Discrete\(97\).*pad_action_space_v0'):
        env_spaces(odd)


@pytest.mark.parametrize("name", ["tictactoe_v3", "connect_four_v3"])
def test_a_classic_game_respects_its_mask_and_the_loser_gets_its_reward(name):
    make = pytest.importorskip(f"pettingzoo.classic.{name}").env
    with EpisodeBatcher(ActorCritic(*env_spaces(make)), make, n_workers=0, seed=0) as batcher:
        batch = batcher.collect(20)
    steps, scores = batch.valid_steps(), batch.last_step()["_reward"].view(20, 2)
    assert steps["frame/action_mask"].gather(1, steps["action"][:, None]).all()
    assert (scores.sum(1) == 0).all() and {-1, 1} <= set(scores[:, 0].tolist())


@pytest.mark.filterwarnings("error:The batcher starts new")
@pytest.mark.parametrize(
    ("algorithm", "env", "arguments"),
    [
        ("ppo", "mpe2.simple_spread_v4:parallel_env", {"recurrent": True}),
        ("dqn", "pettingzoo.classic.tictactoe_v3:env", {}),
    ],
)
@pytest.mark.course
def test_a_trainer_takes_a_game(tmp_path, algorithm, env, arguments):
    pytest.importorskip(env.partition(":")[0])
    arguments = arguments | {"steps": 300, "eval_episodes": 1}
    with pytest.raises(KeyboardInterrupt):
        train(algorithm, env, interrupt_at(90), logdir=tmp_path / "a", **arguments)
    assert_same_run(
        resume(tmp_path / "a"), train(algorithm, env, logdir=tmp_path / "b", **arguments)
    )
    score = evaluate(tmp_path / "a", 3, n_workers=0)
    assert score["episodes"] == 3
    assert score["mean_length"] == 25 if algorithm == "ppo" else score["mean_return"] == 0
    assert record_video(tmp_path / "a", max_steps=3)[0].exists() and load_policy(tmp_path / "a")
