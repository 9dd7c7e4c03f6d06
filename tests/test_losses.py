import math

import pytest
import torch

import batchers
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
        (lambda x, y: losses.value_loss(x, y, MASK, weight=y**2), 7.25, [-2, 0, 2, 1.5]),
        (lambda x, y: losses.deterministic_policy_loss(x, MASK), -2.5, [-0.25] * 4),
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


@pytest.mark.parametrize("garbage", [0.0, math.nan, math.inf])
@pytest.mark.parametrize(
    ("loss", "value", "gradient"),
    [
        (losses.surrogate_loss, 0, [-0.375, -0.125, 0.375, 0.125]),
        # The clip stops only the steps whose ratio has moved the way that their advantage wants.
        (losses.clipped_policy_loss, 0.15, [0, -0.125, 0.375, 0]),
    ],
)
def test_ratio_losses_by_hand(loss, value, gradient, garbage):
    old, advantage = padded([-1.0] * 4, garbage), padded([1.0, 1, -1, -1], garbage)
    new = padded([math.log(ratio) - 1 for ratio in (1.5, 0.5, 1.5, 0.5)], garbage)
    result = loss(new, old, advantage, MASK)
    result.backward()
    close(result, value)
    close(new.grad, padded([float(g) for g in gradient], 0.0))
    assert old.grad is None and advantage.grad is None


@pytest.mark.parametrize("garbage", [0.0, math.nan, math.inf])
def test_the_gaussian_critics_losses_by_hand(garbage):
    mean, std, y, y_std = (padded([x] * 4, garbage) for x in (2.0, 1.5, 2.8, 0.9))
    close(losses.gaussian_kl_loss(mean, std, mean, std, MASK), 0)
    samples = torch.stack([y - y_std, y + y_std], -1)  # with that mean and standard deviation
    for loss, value in [
        (losses.gaussian_kl_loss(mean, std, y, y_std, MASK), 0.333048),
        (losses.gaussian_nll_loss(mean, std, samples, MASK), math.log(1.5) + 1.45 / 4.5),
    ]:
        close(loss, value)
        gradients = torch.autograd.grad(loss, [mean, std, y, y_std], allow_unused=True)
        close(gradients[0], padded([-0.8 / 2.25 / 4] * 4, 0.0))
        close(gradients[1], padded([(1 / 1.5 - 1.45 / 1.5**3) / 4] * 4, 0.0))
        assert gradients[2:] == (None, None)


@pytest.mark.parametrize("garbage", [0.0, math.nan, math.inf])
@pytest.mark.parametrize(
    ("advantage", "ent_coef", "gradient"),
    [
        ([-1.0, 3], 0, [0.48, -0.48]),  # imitates the second action, weighted by its 0.2
        ([-1.0, 0], 0, [0, 0]),
        ([-1.0, 0], 0.5, [0.08 * math.log(4), -0.08 * math.log(4)]),  # -0.5 times the entropy's
    ],
)
def test_the_distillation_loss_by_hand(advantage, ent_coef, gradient, garbage):
    logits = torch.tensor([0.8, 0.2]).log().requires_grad_()
    arguments = logits.log_softmax(0), torch.tensor(advantage), logits.softmax(0)
    arguments = (torch.where(MASK[..., None], x, garbage) for x in arguments)
    losses.distillation_loss(*arguments, MASK, ent_coef=ent_coef).backward()
    close(logits.grad, gradient)


def test_only_transitions_need_no_mask():
    assert losses.value_loss(torch.tensor([1.0, 3]), torch.zeros(2)) == 5
    with pytest.raises(ValueError, match="there is no mask"):
        losses.value_loss(torch.zeros(2, 3), torch.zeros(2, 3))
    with pytest.raises(ValueError, match=r"target has shape \[2, 1\]"):
        losses.value_loss(torch.zeros(2), torch.zeros(2, 1))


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


def test_huber_is_half_the_square_up_to_1_and_then_a_line():
    value = torch.tensor([0.5, -3.0, 7.0], requires_grad=True)
    mask, weight = torch.tensor([True, True, False]), torch.tensor([4.0, 1.0, 1.0])
    loss = batchers.losses.huber_loss(value, torch.zeros(3), mask, weight=weight)
    loss.backward()
    close(loss, (4 * 0.125 + 2.5) / 2)
    close(value.grad, [1.0, -0.5, 0.0])
