"""The mistakes that learn all the same are named from their gradients, in answers of any style."""

import re
from functools import partial

import pytest
import torch

from batchers.tutorials import CheckFailed, check
from batchers.tutorials.checks.assignments import ASSIGNMENTS, gradients

from .answers.algorithms import by_episode, dqn, ppo
from .answers.lesson_a2c import lesson_a2c

STYLES = {
    "lesson 05": lesson_a2c,
    "normalised": partial(lesson_a2c, normalizes=True),
    "long segments": partial(lesson_a2c, n_envs=1, n_timesteps=400),
    "ppo": ppo,
    "by episode": lambda make_env, steps, *rest, **bug: by_episode(make_env, 300, *rest, **bug),
}
MISTAKES = {  # the stage, and words of the message
    "probability": ("action", "where its logarithm belongs"),
    "no bootstrap": ("discount", "last step of a segment does not bootstrap"),
    "moving target": ("chance", "target is not detached"),
    "no baseline": ("action", "has no baseline"),
    "last frame": ("discount", "from the frame that follows it"),
    "no zero_grad": ("discount", "Call `zero_grad()`"),
    "logit": ("action", "A logit is no log-probability"),
    "wrong axis": ("action", "over the actions, the last axis"),
    "softmax twice": ("action", "softmax is taken twice"),
    "entropy sign": ("action", "entropy bonus is flipped"),
    "moving advantage": ("action", "advantage is not detached"),
}
USUAL = list(MISTAKES)[:4]
CASES = [
    *(pytest.param("lesson 05", bug) for bug in USUAL),
    *(
        pytest.param(style, bug, marks=pytest.mark.course)
        for style, bugs in [
            ("lesson 05", list(MISTAKES)[4:]),
            ("normalised", ["probability", "no baseline"]),
            ("long segments", ["no bootstrap"]),
            ("ppo", ["no bootstrap", "no baseline"]),
            ("by episode", USUAL),
        ]
        for bug in bugs
    ),
]


@pytest.mark.parametrize(("style", "bug"), CASES)
def test_a_mistake_is_named(style, bug):
    stage, words = MISTAKES[bug]
    with pytest.raises(CheckFailed, match=re.escape(words)):
        check(f"H2.{stage}", partial(STYLES[style], bug=bug))


@pytest.mark.course
@pytest.mark.parametrize("style", list(STYLES)[1:])
@pytest.mark.parametrize(
    "test", [gradients.segment_end, gradients.critic_target, gradients.actor_loss]
)
def test_no_mistake_is_found_in_a_right_answer(style, test):
    test(ASSIGNMENTS["H2"], STYLES[style])  # a finding raises


@pytest.mark.course
def test_a_dqn_that_keeps_its_gradients_is_named():
    with pytest.raises(CheckFailed, match="zero_grad"):
        gradients.target_network(ASSIGNMENTS["H3"], partial(dqn, bug="no zero_grad", share=0.2))


def test_optimizers_work_again_after_an_answer_has_failed():
    with pytest.raises(ZeroDivisionError):
        check("H2.action", lambda *_: 1 / 0)
    weight = torch.ones(1, requires_grad=True)
    weight.backward()
    torch.optim.SGD([weight], lr=0.25).step()
    assert weight.item() == 0.75
