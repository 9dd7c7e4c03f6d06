"""The exercises F: find the bug. A fixed program is checked by the gradients of its loss."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from batchers import DictTensor

from .assertions import (
    BOOTSTRAP_AFTER_TERMINATION,
    TRUNCATION_AS_TERMINATION,
    Answer,
    CheckFailed,
    flags,
    floats,
    matches,
)

# What each suspect would do to the curves, so that a wrong diagnosis can be ruled out.
SYMPTOMS = {
    "sign": "the critic would be right, and the actor would run towards the worse action",
    "broadcast": "all four states would get nearly the same value",
    "late reward": "the bonus would be credited to `poor`, whose value would be well above 0",
    "time limit": "`rich` would be far too low, while `poor` would be exactly right",
    "no discount": "the value of `rich` would grow without limit",
    "target gradient": "`poor` and `rich` would be pulled towards each other, and still differ",
    "stale log-probabilities": "the critic would be right, but the policy would soon stall",
    "no clip": "the policy would move too fast, and the critic would be right",
}

_VALUES, _ACTION_1 = [1, 2, 4], [3 / 4, 1 / 2, 1 / 5]  # of the three states
# The four steps go on, are truncated, terminate, and do both. With gamma = 0.5, their targets are
# 2, 1, 1.5 and 5, and their advantages are 1, -1, -2.5 and 4.
_STEPS = {
    "frame": torch.eye(3)[[0, 1, 2, 0]],
    "action": torch.tensor([0, 1, 1, 1]),
    "reward": floats([0, 7, -3, 2]),
    "_reward": floats([1, -1, 1.5, 5]),
    "_frame": torch.eye(3)[[1, 2, 0, 2]],
    "_terminated": flags([0, 0, 1, 1]),
    "_truncated": flags([0, 1, 0, 1]),
    "_done": flags([0, 1, 1, 1]),
}
_CRITIC_GRADIENT, _ACTOR_GRADIENT = [-2.5, 0.5, 1.25], [-1 / 16, 1 / 8, 1 / 2]
_CRITIC_MISTAKES = [
    ([-2.5, 1.5, 1.25], TRUNCATION_AS_TERMINATION),
    ([-3.5, 0.5, 1], BOOTSTRAP_AFTER_TERMINATION),
    ([-2.5, 1.5, 1], "The two flags are swapped. Only a termination drops the bootstrap."),
    ([-3.5, 0.5, 1.25], "A step that is both terminated and truncated counts as terminated."),
    (
        [-1.375, -0.1875, 0.8125],
        "Every value is compared with every target. The critic returns [N, 1], and [N] minus "
        "[N, 1] is [N, N].",
    ),
    ([-2.5, 0.75, 1], "A gradient reaches the next state's value. Detach the target."),
    ([0, 0, 0], "No gradient reaches the critic. Detach its target, but not its value."),
]


def diagnosis(bug: str, answer: Answer) -> None:
    name = answer()
    name = name.strip().lower() if isinstance(name, str) else repr(name)
    if name not in SYMPTOMS:
        raise CheckFailed(f"{name} is not a suspect. Return one of {list(SYMPTOMS)}.")
    if name != bug:
        raise CheckFailed(f"With that bug, {SYMPTOMS[name]}. Compare that with the curves.")


def fixed_actor_critic(answer: Answer) -> None:
    agent, loss = _program(answer, gamma=0.5)
    actor, critic = _gradients(agent, loss, _batch(agent, _ACTION_1))
    _expect_critic(critic, _CRITIC_GRADIENT)
    _expect_actor(actor, _ACTOR_GRADIENT)
    _expect_other_discount(answer)


def fixed_ppo(answer: Answer) -> None:
    # The actor has changed since the program began, and has then played this batch.
    agent, loss = _program(answer, gamma=0.5)
    actor, critic = _gradients(agent, loss, _batch(agent, _ACTION_1))
    _expect_critic(critic, _CRITIC_GRADIENT)
    if matches(actor, [3 / 32, 1 / 8, 0]):
        raise CheckFailed(
            "The ratio still compares with the very first policy. It must compare with the policy "
            "that played this batch, so that it is 1 in the first epoch."
        )
    _expect_actor(actor, _ACTOR_GRADIENT)

    # In this batch's second epoch the ratios are 0.5, 0.625, 2 and 1.5. Two of them are clipped.
    steps = _batch(agent, [0.5, 0.8, 0.1])
    _gradients(agent, loss, steps)
    _set_policy(agent, _ACTION_1)
    actor, _ = _gradients(agent, loss, steps)
    if matches(actor, _ACTOR_GRADIENT):
        raise CheckFailed(
            "The old log-probabilities now follow the actor from epoch to epoch, so the ratio is "
            "always 1, and the clip never acts. The batch knows which policy played it."
        )
    if not matches(actor, [3 / 32, 0, 1]):
        raise CheckFailed(
            "The first epoch is right, but a later one is not. Leave the clip as it was."
        )
    _expect_other_discount(answer)


def _program(answer: Answer, gamma: float) -> tuple[Any, Any]:
    """An agent with a uniform policy and the `_VALUES`, and the answer's loss function for it."""
    agent = SimpleNamespace(actor=nn.Linear(3, 2, bias=False), critic=nn.Linear(3, 1, bias=False))
    agent.critic.weight.data = floats([_VALUES])
    _set_policy(agent, [0.5] * 3)
    loss = answer(agent, gamma)
    if not callable(loss):
        raise CheckFailed("A program must return its loss function. End it with `return loss`.")
    return agent, loss


