"""The assignments' stages accept an algorithm of another style, and name each usual mistake.

The notebooks' own solutions meet their checks in `test_lessons.py`.
"""

import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

from batchers import Agent, SegmentBatcher
from batchers.tutorials import CheckFailed, check
from batchers.tutorials.checks.assignments import ASSIGNMENTS, TIME_LIMITS, stages
from batchers.tutorials.handout import lessons, number_of, without_solutions

from .answers.algorithms import actor_critic, dqn, tabular
from .answers.lesson_a2c import lesson_a2c
from .notebooks import read
from .test_checks import CELLS, keep_thread_count  # noqa: F401

ALGORITHMS = {"H1": tabular, "H2": actor_critic, "H3": dqn, "H4": actor_critic}
STAGES = list(TIME_LIMITS)  # the checks that train
SHARES = {"H1": 0.1, "H2": 0.25, "H3": 0.6}  # of the budget, in which a mistake shows

MISTAKES = [  # the stage, the algorithm's switch, and words of the message
    ("H1.reward", "never final", "goes on after a termination"),
    ("H1.reward", "discounted", "own reward seems to be discounted"),
    ("H1.reward", "no reward", "never reaches the value"),
    ("H1.reward", "timid", "has not converged to the reward"),
    ("H1.reward", "integers", "holds floats"),
    ("H1.observation", "one row", "a row of its own"),
    ("H1.discount", "maximum from 0", "may be negative"),
    ("H1.discount", "argmax", "not an `argmax`"),
    ("H1.off_policy", "careful sarsa", "that is SARSA"),
    ("H1.observation", "next state", "values are swapped"),
    ("H1.discount", "own gamma", "Use the argument `gamma`"),
    ("H1.discount", "gamma twice", "applied twice"),
    ("H1.discount", "whole maximum", "not over a whole table"),
    ("H1.discount", "always final", "not passed back"),
    ("H1.discount", "stays", "never learned about"),
    ("H1.chance", "overwrite", "follows the last few episodes"),
    ("H1.truncation", "done", "cut at a time limit"),
    ("H1.truncation", "truncation wins", "both terminated and truncated"),
    ("H1.truncation", "reset frame", "reaches into the next episode"),
    ("H1.action", "all actions", "only the action that was taken"),
    ("H1.action", "greedy", "Explore"),
    ("H1.off_policy", "sarsa", "that is SARSA"),
    ("H2.reward", "moving advantage", "advantage is not detached"),
    ("H2.reward", "scaled", "scaled or clipped"),
    ("H2.observation", "broadcast", "[N, 1] minus [N]"),
    ("H2.discount", "own gamma", "Use the argument `gamma`"),
    ("H2.truncation", "done", "cut at a time limit"),
    ("H2.action", "sign", "sign of its loss"),
    ("H2.action", "no actor", "hardly moved"),
    ("H2.patience", "myopic", "does not wait"),
    ("H3.reward", "never final", "goes on after a termination"),
    ("H3.observation", "broadcast", "[N, 1] minus [N]"),
    ("H3.observation", "last ReLU", "no activation function"),
    ("H3.discount", "never updated", "target network ever updated"),
    ("H3.chance", "moving target", "target seems to get a gradient"),
    ("H3.chance", "alias", "no target network"),
    ("H3.off_policy", "no replay", "no experience replay"),
    ("H3.truncation", "done", "cut at a time limit"),
    ("H3.truncation", "reset frame", "reaches into the next episode"),
    ("H3.off_policy", "mean", "nor a mean"),
]


def case(name, *rest):
    """A case that is left to `make test-course` if it trains a network."""
    marks = [] if name.startswith("H1") else [pytest.mark.course]
    return pytest.param(name, *rest, marks=marks, id="-".join([name, *rest[:1]]))


def wander(make_env, steps=200):
    """Play without learning."""
    env = make_env()
    env.reset(seed=0)
    for _ in range(steps):
        if any(env.step(0)[2:4]):
            env.reset()
    return env


def returning(result):
    def answer(make_env, total_steps, gamma, seed):
        wander(make_env)
        return result

    return answer


