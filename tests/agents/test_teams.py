"""PPO with teams: routing, padding, separate learning, and what is done with the finished run."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from onnx.reference import ReferenceEvaluator

from batchers import EpisodeBatcher, read_runs, replay
from batchers.agents import (
    evaluate,
    export_policy,
    load_agent,
    load_config,
    load_policy,
    plot_runs,
    ppo,
    resume,
)
from batchers.agents.cli import main
from batchers.agents.runs import Run, Task
from tests.agents import own_agents
from tests.agents.probes import config, train
from tests.agents.test_resume import assert_same_run, interrupt_at
from tests.helpers import ROOT, close

pettingzoo = pytest.importorskip("pettingzoo")
pytestmark = pytest.mark.usefixtures("elsewhere")
APART, TOGETHER = [["small"], ["large"]], [["small", "large"]]


class Unequal(pettingzoo.ParallelEnv):
    """Two steps. "small" earns its action, of 0 or 1, and "large" 100 times its own, of 0 to 3.

    With `box`, the actions are 1 number in [0, 1] and 2 numbers in [-3, 3], which pay their sum.
    """

    possible_agents, metadata, render_mode = ["small", "large"], {}, None

    def __init__(self, box=False, masked=False):
        self.box, self.masked = box, masked

    def observation_space(self, agent):
        return spaces.Box(1, 9, (2 if agent == "small" else 5,))

    def action_space(self, agent):
        if self.box:
            return spaces.Box(0, 1, (1,)) if agent == "small" else spaces.Box(-3, 3, (2,))
        return spaces.Discrete(2 if agent == "small" else 4)

    def reset(self, seed=None, options=None):
        self.agents, self.t = self.possible_agents[:], 0
        return self.frames(), self.infos()

    def frames(self):
        return {
            name: np.full(self.observation_space(name).shape, value + self.t, np.float32)
            for name, value in [("small", 1), ("large", 7)]
        }

    def infos(self):
        masks = {"small": np.array([1, 1], np.int8), "large": np.array([0, 0, 1, 0], np.int8)}
        return {name: {"action_mask": mask} if self.masked else {} for name, mask in masks.items()}

    def step(self, actions):
        assert all(action in self.action_space(name) for name, action in actions.items())
        self.t += 1
        rewards = {"small": np.sum(actions["small"]), "large": 100 * np.sum(actions["large"])}
        ends, self.agents = dict.fromkeys(actions, self.t == 2), self.agents * (self.t < 2)
        return self.frames(), rewards, ends, dict.fromkeys(actions, False), self.infos()


def turn_based(**keywords):
    return pettingzoo.utils.parallel_to_aec(Unequal(**keywords))


@pytest.mark.parametrize("teams", [APART, TOGETHER])
@pytest.mark.parametrize(
    ("game", "box", "best"),
    [(Unequal, False, (2, 600)), (turn_based, False, (2, 600)), (Unequal, True, (2, 1200))],
)
def test_each_player_learns_its_best_action_in_its_own_space(game, box, best, teams):
    folder = train("ppo", game, teams=teams, env_kwargs={"box": box}, steps=2500)
    scores = evaluate(folder, 2, n_workers=0)
    # In one team, the small player's rewards vanish beside the large one's.
    assert scores["mean_return/large"] == best[1]
    assert scores["mean_return/small"] == best[0] or teams == TOGETHER
    policy, env = load_policy(folder), Unequal(box)
    frames = env.reset()[0]
    for i, name in enumerate(env.agents):
        assert policy.predict(frames[name], info={"player": i})[0] in env.action_space(name)
    with pytest.raises(ValueError, match=r"has teams. Give the index in \['small', 'large'\]"):
        policy.predict(frames["small"])


def test_teams_share_no_weights_statistics_or_advantages():
    def trained(large_reward):
        class Scaled(Unequal):
            def step(self, actions):
                frames, rewards, *rest = super().step(actions)
                return frames, rewards | {"large": large_reward * rewards["large"]}, *rest

        folder = train("ppo", Scaled, teams=APART, steps=200)
        return torch.load(folder / "last.pt")

    plain, opposed = trained(1), trained(-7)
    same = {key: value.equal(opposed["agent"][key]) for key, value in plain["agent"].items()}
    assert all(is_same for key, is_same in same.items() if key.startswith("teams.0."))
    assert not same["teams.1.actor.first.weight"]
    close(plain["agent"]["teams.0.actor.encoders.0.mean"], [1.5] * 2)
    close(plain["agent"]["teams.1.actor.encoders.0.mean"], [7.5] * 5)
    assert plain["team_1_rewards"]["sums.std"] > 50 * plain["team_0_rewards"]["sums.std"]


@pytest.mark.parametrize("settings", [{"recurrent": True}, {"env_kwargs": {"box": True}}])
def test_a_teams_rows_replay_as_they_were_played(settings):
    chosen = config("ppo", Unequal, teams=APART, **settings)
    with Run(chosen) as run:
        learner = run.make_learner(ppo.Learner)
        with EpisodeBatcher(learner.actor, run.task.env(True), n_workers=0) as batcher:
            batch = batcher.collect(3)
    for team, agent in enumerate(learner.agent.teams):
        rows = learner.agent.rows_of(batch, team)
        assert rows.info["player"].tolist() == [team] * 3
        assert rows["frame"].shape == rows["_frame"].shape == (3, 2, [2, 5][team])
        close(agent.log_prob(replay(agent, rows), rows), agent.log_prob(rows, rows))


@pytest.mark.parametrize("teams", [APART, TOGETHER])
def test_the_games_own_masks_are_respected(teams):
    folder = train(
        "ppo", Unequal, teams=teams, env_kwargs={"masked": True}, action_mask=True, steps=100
    )
    assert evaluate(folder, 4, n_workers=0)["mean_return/large"] == 400


def test_each_team_has_its_scores_and_its_panel():
    flags = "--teams small large --steps 2500 --n-envs 3 --n-timesteps 16 --learning-rate 0.01"
    words = [f"{__name__}:Unequal", *flags.split(), "--n-workers", "0", "--logdir", "run"]
    assert main(["train", "ppo", *words]) == 0
    assert load_config("run").teams == (("small",), ("large",))
    last = read_runs("run").groupby("name")["value"].last()
    assert (last["eval/team_0/return"], last["eval/team_1/return"]) == (2, 600)
    assert last["train/team_0/return"] <= 2 and last["train/team_1/return"] > 500
    scores = evaluate("run", 4, n_workers=0)
    assert [scores[f"team_{i}/return_against_random"] for i in (0, 1)] == [2, 600]
    labels = [axes.get_ylabel() for axes in plot_runs("run").axes]
    assert labels == [f"eval/team_{i}/return_against_random" for i in (0, 1)]


class Counting(ppo.Learner):
    n_updates = 0

    def update(self, step, n_new):
        self.n_updates += 1
        return super().update(step, n_new) | {"n_updates": self.n_updates}


@pytest.mark.parametrize("settings", [{"recurrent": True, "n_workers": 2}, {"learner": Counting}])
def test_a_run_resumes_as_if_it_had_never_stopped(settings):
    settings |= {"teams": APART, "steps": 600, "n_timesteps": 15}
    with pytest.raises(KeyboardInterrupt):
        train("ppo", Unequal, interrupt_at(200), logdir="stopped", **settings)
    assert_same_run(resume("stopped"), train("ppo", Unequal, **settings))


def test_init_from_takes_every_teams_networks_and_normalisers():
    source = train("ppo", Unequal, teams=APART, steps=200)
    with Run(config("ppo", Unequal, teams=APART, init_from=source)) as run:
        run.start_offline(learner := run.make_learner(ppo.Learner))
        saved = torch.load(source / "last.pt")
        assert all(v.equal(saved["agent"][k]) for k, v in learner.agent.state_dict().items())
        assert learner.learners[1].rewards.sums.std == saved["team_1_rewards"]["sums.std"]


def test_each_team_gets_an_agent_of_the_users_for_its_own_spaces():
    chosen = ppo.Config(Unequal, teams=APART, agent=own_agents.Plain, steps=1, n_workers=0)
    small, large = load_agent(ppo.train(chosen)).teams
    assert isinstance(small, own_agents.Plain)
    first_layers = (next(w for w in agent.parameters() if w.ndim == 2) for agent in (small, large))
    assert [layer.shape[1] for layer in first_layers] == [2, 5]


@pytest.mark.compiled
def test_each_team_is_exported_for_its_own_spaces():
    folder = train("ppo", Unequal, teams=APART, env_kwargs={"box": True}, steps=200, compile=True)
    assert export_policy(folder) == folder
    policy, frames = load_policy(folder), Unequal().reset()[0]
    for i, frame in enumerate(frames.values()):
        session = ReferenceEvaluator(str(folder / f"policy-team_{i}.onnx"))
        action = session.run(["action"], {"frame": frame[None]})[0][0]
        np.testing.assert_allclose(action, policy.predict(frame, info={"player": i})[0], atol=1e-5)


class WithImage(Unequal):
    def observation_space(self, agent):
        return spaces.Box(1, 9, (2,) if agent == "small" else (5, 5))


@pytest.mark.parametrize(
    ("game", "teams", "message"),
    [
        (Unequal, [["small"]], r'"large" is in no team. Put each of \[.small., .large.\] into'),
        (Unequal, [["small", "large"], ["small"]], '"small" is listed more than once'),
        (Unequal, [["small"], ["larg"]], '"larg" is not a player'),
        (Unequal, ["small", "large"], "a list of players' names for each team"),
        (Unequal, [["small", "large"], []], "a list of players' names for each team"),
        (Unequal, [], "or train ppo with teams"),
        (WithImage, APART, r'that of "large" is Box.*\(5, 5\).*only flat Boxes'),
        (lambda: gym.make("CartPole-v1"), APART, "not a PettingZoo game"),
    ],
)
def test_bad_teams_are_refused_at_once(game, teams, message):
    with pytest.raises(ValueError, match=message):
        Task(config("ppo", game, teams=teams))


def test_a_stored_run_plays_as_it_did_and_resumes(tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/teams-v4", tmp_path / "run")
    scores = evaluate(folder, 2, n_workers=0)
    assert (scores["team_0/return"], scores["team_1/return"]) == (2, 600)
    assert torch.load(resume(folder, steps=1100) / "last.pt")["step"] >= 1100
