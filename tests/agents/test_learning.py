"""What every algorithm learns where the right answer is known."""

import gymnasium as gym
import pytest
import torch
from gymnasium import spaces

from batchers import env_spaces, read_runs, replay
from batchers.agents import dpo, evaluate, load_agent
from batchers.agents.networks import Critic, TwinCritic
from batchers.agents.runs import Task
from tests.agents.probes import config, play, train
from tests.helpers import close, counter

pytestmark = pytest.mark.usefixtures("elsewhere")

DISCRETE = ["reinforce", "a2c", "ppo", "trpo", "impala", "dqn", "dpo"]


def first_value(algorithm, env, folder):
    """What the run's critic expects from an episode's first step, in the environment's rewards."""
    agent, saved = load_agent(folder), torch.load(folder / "last.pt")
    batch = play(agent, env, 1)
    step = batch.valid_steps()[:1]
    if algorithm == "ddpg":
        critic = Critic(env_spaces(env)[0], agent)
        critic.load_state_dict(saved["critic"])
        return critic(step, step["unit_action"])
    if algorithm == "td3":
        critic = TwinCritic(env_spaces(env)[0], agent)
        critic.load_state_dict(saved["critic"])
        return torch.maximum(*critic(step, step["unit_action"]))
    if algorithm == "dpo":
        learner = dpo.Networks(config("dpo", env), Task(config("dpo", env)))
        learner.load_state_dict(saved["networks"])
        return learner.critic(step, step["choice"])[0] / learner.rewards(torch.ones(1))
    return replay(agent, batch)["q" if algorithm == "dqn" else "value"][0, 0].max()


@pytest.mark.parametrize(
    ("algorithm", "settings", "steps"),
    [
        ("reinforce", {"learning_rate": 0.1}, 2000),
        ("a2c", {"learning_rate": 0.1}, 2400),
        ("ppo", {"normalize_reward": False}, 2400),
        ("trpo", {"normalize_reward": False}, 2400),
        ("dqn", {}, 900),
        ("dqn", {"n_steps": 1, "double": False, "prioritized": True}, 1200),
        ("dqn", {"recurrent": True, "updates_per_step": 0.125, "target_update_interval": 8}, 900),
        ("impala", {"learning_rate": 0.1}, 2400),
        ("ddpg", {}, 900),
        ("td3", {}, 900),
        ("dpo", {"learning_rate": 0.01, "updates_per_step": 0.5, "tau": 1.0}, 800),
    ],
)
@pytest.mark.parametrize(("env", "value"), [("Forever", 10), ("Once", 1)])
@pytest.mark.course
def test_the_critic_learns_the_true_value(algorithm, settings, steps, env, value):
    env = f"tests/{env}{'Box' * (algorithm in ('ddpg', 'td3'))}-v0"
    settings = {"learning_rate": 0.03, "steps": steps if value == 10 else 600} | settings
    folder = train(algorithm, env, gamma=0.9, **settings)
    assert first_value(algorithm, env, folder).item() == pytest.approx(value, rel=0.1)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *((algorithm, {}) for algorithm in DISCRETE),
        ("reinforce", {"baseline": False}),
        ("dqn", {"epsilon_ladder": True}),
        ("dpo", {"learner": "a2c"}),
        ("dpo", {"learner": "trpo"}),
        ("dpo", {"on_policy_share": 0.0}),
    ],
)
def test_the_policy_learns_the_better_arm(algorithm, settings):
    # With one seed, both runs start from the same weights, which favour the wrong arm in one.
    for rewards in ([1.0, 2.0], [2.0, 1.0]):
        own = settings | {"env_kwargs": {"rewards": rewards}}
        folder = train(algorithm, "batchers/TwoArms-v0", steps=400, **own)
        assert evaluate(folder, 4, n_workers=0)["mean_return"] == 2


@pytest.mark.parametrize(
    ("algorithm", "settings", "least"),
    [
        ("reinforce", {"n_episodes": 16, "learning_rate": 0.03}, 2.9),
        *((algorithm, {}, 2.9) for algorithm in ("a2c", "ppo", "trpo", "impala")),
        ("td3", {"steps": 400}, 2.9),
        ("sac", {"steps": 400}, 2.5),
        ("ddpg", {"steps": 400}, 2.9),
        ("ddpg", {"steps": 400, "noise": "ornstein-uhlenbeck"}, 2.9),
        *(("dpo", {"steps": 500, "learner": name}, 1.5) for name in ("ppo", "a2c", "trpo")),
    ],
)
@pytest.mark.course
def test_the_policy_learns_the_best_corner_of_a_box(algorithm, settings, least):
    folder = train(algorithm, "tests/Aim-v0", **{"steps": 1200} | settings)
    assert evaluate(folder, 4, n_workers=0)["mean_return"] >= least


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_an_illegal_action_is_never_taken_however_much_it_pays_elsewhere(algorithm):
    folder = train(algorithm, "tests/Forbidden-v0", steps=600, action_mask=True)
    assert evaluate(folder, 4, n_workers=0)["mean_return"] == 3