def _set_policy(agent: Any, action_1: list[float]) -> None:
    agent.actor.weight.data = torch.stack([torch.zeros(3), floats(action_1).logit()])


def _batch(agent: Any, action_1: list[float]) -> DictTensor:
    """Give the actor these probabilities of action 1, and return steps that it has played."""
    _set_policy(agent, action_1)
    return DictTensor(_STEPS | {"logits": agent.actor(_STEPS["frame"]).detach()}).clone()


def _gradients(agent: Any, loss_of: Any, steps: DictTensor) -> tuple[Tensor, Tensor]:
    """For each state, the loss's gradient for the logit of action 1, and for the value."""
    loss = loss_of(steps)
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise CheckFailed("The loss function must return one number, as a tensor with a gradient.")
    weights = agent.actor.weight, agent.critic.weight
    actor, critic = torch.autograd.grad(loss, weights, materialize_grads=True)
    return actor[1], critic[0]


def _expect_critic(gradient: Tensor, right: list[float]) -> None:
    if not matches(gradient, right):
        other = (
            "The critic's gradient is not that of its mean squared error. See that the target is "
            "r + gamma V(s'), and that the advantage in the actor's loss is detached."
        )
        raise CheckFailed(next((m for g, m in _CRITIC_MISTAKES if matches(gradient, g)), other))


def _expect_actor(gradient: Tensor, right: list[float]) -> None:
    if matches(-gradient, right):
        raise CheckFailed("The critic is right, but the actor's loss has the wrong sign.")
    if not matches(gradient, right):
        raise CheckFailed(
            "The critic is right, but the actor's gradient is not. Each action's log-probability "
            "must be weighted by its own advantage, and both must have the shape [N]."
        )


def _expect_other_discount(answer: Answer) -> None:
    agent, loss = _program(answer, gamma=0.25)  # the advantages are 0.5, -2, -2.5 and 4
    if not matches(_gradients(agent, loss, _batch(agent, _ACTION_1))[1], [-2.25, 1, 1.25]):
        raise CheckFailed("The discount is a fixed number. Use the argument `gamma`.")


_BUGS = "time limit", "broadcast", "stale log-probabilities", "target gradient"
CHECKS = {
    name: check
    for number, bug in enumerate(_BUGS, 1)
    for name, check in [
        (f"F.diagnosis_{number}", partial(diagnosis, bug)),
        (f"F.fixed_{number}", fixed_ppo if bug.startswith("stale") else fixed_actor_critic),
    ]
}
