"""Compares `VectorEnvs` with the plain loop of `reference.py`; also real simulators and errors."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from batchers import DictTensor, EpisodeBatcher, SegmentBatcher, VectorEnvs, env_spaces, replay
from batchers.distributions import Categorical
from tests.collection.reference import Player
from tests.collection.test_against_reference import Exact, Random, compare
from tests.helpers import Counter, Does, Recurrent, close, counter

NEXT, SAME = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
NATIVE = VectorEnvs(lambda n: gym.make_vec("CartPole-v1", n))
FRAMES = spaces.Dict(
    image=spaces.Box(0, 200, (2, 3), np.uint8),
    rest=spaces.Tuple([spaces.Discrete(9, start=-4), spaces.Box(-1, 1, (2,), np.float64)]),
)
ACTIONS = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict(push=spaces.Box(2, 5, (2,)))])
SETTINGS = {"n_workers": 0, "seed": 0, "info_keys": ["seed", "note?"]}

every_mode = pytest.mark.parametrize("mode", AutoresetMode)


class Short(Random):
    def __init__(self):
        super().__init__(FRAMES, ACTIONS)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options={"longest": 6})


def vector(env, mode=NEXT, kind="sync", **settings):
    """Under a wrapper, no reset_mask is known to be safe, so NEXT_STEP takes its extra step."""

    def make(n):
        maker = AsyncVectorEnv if kind == "async" else SyncVectorEnv
        made = maker([env] * n, autoreset_mode=mode, copy=False, **settings)
        return VectorWrapper(made) if kind == "wrapped" else made

    return VectorEnvs(make)


def skill(value):
    return DictTensor({"skill": torch.tensor([value])})


def follow(player, agent, n_steps, agent_info):
    for _ in range(n_steps):
        if player.done:
            player.reset(None, None)
        yield player.step(agent, agent_info)


def check_segments(env, single, n_timesteps, **settings):
    """Each environment's steps are those of a plain loop. Returns the rows' lengths."""
    agent, players, lengths = Exact(ACTIONS), [Player(single()) for _ in range(3)], []
    with SegmentBatcher(
        agent, env, n_envs=3, n_timesteps=n_timesteps, **SETTINGS | settings
    ) as batcher:
        for turn in range(8):
            if turn % 5 == 0:
                batcher.reset()
            agent.weight += 1
            batcher.update(agent.state_dict())
            batch, rows = batcher.collect({"skill": [turn, 1, 2]}), []
            for row, i in enumerate(batch.info["env_index"].tolist()):
                if turn % 5 == 0:
                    players[i].reset(batch["seed"][row, 0].item(), None)
                info = skill([turn, 1, 2][i])
                rows.append(list(follow(players[i], agent, batch.lengths[row], info)))
            compare(batch, rows, ACTIONS)
            lengths += batch.lengths.tolist() + [0] * (3 - len(rows))
    return lengths


@every_mode
@pytest.mark.parametrize(
    ("kind", "n_timesteps"), [("sync", 5), ("async", 2), ("wrapped", 1), ("wrapped", 5)]
)
def test_segments_hold_every_transition_and_no_reset_step(mode, kind, n_timesteps):
    lengths = check_segments(vector(Short, mode, kind), Short, n_timesteps)
    assert (min(lengths) < n_timesteps) == (mode is NEXT and kind == "wrapped")


@every_mode
def test_a_time_limit_cuts_single_episodes_short(mode):
    def single():
        return gym.wrappers.TimeLimit(Short(), 3)

    assert set(check_segments(vector(Short, mode), single, 4, max_episode_steps=3)) == {4}


@every_mode
@pytest.mark.parametrize("kind", ["sync", "wrapped"])
def test_episodes_are_the_first_that_start_however_long_they_take(mode, kind):
    agent = Exact(ACTIONS)
    with EpisodeBatcher(agent, vector(Short, mode, kind), n_envs=3, **SETTINGS) as batcher:
        for n in (11, 2, 3):
            batch, players, rows = batcher.collect(n, {"skill": range(n)}), {}, []
            for i, seed in enumerate(batch["seed"][:, 0].tolist()):  # one seed per environment
                first = seed not in players
                player = players.setdefault(seed, Player(Short()))
                player.reset(seed if first else None, None)
                rows.append([])
                while not player.done:
                    rows[-1].append(player.step(agent, skill(i)))
            compare(batch, rows, ACTIONS)
            assert len(rows) == n and len(players) == min(n, 3) and "seed" not in batch.info


def unequal(mode):
    fns = [counter(1), counter(7), counter(3)]
    return VectorEnvs(lambda n: VectorWrapper(SyncVectorEnv(fns, autoreset_mode=mode)))


@every_mode
def test_without_autoreset_finished_environments_leave_the_batch(mode):
    settings = {"n_envs": 3, "n_timesteps": 3, "autoreset": False, "n_workers": 0}
    with SegmentBatcher(Does(), unequal(mode), **settings) as batcher:
        for _ in range(2):
            seen = []
            while batcher.n_running:
                batch = batcher.collect()
                seen.append((batch.info["env_index"].tolist(), batch.lengths.tolist()))
            assert seen == [([0, 1, 2], [1, 3, 3]), ([1], [3]), ([1], [1])]
            assert batch["_episode_return"].item() == 7
            batcher.reset()


def test_after_an_interrupt_finished_environments_stay_finished():
    presses = [KeyboardInterrupt]

    def press(self, action):
        if self.t == 3 and presses:
            raise presses.pop()

    fns = [counter(1), counter(5, on_step=press)]
    settings = {"n_envs": 2, "n_timesteps": 2, "autoreset": False, "n_workers": 0}
    with SegmentBatcher(Does(), VectorEnvs(lambda n: SyncVectorEnv(fns)), **settings) as batcher:
        batcher.collect()
        batcher.execute()
        with pytest.raises(KeyboardInterrupt):
            batcher.get()
        batch = batcher.get()
    assert batch.info["env_index"].tolist() == [1] and batch["frame"].tolist() == [[[2, 0], [2, 1]]]


def test_a_step_that_only_resets_everything_is_not_counted():
    env = vector(Counter, kind="wrapped")
    with SegmentBatcher(Does(), env, n_envs=2, n_timesteps=6, n_workers=0) as batcher:
        batch = batcher.collect()
    assert batch["frame"][..., 1].tolist() == [[0, 1, 2] * 2] * 2
    assert batch["_frame"][..., 1].tolist() == [[1, 2, 3] * 2] * 2


@every_mode
def test_the_agent_never_acts_on_a_final_observation_or_against_its_mask(mode):
    def info(self):
        legal = np.arange(4) == (self.episode + self.t) % 4
        return {"action_mask": legal & (self.t < self.options["length"]), "list": [self.t, 1]}

    def check(self, action):
        assert action == (self.episode + self.t - 1) % 4

    def act(observation, agent_info):
        mask = observation["action_mask"]
        return {"action": Categorical(logits=torch.zeros(mask.shape), action_mask=mask).sample()}

    parts = {"action_space": spaces.Discrete(4), "info": info, "on_step": check}
    fns = [counter(2, **parts), counter(9, **parts)]
    env = VectorEnvs(lambda n: VectorWrapper(SyncVectorEnv(fns, autoreset_mode=mode)))
    keys = ["action_mask", "list"]
    with EpisodeBatcher(Does(act), env, n_envs=2, n_workers=0, info_keys=keys) as batcher:
        batch = batcher.collect(3)
    assert batch.lengths.tolist() == [2, 9, 2] and not batch.last_step()["_action_mask"].any()
    assert batch.last_step()["_list"].tolist() == [[2, 1], [9, 1], [2, 1]]


def test_the_native_cartpole_in_processes_with_a_recurrent_agent():
    agent, single = Recurrent(), gym.make("CartPole-v1").unwrapped
    assert env_spaces(NATIVE) == env_spaces("CartPole-v1")
    with SegmentBatcher(agent, NATIVE, n_envs=9, n_timesteps=40, seed=0) as batcher:
        batches = [batcher.collect() for _ in range(2)]
    assert batches[0]["frame"][:, 0].unique(dim=0).shape == (9, 4)
    for batch in batches:
        close(replay(agent, batch)["logits"], batch["logits"])
        steps = batch.valid_steps()
        assert steps["_done"].sum() > 5 and (steps["_reward"] == 1).all()
        assert steps["_episode_return"].equal(steps["_episode_length"].float())
        for frame, action, after, ended in zip(
            *steps.select("frame", "action", "_frame", "_terminated").values(), strict=True
        ):
            single.state, single.steps_beyond_terminated = frame.numpy(), None
            expected, _, terminated, _, _ = single.step(action.item())
            assert np.allclose(after, expected, atol=1e-5) and ended == terminated


def test_the_seed_decides_the_episodes():
    def play(seed):
        with EpisodeBatcher(agent, NATIVE, n_envs=4, n_workers=0, seed=seed) as batcher:
            return batcher.collect(6), batcher.collect(6)

    agent = Recurrent()
    first, second = play(0)
    assert (first, second) == play(0)
    for other in (second, play(1)[0]):
        assert not torch.isin(first["frame"][:, 0], other["frame"][:, 0]).any()


def test_atari_gives_the_same_full_rows_in_both_of_its_modes():
    ale = pytest.importorskip("ale_py", "0.12.1")

    def batcher(mode, **settings):
        limits = {"num_threads": 1, "max_num_frames_per_episode": 50}
        env = VectorEnvs(lambda n: ale.AtariVectorEnv("pong", n, autoreset_mode=mode, **limits))
        return SegmentBatcher(
            Does(), env, n_envs=2, n_timesteps=30, n_workers=0, seed=0, **settings
        )

    key = "episode_frame_number"
    with batcher(NEXT, info_keys=[key]) as one, batcher(SAME) as other:  # they share metadata
        batch, same = one.collect(), other.collect()
    assert batch.lengths.tolist() == [30, 30] and batch["_truncated"].sum() >= 4
    assert batch.select(same) == same
    assert (batch[f"_{key}"] > batch[key]).all()
    assert batch["_frame"][:, :, :3].equal(batch["frame"][:, :, 1:])  # one more in the stack
    with pytest.raises(ValueError, match="final_info"), batcher(SAME, info_keys=[key]) as refused:
        refused.collect()


@pytest.mark.parametrize(("mode", "wrap"), [(NEXT, None), (NEXT, VectorWrapper), (SAME, None)])
def test_atari_plays_on_after_a_lost_life(mode, wrap):
    ale = pytest.importorskip("ale_py", "0.12.1")

    def play(**settings):
        def make(n):
            env = ale.AtariVectorEnv("breakout", n, num_threads=1, autoreset_mode=mode, **settings)
            return wrap(env) if wrap else env

        fires = Does(lambda *_: {"action": torch.tensor([1])})
        options = {"n_envs": 1, "n_timesteps": 130, "n_workers": 0, "seed": 0}
        with SegmentBatcher(fires, VectorEnvs(make), **options) as batcher:
            return batcher.collect().valid_steps()

    games, lives = play(), play(life_loss_info=True)
    assert lives["frame"].equal(games["frame"]) and lives["_frame"].equal(games["_frame"])
    assert (games["_terminated"].sum(), lives["_terminated"].sum()) == (1, 5)
    assert lives["episode_start"][1:].equal(lives["_done"][:-1])


def test_atari_that_starts_a_new_game_after_a_lost_life_stores_no_reset_step():
    ale = pytest.importorskip("ale_py", "0.12.1")
    env = VectorEnvs(lambda n: ale.AtariVectorEnv("breakout", n, num_threads=1, episodic_life=True))
    fires = Does(lambda *_: {"action": torch.tensor([1])})
    options = {"n_envs": 1, "n_timesteps": 70, "n_workers": 0, "info_keys": ["lives"]}
    with SegmentBatcher(fires, env, **options) as batcher:
        steps = batcher.collect().valid_steps()
    assert (steps["lives"] == 5).all() and steps["_terminated"].equal(steps["_lives"] == 4)
    assert steps["_done"].sum() == 3 and steps["episode_start"][1:].equal(steps["_done"][:-1])


def test_seeds_and_options_raise_and_the_batcher_stays_usable():
    with (
        EpisodeBatcher(Does(), NATIVE, n_envs=2, n_workers=0) as episodes,
        SegmentBatcher(Does(), NATIVE, n_envs=2, n_timesteps=2, n_workers=0) as segments,
    ):
        with pytest.raises(ValueError, match="seeds cannot be used with VectorEnvs"):
            episodes.execute(2, seeds=[1, 2])
        with pytest.raises(ValueError, match="env_info cannot be used with VectorEnvs"):
            episodes.execute(2, env_info={"low": 0})
        with pytest.raises(ValueError, match="env_info cannot be used with VectorEnvs"):
            segments.reset(env_info={"low": 0})
        assert episodes.collect(3, env_info={}).n_elems() == 3 and segments.collect().n_elems() == 2


def native(**attributes):
    def make(n):
        env = NATIVE.make(n)
        vars(env).update(attributes)
        return env

    return VectorEnvs(make)


def stepping(frames=(2, 4), rewards=(2,), info=None):
    flags = itertools.repeat(np.zeros(2, bool), 2)
    result = np.zeros(frames, np.float32), np.zeros(rewards), *flags, info or {}
    return native(step=lambda actions: result)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (NATIVE, {"max_episode_steps": 9}, "max_episode_steps is 9.*cannot cut one episode short"),
        (VectorEnvs(lambda n: Counter()), {}, "not a gymnasium.vector.VectorEnv"),
        (VectorEnvs(lambda n: NATIVE.make(3)), {}, "asked for 2 environments.*has 3"),
        (native(metadata={}), {}, "autoreset_mode.*is None"),
        (native(single_action_space=spaces.Text(2)), {}, '"action" is a Text'),
        (vector(Counter, kind="async", shared_memory=False), {}, "Use shared_memory=True"),
        (stepping(frames=(4,)), {}, r'"frame" has shape \[4\].*\[2, 4\]'),
        (stepping(rewards=(2, 1)), {}, r"rewards .* shape \[2, 1\]"),
        (stepping(info={"k": 1.0}), {"info_keys": ["k"]}, "one value for each"),
    ],
)
def test_what_a_simulator_cannot_do_is_refused(env, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SegmentBatcher(Does(), env, n_envs=2, n_timesteps=2, n_workers=0, **settings).collect()


def test_an_id_and_an_action_out_of_range_are_refused():
    with pytest.raises(TypeError, match="lambda n"):
        VectorEnvs("CartPole-v1")
    agent = Does(lambda *_: {"action": torch.tensor([0, 2])})
    with pytest.raises(ValueError, match=r'"action" is 2.*from 0 to 1'):
        SegmentBatcher(agent, NATIVE, n_envs=2, n_timesteps=2, n_workers=0).collect()
