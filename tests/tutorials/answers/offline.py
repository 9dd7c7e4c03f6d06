"""Lesson 18."""

import torch

from ..inputs import inputs, integer, numbers, rate
from .making import exercise, variants


@variants
def expectile(
    value,
    target,
    tau,
    weight=lambda u, tau: (tau - (u < 0).float()).abs(),
    size=torch.square,
    average=torch.mean,
    fixed=torch.detach,
):
    u = fixed(target) - value
    return average(weight(u, tau) * size(u))


exercise(
    "18.expectile_loss",
    expectile(),
    (lambda value, target, tau: expectile()(value, target, 1 - tau), "weights are swapped"),
    (expectile(average=torch.sum), "is a sum"),
    (expectile(size=torch.abs), "a quantile"),
    (expectile(weight=lambda u, tau: 1), "plain squared error"),
    (expectile(weight=lambda u, tau: tau), "Every error has the weight tau"),
    (expectile(weight=lambda u, tau: (tau - (u < 0).float()) ** 2), "squared too"),
    (expectile(fixed=torch.clone), "reaches `target`"),
)


@inputs("18.expectile_loss")
def _():
    n = integer(1, 6)
    return numbers(n, learned=True), numbers(n, learned=True), integer(10, 19) / 20


@variants
def cloning(
    log_prob,
    advantage,
    beta,
    max_weight,
    grow=torch.exp,
    cap=torch.minimum,
    average=torch.mean,
    fixed=torch.detach,
):
    return average(-log_prob * cap(grow(beta * fixed(advantage)), torch.tensor(max_weight)))


exercise(
    "18.weighted_cloning_loss",
    cloning(),
    (cloning(average=lambda terms: -terms.mean()), "sign is flipped"),
    (cloning(average=torch.sum), "is a sum"),
    (cloning(cap=lambda weight, limit: weight), "not capped"),
    (cloning(cap=torch.maximum), "lower limit"),
    (cloning(grow=torch.ones_like), "plain behaviour cloning"),
    (cloning(grow=torch.clone), "exponential is missing"),
    (lambda log_prob, a, beta, limit: cloning()(log_prob, a, 1, limit), "`beta` is missing"),
    (cloning(fixed=torch.clone), "reaches `advantage`"),
)


@inputs("18.weighted_cloning_loss")
def _():
    n = integer(1, 6)
    return numbers(n, learned=True), numbers(n, learned=True), 3 * rate(), 1 + 5 * rate()