def constant(number, value):
    """An answer that plays, and then gives `value` to everything. Its actor prefers action 1."""

    def answer(make_env, total_steps, gamma, seed):
        n_actions = wander(make_env).action_space.n
        return {
            "H1": np.full((16, n_actions), value),
            "H2": (
                lambda frames: 9 * torch.eye(n_actions)[[1] * len(frames)],
                lambda frames: torch.full([len(frames)], value),
            ),
            "H3": lambda frames: torch.full([len(frames), n_actions], value),
        }[{"H4": "H2"}.get(number, number)]

    return answer


@pytest.mark.parametrize("name", STAGES)
def test_the_handouts_blank_gets_a_friendly_message(name):
    with pytest.raises(CheckFailed, match=f"{name} has no answer yet"):
        exec(without_solutions("\n".join(CELLS[name])), {})


@pytest.mark.parametrize("name", [case(name) for name in STAGES if name != "H4.score"])
@pytest.mark.course
def test_another_right_answer_passes(name, capsys):
    share = 1 if name.endswith("score") else 0.5  # with room to spare
    check(name, partial(ALGORITHMS[name[:2]], share=share))
    assert f"{name} is right" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "bug", "words"), [case(*mistake) for mistake in MISTAKES])
def test_a_mistake_is_named(name, bug, words):
    with pytest.raises(CheckFailed, match=re.escape(words)):
        check(name, partial(ALGORITHMS[name[:2]], bug=bug, share=SHARES[name[:2]]))


@pytest.mark.course
def test_the_probe_too_names_a_critics_target_with_a_gradient():
    """With longer returns, few of this probe's targets hold a value, and the mistake fades."""
    one_step = partial(actor_critic, n_steps=1, share=SHARES["H2"])
    stages.chance(ASSIGNMENTS["H2"], one_step)
    with pytest.raises(CheckFailed, match="target seems to get a gradient"):
        stages.chance(ASSIGNMENTS["H2"], partial(one_step, bug="moving target"))


@pytest.mark.course
@pytest.mark.parametrize("decays", [True, False])
def test_lesson_05s_a2c_gets_full_marks(decays, capsys):
    for name in STAGES:
        if name.startswith("H2"):
            check(name, partial(lesson_a2c, decays=decays))
    assert capsys.readouterr().out.count("is right") == 8


@pytest.mark.parametrize("name", [name for name in STAGES if not name.endswith("score")])
def test_no_constant_passes_a_probe(name):
    for value in (0.0, 1.0, 1.5, 1.75, 2.0):
        with pytest.raises(CheckFailed, match=r"in place of|should have a probability"):
            check(name, constant(name[:2], value))


@pytest.mark.parametrize("number", ["H1", "H2", "H3"])
def test_only_a_network_is_reminded_of_its_old_gradients(number):
    with pytest.raises(CheckFailed) as failure:
        check(f"{number}.reward", constant(number, 5.0))
    assert ("zero_grad" in str(failure.value)) == (number != "H1")


def test_a_critic_in_other_units_is_named():
    critic = torch.tensor([0.072, 0.12, 0.2])
    with pytest.raises(CheckFailed, match="too small by the same factor"):
        check("H4.discount", returning((lambda x: x[:, :2], lambda frames: frames @ critic)))


def test_a_policy_that_was_not_learned_there_gets_no_score(capsys):
    def balancer(frames):  # it is a good one in the ordinary CartPole
        return (frames[:, 2:3] + frames[:, 3:4]) * torch.tensor([-1, 1])

    with pytest.raises(CheckFailed, match=r"score is too low.*must reach 100"):
        check("H3.score", returning(balancer))
    assert capsys.readouterr().out.count("Seed") == 3


def test_an_unlucky_run_is_followed_by_another(capsys):
    def answer(make_env, total_steps, gamma, seed):
        wander(make_env)
        return lambda frames: seed * (frames[:, 2:3] + frames[:, 3:4]) * torch.tensor([1, -1])

    check("H3.score", answer)
    assert re.findall(r"Seed (\d)", capsys.readouterr().out) == ["0", "1"]


