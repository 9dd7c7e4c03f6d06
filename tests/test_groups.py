"""GRPO's advantages and its KL penalty."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from batchers import compile_update
from batchers.losses import kl_penalty
from batchers.returns import group_advantages
from tests.helpers import close

LABELS = [7, -1, 7, 7, -1, 2**40]


@pytest.mark.parametrize(
    "group", [LABELS, torch.tensor(LABELS), np.array(LABELS), [f"prompt {x}" for x in LABELS]]
)
def test_advantages_by_hand(group):
    """The groups are 1, 3, 5 with a standard deviation of 2; 0, 2 with √2; and a single 9."""
    returns = torch.tensor([1, 0, 3, 5, 2, 9])
    close(group_advantages(returns, group, normalize=False), torch.tensor([-2.0, -1, 0, 2, 1, 0]))
    close(group_advantages(returns, group), torch.tensor([-1, -(0.5**0.5), 0, 1, 0.5**0.5, 0]))


@given(st.floats(-1e6, 1e6), st.integers(1, 20))
def test_equal_returns_give_exactly_zero(value, n):
    assert not group_advantages(torch.full((n,), value), [0] * n).any()


def test_advantages_have_no_gradient_and_ignore_other_groups():
    returns = torch.tensor([0.0, 1.0, torch.nan, 1.0], requires_grad=True)
    advantage = group_advantages(returns, [0, 0, 1, 1])
    assert not advantage.requires_grad
    close(advantage[:2], torch.tensor([-1, 1]) * 0.5**0.5)


@pytest.mark.parametrize(
    ("shape", "group"), [((2, 3), [0, 1]), ((2,), [0]), ((2,), torch.ones(2, 1))]
)
def test_other_shapes_are_refused(shape, group):
    with pytest.raises(ValueError, match=r"Give both as \[B\]"):
        group_advantages(torch.zeros(shape), group)


def test_the_kl_penalty_by_hand():
    """x is log 2 and -log 2, and the derivative by log π is 1 - exp(x)."""
    log_prob = torch.tensor([[0.25, 0.5, torch.nan]]).log().requires_grad_()
    reference = torch.tensor([[0.5, 0.25, torch.nan]]).log().requires_grad_()
    penalty = kl_penalty(log_prob, reference, torch.tensor([[True, True, False]]))
    penalty.backward()
    close(penalty, torch.tensor(((1 - math.log(2)) + (math.log(2) - 0.5)) / 2))
    close(log_prob.grad, torch.tensor([[-0.5, 0.25, 0]]))
    assert reference.grad is None


def test_the_kl_penalty_is_the_kl_on_average():
    actions = torch.tensor([0, 0, 0, 1])  # in the proportions of the policy
    policy, reference = torch.tensor([0.75, 0.25]), torch.tensor([0.1, 0.9])
    expected = 0.75 * math.log(7.5) + 0.25 * math.log(0.25 / 0.9)
    close(kl_penalty(policy.log()[actions], reference.log()[actions]), torch.tensor(expected))


@pytest.mark.compiled
def test_both_compile():
    weight = torch.randn(6, requires_grad=True)

    def learn(returns, group):
        weight.grad, advantage = None, group_advantages(returns, group)
        (kl_penalty(weight, returns) + (advantage * weight).sum()).backward()
        return advantage, weight.grad

    compiled = compile_update(learn)
    for _ in range(5):
        arguments = torch.randn(6), torch.randint(3, (6,))
        torch.testing.assert_close(compiled(*arguments), learn(*arguments))
