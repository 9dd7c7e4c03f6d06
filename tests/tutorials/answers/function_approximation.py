"""Lesson D."""

import numpy as np

from batchers.tutorials.checks.function_approximation import Step

from ..inputs import coins, inputs, integer, numbers, rate, sizes
from .making import exercise, variants

exercise(
    "D.group_features",
    lambda state, size, n: [float(i * size <= state < (i + 1) * size) for i in range(n)],
    (lambda state, size, n: np.eye(n)[round(state / size)], "round down"),
    (lambda state, size, n: np.eye(n)[state // size - 1], "wrong place"),
    (lambda state, size, n: np.eye(n)[(state - 1) // size], "numbered from 0"),
    (lambda state, size, n: np.zeros(n), "All the features are 0"),
    (lambda state, size, n: state // size, "the group's number"),
)


@inputs("D.group_features")
def _():
    size, n = sizes()
    return integer(0, size * n - 1), size, n


@variants
def stepping(w, x, target, alpha, value=np.dot, along=lambda w, x: x):
    w[:] = w + alpha * (target - value(w, x)) * along(w, x)


def one_by_one(w, x, target, alpha):
    for i in range(len(w)):
        w[i] += alpha * (target - w @ x) * x[i]


exercise(
    "D.gradient_step",
    stepping(),
    (one_by_one, "Compute it once"),
    (lambda w, *given: stepping()(w.copy(), *given), "in place"),
    (stepping(along=lambda w, x: 1), "same amount"),
    (stepping(along=lambda w, x: -x), "moves away"),
    (stepping(along=lambda w, x: w), "Use its feature"),
    (stepping(value=lambda w, x: 0), "fraction of the error"),
    (stepping(value=np.multiply), "The value is its sum"),
    (lambda w, x, target, alpha: stepping()(w, x, target, 1), "step size is missing"),
)


@inputs("D.gradient_step")
def _():
    return *numbers(2, integer(1, 5)).double().numpy(), numbers(1).item(), rate()


@variants
def td(
    w,
    X,
    step,
    alpha,
    gamma,
    ends=lambda step: step.terminated,
    target=lambda r, gamma, later: r + gamma * later,
    along=lambda x, next_x, gamma: x,
):
    x, next_x = X[step.state], X[step.next_state] * (not ends(step))
    w -= alpha * (w @ x - target(step.reward, gamma, w @ next_x)) * along(x, next_x, gamma)


exercise(
    "D.semi_gradient_td",
    td(),
    (lambda w, X, s, alpha, gamma: one_by_one(w, X[0], s.reward + gamma * X[1] @ w, alpha), "once"),
    (
        lambda w, X, s, alpha, gamma: stepping()(w, X[0], s.reward + gamma * w[1], alpha),
        "no single",
    ),
    (td(target=lambda r, gamma, later: r + later), "discount is missing"),
    (td(target=lambda r, gamma, later: r), "reward alone"),
    (td(target=lambda r, gamma, later: gamma * (r + later)), "discounted too"),
    (td(along=lambda x, next_x, gamma: 1), "same amount"),
    (td(along=lambda x, next_x, gamma: next_x), "next state's features"),
    (td(along=lambda x, next_x, gamma: x - gamma * next_x), "full gradient"),
    (td(along=lambda x, next_x, gamma: -x), "moves away"),
    (td(ends=lambda step: False), "goes on after a termination"),
    (td(ends=lambda step: step.terminated or step.truncated), "cut at a time limit"),
)


@inputs("D.semi_gradient_td")
def _():
    n, d = sizes()
    step = Step(integer(0, n - 1), numbers(1).item(), integer(0, n - 1), *coins(2).tolist())
    return numbers(d).double().numpy(), numbers(n, d).double().numpy(), step, rate(), rate()
