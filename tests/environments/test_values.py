"""What environments return and receive: odd values, info dicts, masks, and what is refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from batchers import EpisodeBatcher, SegmentBatcher, VectorEnvs, env_spaces, replay
from batchers.agents import ActorCritic
from batchers.distributions import Categorical
from tests.helpers import Counter, Does, counter


def collect(env, agent=None, n_timesteps=4, **settings):
    settings = {"n_envs": 2, "n_workers": 0, "seed": 0} | settings
    with SegmentBatcher(agent or Does(), env, n_timesteps=n_timesteps, **settings) as batcher:
        return batcher.collect()


def test_an_array_that_environments_reuse_is_copied_at_once():
    shared = np.zeros(2, np.float32)

    def frame(self):
        shared[:] = self.np_random_seed % 1000, self.t
        return shared

    batch = collect(counter(frame=frame, info=lambda self: {"same": shared}), info_keys=["same"])
    assert batch["frame"][0, :, 1].tolist() == [0, 1, 2, 0]
    assert batch["_frame"][0, :, 1].tolist() == [1, 2, 3, 1]
    assert batch["frame"][0, 0, 0] != batch["frame"][1, 0, 0]
    assert batch["_same"].equal(batch["_frame"])


def test_an_environment_that_edits_its_action_corrupts_nothing():
    env = counter(action_space=spaces.Box(2, 5, (2,)), on_step=lambda self, action: action.fill(0))
    batch = collect(env, Does(lambda *_: {"action": torch.tensor([[9.0, 3]] * 2)}))
    assert batch["action"][0, 0].tolist() == [9, 3] and batch["last_action"][0, 1].tolist() == [
        5,
        3,
    ]


def test_values_that_start_below_zero_are_all_reached_as_python_ints():
    def check(self, action):
        assert type(action) is int and action in (-1, 0, 1)

    space = spaces.Discrete(3, start=-1)
    env = counter(
        action_space=space, observation_space=space, on_step=check, frame=lambda s: s.t % 3 - 1
    )
    batch = collect(env, ActorCritic(*env_spaces(env)), n_timesteps=30)
    assert batch["action"].unique().tolist() == batch["frame"].unique().tolist() == [-1, 0, 1]


def test_nested_observations_in_any_key_order_keep_their_values():
    inner = spaces.Tuple([spaces.Discrete(2**25), spaces.Dict(x=spaces.Box(0, 1, (), np.float64))])
    space = spaces.Dict(image=spaces.Box(0, 255, (4, 4, 3), np.uint8), rest=inner)

    def frame(self):
        items = [
            ("image", np.full((4, 4, 3), 250 + self.t, np.uint8)),
            ("rest", (2**24 + 1, {"x": 0.1})),
        ]
        return dict(items[:: 1 if self.t % 2 else -1])

    batch = collect(counter(observation_space=space, frame=frame))
    assert batch == collect(counter(observation_space=space, frame=frame), n_workers=2)
    assert batch["frame/image"].dtype == torch.uint8 and batch["_frame/image"].max() == 253
    assert batch["frame/rest/0"][0, 0].item() == 2**24 + 1
    assert batch["frame/rest/1/x"][0, 0].item() == 0.1


@pytest.mark.parametrize("reward", [2, np.float32(2), np.array([2.0]), torch.tensor(2.0)])
def test_a_reward_of_any_numeric_type(reward):
    env = counter(step=lambda self, action: (self.frame(), reward, np.False_, np.array([0]), {}))
    assert collect(env)["_episode_return"][0].tolist() == [2, 4, 6, 8]


def as_vector(mode, wrap=lambda env: env):
    return lambda env: VectorEnvs(lambda n: wrap(SyncVectorEnv([env] * n, autoreset_mode=mode)))


every_simulator = pytest.mark.parametrize(
    "kind",
    [lambda env: env, *map(as_vector, AutoresetMode), as_vector("NextStep", VectorWrapper)],
)


@every_simulator
def test_an_info_key_may_come_at_any_one_moment_of_an_episode(kind):
    def info(self):
        return [{"first": 4}, {"last": None}, {"middle": 5}, {"last": 6}][self.t]

    batch = collect(kind(counter(info=info)), n_timesteps=7, info_keys=["first", "middle", "last"])
    assert batch["first"][0].tolist() == [4, 0, 0, 4, 0, 0, 4]
    assert batch["_middle"][0].tolist() == [0, 5, 0, 0, 5, 0, 0]
    assert batch["_last"][0].tolist() == [0, 0, 6, 0, 0, 6, 0] and not batch["last"].any()
    assert batch["last"].dtype == torch.float32


@every_simulator
def test_an_optional_info_key_has_a_presence_flag(kind):
    def info(self):
        return {"text": "hi"} | ({"bonus": self.t % 3} if self.episode == 2 else {})

    batch = collect(kind(counter(info=info)), n_timesteps=7, info_keys=["bonus?", "text?"])
    assert batch["bonus"][0].tolist() == [0, 0, 0, 0, 1, 2, 0]
    assert batch["_bonus"][0].tolist() == [0, 0, 0, 1, 2, 0, 0]
    for key in ("bonus?", "_bonus?"):
        assert batch[key].dtype == torch.bool and batch[key][0].tolist() == [0, 0, 0, 1, 1, 1, 0]
    assert not batch["_text?"].any() and not batch["_text"].any()


@every_simulator
@pytest.mark.parametrize(
    ("key", "length", "message"),
    [
        ("sucess", 99, 'Did you mean "success"'),
        ("won", 3, r"held \['stats/x', 'success', 'text'\]. If the key is only rare.*won\?"),
        ("won", 10**9, "no info dict has held"),
        ("text", 99, "is 'hi', but a batch holds only numbers"),
        ("stats", 99, '"stats/x"'),
    ],
)
def test_an_info_key_that_would_read_as_zero_is_refused(kind, key, length, message, monkeypatch):
    def info(self):
        return {"success": 1, "text": "hi", "stats": {"x": 1}}

    monkeypatch.setattr("batchers.collection.diagnostics._PATIENCE", 10 if length > 99 else 99)
    with pytest.raises(ValueError, match=message):
        collect(kind(counter(length, info=info)), n_timesteps=10, info_keys=[key])


def test_an_info_key_that_one_worker_has_seen_is_not_refused():
    env = counter(info=lambda self: {"k": 1} if self.options["has"] else {})
    with EpisodeBatcher(Does(), env, n_envs=2, backend="thread", info_keys=["k", "k?"]) as batcher:
        assert batcher.collect(2, env_info={"has": [0, 1]})["k?"][:, 0].tolist() == [False, True]
        assert not batcher.collect(2, env_info={"has": 0})["k?"].any()


@pytest.mark.parametrize("n_workers", [0, 2])
def test_an_info_value_that_starts_as_an_int_is_not_truncated(n_workers):
    env = counter(
        info=lambda self: {"p": self.options["p"] if self.t > 1 and self.options["p"] else 1}
    )
    with EpisodeBatcher(Does(), env, n_envs=2, n_workers=n_workers, info_keys="p") as batcher:
        batch = batcher.collect(2, env_info={"p": [0, 0.25]})
    assert batch["_p"].tolist() == [[1, 1, 1], [1, 0.25, 0.25]]
    assert batch["p"].dtype == batch["_p"].dtype == torch.float32


def one_legal_action(self):
    legal = (self.np_random_seed + self.episode + self.t) % 4
    return {"action_mask": (np.arange(4) == legal).astype(np.int8) * (self.t < 3)}


def test_the_only_legal_action_is_chosen_with_certainty():
    env = counter(action_space=spaces.Discrete(4), info=one_legal_action)
    agent = ActorCritic(*env_spaces(env))
    batch = collect(env, agent, n_timesteps=8, info_keys=["action_mask"])
    assert batch["action"].equal(batch["action_mask"].argmax(-1))
    out = replay(agent, batch, bootstrap=True)  # terminal successors have no legal action
    before_the_step = batch.select(key for key in batch if not key.startswith("_"))
    assert replay(agent, before_the_step)["logits"].equal(out["logits"])
    log_prob, entropy = agent.log_prob(out, batch), agent.entropy(out)
    (log_prob + entropy + out["value"] * out["_value"]).sum().backward()
    assert not log_prob.any() and all(p.grad.isfinite().all() for p in agent.parameters())


def test_an_empty_mask_is_an_error_and_an_ignored_one_a_warning():
    def act(observation, agent_info):
        policy = Categorical(logits=torch.zeros(2, 4), action_mask=observation["action_mask"])
        return {"action": policy.sample()}

    env = counter(5, action_space=spaces.Discrete(4), info=one_legal_action)
    with pytest.raises(ValueError, match="no action is legal"):
        collect(env, Does(act), info_keys=["action_mask"])
    with pytest.warns(UserWarning, match='illegal "action" 0 where "action_mask" was'):
        collect(env, info_keys=["action_mask"])


class OldGym:
    def step(self, action):
        return 0, 0, False, {}


ONE = Counter()
SIZES = iter(range(2, 99))
BYTES = spaces.Box(0, 255, (2,), np.uint8)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            counter(observation_space=spaces.Graph(BYTES, None)),
            '"frame" is a Graph.*PadObservation',
        ),
        (
            counter(observation_space=spaces.Dict(m=spaces.Text(3))),
            '"frame/m" is a Text.*FilterObs',
        ),
        (counter(action_space=spaces.Sequence(BYTES)), '"action" is a Sequence.*TransformAction'),
        (counter(observation_space=spaces.OneOf([BYTES])), "OneOf"),
        (counter(observation_space=None), "has no observation_space"),
        (OldGym, "shimmy"),
        (counter(reset=lambda self: self.frame()), "takes no seed.*shimmy"),
        (counter(reset=lambda self, **_: np.zeros(2)), "reset returned.*shimmy"),
        (counter(step=lambda self, _: (self.frame(), 0, False, {})), "step returned.*shimmy"),
        (lambda: gym.make_vec("CartPole-v1", 2), "single environment"),
        (lambda: ONE, "the same object"),
        (lambda: counter(action_space=spaces.Discrete(next(SIZES)))(), "same action space"),
        (counter(frame=lambda self: np.zeros(1, np.float32)), r'"frame" has shape \[1\].*\[2\]'),
        (counter(observation_space=BYTES, frame=lambda self: np.ones(2) / 2), "float64.*uint8"),
        (counter(observation_space=spaces.Dict(a=BYTES), frame=lambda self: {}), 'no "frame/a"'),
        (counter(step=lambda self, _: (self.frame(), None, False, False, {})), "reward is None"),
        (counter(info=lambda self: {"k": np.ones(2)} if self.t else {}), "Return it from reset"),
    ],
)
def test_what_cannot_be_stored_is_refused_with_the_fix(env, message):
    with pytest.raises((ValueError, TypeError), match=message):
        collect(env, info_keys=["k"])


def test_cartpole_without_velocities_is_cartpole():
    full, hidden = collect("CartPole-v1"), collect("batchers/CartPoleNoVelocity-v0")
    assert hidden["_frame"].equal(full["_frame"][..., [0, 2]])
    assert gym.spec("batchers/CartPoleNoVelocity-v0").max_episode_steps == 500
