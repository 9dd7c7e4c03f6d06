import math

import pytest
import torch

from batchers import losses
from tests.helpers import close

MASK = torch.tensor([[True, False, False], [True, True, True]])


def padded(values, garbage):
    tensor = torch.full((2, 3), garbage)
    tensor[MASK] = torch.tensor(values)
    return tensor.requires_grad_()


@pytest.mark.parametrize("garbage", [0.0, math.nan, math.inf])
@pytest.mark.parametrize(
    ("loss", "value", "gradient"),
    [
        (lambda x, y: losses.masked_mean(x, MASK), 2.5, [0.25] * 4),
        (lambda x, y: losses.entropy_loss(x, MASK), -2.5, [-0.25] * 4),
        (lambda x, y: losses.policy_gradient_loss(x, y, MASK), -0.75, [-0.5, 0, 0.25, -0.25]),
        (lambda x, y: losses.value_loss(x, y, MASK), 7.5, [-0.5, 1, 2, 1.5]),
    ],
)
def test_values_and_gradients_by_hand_whatever_the_padding(loss, value, gradient, garbage):
    x, y = padded([1.0, 2, 3, 4], garbage), padded([2.0, 0, -1, 1], garbage)
    result = loss(x, y)
    result.backward()
    close(result, value)
    close(x.grad, padded([float(g) for g in gradient], 0.0))
    assert y.grad is None


@pytest.mark.parametrize("garbage", [0.0, math.nan, math.inf])
def test_normalisation_ignores_the_padding(garbage):
    close(losses.masked_normalize(padded([1.0, 1, 5, 5], garbage), MASK), [[-1, 0, 0], [-1, 1, 1]])


def test_one_step_or_none_stays_finite():
    x = torch.tensor([[3.0, math.nan]], requires_grad=True)
    normalised = losses.masked_normalize(x, torch.tensor([[True, False]]))
    normalised.sum().backward()
    assert normalised.tolist() == [[0, 0]] and x.grad.isfinite().all()
    assert losses.masked_mean(x, torch.zeros(1, 2, dtype=torch.bool)) == 0


def test_the_expected_gradient_favours_the_better_but_rarer_arm():
    logits = torch.tensor([0.8, 0.2]).log().requires_grad_()
    arms = torch.tensor([[0, 0, 0, 0, 1]])
    losses.policy_gradient_loss(logits.log_softmax(0)[arms], arms + 1.0, arms >= 0).backward()
    close(logits.grad, [0.16, -0.16])


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match=r"target has shape \[2, 3, 1\]"):
        losses.value_loss(torch.zeros(2, 3), torch.zeros(2, 3, 1), MASK)
    with pytest.raises(TypeError, match="not bool"):
        losses.masked_mean(MASK, torch.zeros(2, 3))