@pytest.mark.parametrize(
    ("algorithm", "cell"), [("a2c", "gru"), ("ppo", "lstm"), ("impala", "lstm"), ("dqn", "gru")]
)
@pytest.mark.course
def test_a_recurrent_agent_remembers(algorithm, cell):
    settings = {"steps": 2400, "batch_size": 96} if algorithm in ("ppo", "dqn") else {"steps": 6000}
    settings |= {"updates_per_step": 0.04} if algorithm == "dqn" else {}
    folder = train(
        algorithm,
        "tests/Recall-v0",
        recurrent=True,
        cell=cell,
        n_envs=16,
        n_timesteps=6,
        **settings,
    )
    assert evaluate(folder, 20, n_workers=0)["mean_return"] == 1


def test_dqn_with_memory_keeps_to_a_mask():
    own = {"recurrent": True, "action_mask": True, "updates_per_step": 0.1, "batch_size": 64}
    folder = train("dqn", "tests/Forbidden-v0", steps=900, **own)
    assert evaluate(folder, 4, n_workers=0)["mean_return"] == 3


def test_dqn_learns_from_images_and_stores_them_as_bytes():
    folder = train("dqn", "tests/Lamp-v0", steps=200, learning_rate=1e-3)
    assert evaluate(folder, 10, n_workers=0)["mean_return"] == 1
    assert torch.load(folder / "last.pt")["buffer"]["items"]["_frame"].dtype == torch.uint8


@pytest.mark.parametrize("algorithm", ["dqn", "ddpg", "dpo"])
def test_the_buffer_holds_raw_steps_whose_successors_are_of_the_same_episode(algorithm):
    space = spaces.Discrete(2) if algorithm == "dqn" else spaces.Box(2, 5, (2,))
    gym.register(f"tests/Counter-{algorithm}-v0", counter(5, False, action_space=space))
    folder = train(algorithm, f"tests/Counter-{algorithm}-v0", steps=144, gamma=1.0)
    items = torch.load(folder / "last.pt")["buffer"]["items"]
    (episode, t), (next_episode, next_t) = items["frame"].T, items["_frame"].T
    assert episode.equal(next_episode) and items["_discount"].min() == 1
    assert next_t.equal((t + (1 if algorithm == "dpo" else 3)).clamp(max=5))
    assert items["_reward"].equal(next_t - t)
    assert items["frame"].unique(dim=0, return_counts=True)[1].tolist()[:45] == [3] * 45


def test_ddpg_updates_at_the_stated_ratio_with_actors_that_are_one_round_behind():
    metrics = read_runs(train("ddpg", "tests/Aim-v0", steps=240)).groupby("name")["value"]
    assert metrics.get_group("train/updates").tolist() == [0, 0, 0, 12, 24]
    assert metrics.get_group("train/policy_lag").tolist() == [1, 1, 1, 1, 1]


@pytest.mark.parametrize("anneal", ["nothing", "both"])
def test_ppos_schedules(anneal):
    metrics = read_runs(train("ppo", "tests/Aim-v0", steps=192, anneal=anneal))
    shares = torch.tensor([1, 0.75, 0.5, 0.25] if anneal == "both" else [1.0] * 4)
    for name, start in [("train/learning_rate", 0.01), ("train/clip_range", 0.2)]:
        close(start * shares, metrics[metrics["name"] == name]["value"].tolist())


def test_ppo_logs_the_losses_of_the_whole_batch():
    # An unchanged policy loses minus the mean advantage, which is 0 only over the whole batch.
    metrics = read_runs(train("ppo", "tests/Aim-v0", steps=96, learning_rate=0))
    for name in ("train/policy_loss", "train/approx_kl"):
        close(torch.zeros(2), metrics[metrics["name"] == name]["value"].tolist())


@pytest.mark.parametrize(
    ("algorithm", "space", "advice"),
    [
        ("dqn", spaces.Box(-1, 1), "ddpg or ppo"),
        ("dqn", spaces.MultiDiscrete([2, 2]), "ppo"),
        ("ddpg", spaces.Discrete(2), "dqn or ppo"),
        ("ddpg", spaces.Box(0, float("inf")), "ppo"),
        ("dpo", spaces.Dict(a=spaces.Discrete(2)), "ppo"),
    ],
)
def test_a_space_that_an_algorithm_cannot_handle_gets_one_that_can(
    tmp_path, algorithm, space, advice
):
    env = f"tests/{algorithm}{type(space).__name__}-v0"
    gym.register(env, counter(action_space=space))
    with pytest.raises(ValueError, match=f"{algorithm} cannot act in .* Use {advice} for"):
        train(algorithm, env)
    assert not list(tmp_path.iterdir())
    for other in advice.split(" or "):
        assert train(other, env, steps=1).exists()