def test_an_answer_must_play_in_the_environment_that_it_is_given():
    def answer(make_env, total_steps, gamma, seed):
        return tabular(lambda: gym.make("FrozenLake-v1"), 200, gamma, seed)

    with pytest.raises(CheckFailed, match="played hardly any"):
        check("H1.score", answer)


def never_resets(env):
    env.reset()
    while True:
        env.step(0)


def one_seed(env):
    while True:
        env.reset(seed=0)
        env.step(0)


def never_counts(env):
    while True:
        env.reset()
        env.step(0)


@pytest.mark.parametrize(
    ("play", "words"),
    [
        (never_resets, "no episode running"),
        (one_seed, "same seed"),
        (never_counts, "stopped after 7,500 steps, on a budget of 5,000"),
        (lambda env: (env.reset(), env.step(2)), "got the action 2"),
        (lambda env: (env.reset(), env.step(torch.tensor([1]))), "Give one `int`"),
    ],
)
def test_a_misused_environment_says_so(play, words):
    with pytest.raises(CheckFailed, match=words):
        check("H3.reward", lambda make_env, *_: play(make_env()))


class First(Agent):
    def forward(self, state, observation, agent_info):
        return {"action": torch.zeros(len(observation["frame"]), dtype=torch.int64)}, state


@pytest.mark.parametrize("n_workers", [0, pytest.param(1, marks=pytest.mark.course)])
def test_a_batchers_steps_count_too(n_workers):
    def answer(make_env, total_steps, gamma, seed):
        settings = {"n_envs": 4, "n_timesteps": 100, "n_workers": n_workers, "seed": seed}
        with SegmentBatcher(First(), make_env, **settings) as batcher:
            while True:
                batcher.collect()

    with pytest.raises(CheckFailed, match="stopped after 7,500 steps"):
        check("H3.reward", answer)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_students_own_error_or_interrupt_comes_through(error):
    def answer(*_):
        raise error

    with pytest.raises(error):
        check("H1.reward", answer)


@pytest.mark.parametrize(
    ("number", "result", "words"),
    [
        ("H1", None, "returned None"),
        ("H1", (np.zeros((1, 2)), []), "and nothing else"),
        ("H1", np.zeros((2, 1)), "in that order"),
        ("H1", np.full((1, 2), np.nan), "NaN or infinity"),
        ("H2", torch.nn.Linear(1, 2), "`actor, critic`"),
        ("H2", (lambda x: x.repeat(1, 2).softmax(1), abs), "leave out the softmax"),
        ("H2", (lambda x: x.repeat(1, 2), torch.sum), "`critic` returns the shape []"),
        ("H3", np.zeros((1, 2)), "Return the network"),
        ("H3", First(), "is a whole Agent"),
        ("H3", lambda x: [[2, 2]], "returns an object of type list"),
    ],
)
def test_a_result_of_the_wrong_form_is_explained(number, result, words):
    with pytest.raises(CheckFailed, match=re.escape(words)):
        check(f"{number}.reward", returning(result))


@pytest.mark.parametrize("number", ASSIGNMENTS)
def test_the_notebook_states_the_limits_and_the_grader_allows_them(number):
    (path,) = (path for path in lessons() if number_of(path) == number)
    text = " ".join(" ".join(cell.source for cell in read(path).cells).split())
    assignment, task = ASSIGNMENTS[number], ASSIGNMENTS[number].task
    assert f"has {assignment.probe_steps:,} steps, and is stopped after " in text
    assert f"stopped after {assignment.probe_seconds} seconds of CPU time" in text
    assert re.search(
        rf"You get {task.steps:,} steps.* {task.seconds} seconds of CPU time, with "
        rf"\$\\gamma = {task.gamma}\$"
        rf".* plays {task.n_episodes} episodes.* of {task.pass_mark}\.",
        text,
    )
    assert TIME_LIMITS[f"{number}.discount"] > 2 * assignment.probe_seconds
    assert TIME_LIMITS[f"{number}.score"] > 3 * task.seconds
