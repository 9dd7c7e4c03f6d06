"""Weeks 5 to 8: REINFORCE, actor-critics, recurrent policies, GAE and PPO."""

from math import exp, log, pi
from statistics import fmean

from .pool import (
    DISCOUNT,
    Numbers,
    Part,
    Text,
    discounted,
    distinct,
    integer,
    one_of,
    problem,
    show,
    term,
)

PROBABILITY = one_of(0.2, 0.25, 0.4, 0.6, 0.75, 0.8)
_TWO_ACTIONS = (
    r"A policy takes action 1 with the probability $p = 1 / (1 + e^{-\theta})$, so that "
    r"$dp / d\theta = p \, (1 - p)$, and otherwise action 0. An episode has one step. "
)


@problem(5, "The policy gradient", p=PROBABILITY, rewards=distinct(2, 1, 9))
def policy_gradient(p: float, rewards: Numbers) -> Text:
    zero, one = rewards
    return _TWO_ACTIONS + f"Action 0 pays {zero}, action 1 pays {one}, and $p = {p}$.", [
        Part(
            r"Give the expected return $J$, and its derivative with respect to $\theta$.",
            rf"$J = (1 - p) \cdot {zero} + p \cdot {one}$, whose derivative is $p \, (1 - p) \, "
            rf"({one} - {zero})$.",
            [(1 - p) * zero + p * one, p * (1 - p) * (one - zero)],
        ),
        Part(
            r"Give the derivative of $\log \pi(a)$ with respect to $\theta$, for action 0 and for "
            r"action 1.",
            "Divide the derivative of each probability by that probability, which gives $-p$ and "
            "$1 - p$.",
            [-p, 1 - p],
        ),
        Part(
            "Give REINFORCE's estimate of the derivative from one episode, for each action, and "
            "then the mean of that estimate.",
            "Multiply by each action's reward. Weight by the probabilities, and the exact "
            "derivative returns.",
            [-p * zero, (1 - p) * one, p * (1 - p) * (one - zero)],
        ),
    ]


@problem(
    5,
    "What a baseline removes",
    p=one_of(0.3, 0.4, 0.6, 0.7),
    low=integer(8, 15),
    gap=integer(1, 4),
)
def baseline(p: float, low: float, gap: float) -> Text:
    def estimates(b: float) -> list[float]:
        return [-p * (low - b), (1 - p) * (low + gap - b)]

    def variance(b: float) -> float:
        zero, one = estimates(b)
        return p * (1 - p) * (one - zero) ** 2

    value = low + p * gap
    return (
        _TWO_ACTIONS
        + f"Action 0 pays {low}, action 1 pays {low + gap}, and $p = {p}$. REINFORCE's "
        "estimate with a baseline $b$ is $-p \\, (r - b)$ for action 0, and $(1 - p) \\, (r - b)$ "
        "for action 1."
    ), [
        Part(
            "Give the estimate's mean and variance for $b = 0$.",
            f"The estimates are {show(estimates(0))}, with the probabilities {show([1 - p, p])}.",
            [p * (1 - p) * gap, variance(0)],
        ),
        Part(
            "Give its mean and variance if $b$ is the expected reward.",
            f"With $b = {show(value)}$, the estimates are {show(estimates(value))}.",
            [p * (1 - p) * gap, variance(value)],
        ),
        Part(
            "For which $b$ is the variance 0?",
            "Set the two estimates equal, and solve for $b$.",
            low + (1 - p) * gap,
        ),
    ]


@problem(
    5,
    "The reward-to-go",
    rewards=distinct(3, 0, 8),
    tenths=distinct(3, 1, 9),
    gamma=DISCOUNT,
    b=integer(3, 8),
)
def reward_to_go(rewards: Numbers, tenths: Numbers, gamma: float, b: float) -> Text:
    returns, probabilities = discounted(rewards, gamma), [x / 10 for x in tenths]
    return (
        f"An episode has three steps, which pay {show(rewards)}. The policy gave its three actions "
        rf"the probabilities {show(probabilities)}. The discount is $\gamma = {gamma}$."
    ), [
        Part(
            "Give each step's discounted reward-to-go $G_t$.",
            rf"Work backwards, with $G_t = r_t + {gamma} \, G_{{t+1}}$.",
            returns,
        ),
        Part(
            r"Give the loss $-\text{mean}(G_t \log \pi(a_t \mid s_t))$.",
            f"The log-probabilities are {show([log(p) for p in probabilities])}.",
            -fmean(g * log(p) for g, p in zip(returns, probabilities, strict=True)),
        ),
        Part(
            f"With a baseline of {b}, how many of the three terms make their action more likely?",
            f"Count the steps whose $G_t$ exceeds {b}.",
            sum(g > b + 1e-9 for g in returns),
        ),
    ]


@problem(6, "Bootstrapping", rewards=distinct(3, -2, 6), values=distinct(4, 2, 20), gamma=DISCOUNT)
def bootstrapping(rewards: Numbers, values: Numbers, gamma: float) -> Text:
    target = discounted(rewards, gamma, values[3])[0]
    return (
        f"Three steps lead from $s_0$ to $s_3$, and pay {show(rewards)}. The episode goes on. The "
        rf"critic's values of $s_0$ to $s_3$ are {show(values)}, and $\gamma = {gamma}$."
    ), [
        Part(
            "Give the one-step and the three-step target for $s_0$.",
            r"They are $r_0 + \gamma V(s_1)$, and $r_0 + \gamma r_1 + \gamma^2 r_2 + \gamma^3 "
            r"V(s_3)$.",
            [rewards[0] + gamma * values[1], target],
        ),
        Part(
            "Give the first action's advantage by the three-step target.",
            f"Subtract $V(s_0) = {values[0]}$.",
            target - values[0],
        ),
        Part(
            "Suppose that all the critic's values are 10 too high. By how much is each of the two "
            "targets too high?",
            r"The error is discounted with the value, by $\gamma$ and by $\gamma^3$.",
            [10 * gamma, 10 * gamma**3],
        ),
    ]


@problem(
    6,
    "An episode ends inside a segment",
    rewards=distinct(4, 0, 6),
    values=distinct(4, 5, 20),
    gamma=DISCOUNT,
)
def episode_end(rewards: Numbers, values: Numbers, gamma: float) -> Text:
    return (
        f"A segment's steps 0 to 3 pay {show(rewards)}. The critic's values of their next states "
        f"are {show(values)}. An episode ends with step 1, and a new one begins with step 2. The "
        rf"discount is $\gamma = {gamma}$. A target uses as many real rewards as it can."
    ), [
        Part(
            "Give the targets of steps 2 and 3.",
            f"Bootstrap from {values[3]} at the segment's end, and work backwards.",
            discounted(rewards[2:], gamma, values[3]),
        ),
        Part(
            "Give the targets of steps 0 and 1, if step 1 terminates.",
            "Nothing follows the reward of step 1.",
            discounted(rewards[:2], gamma),
        ),
        Part(
            "Give them again, if step 1 is truncated instead.",
            f"Bootstrap from the final frame's value of {values[1]}, and use nothing of the new "
            f"episode.",
            discounted(rewards[:2], gamma, values[1]),
        ),
    ]


@problem(
    6,
    "A time limit taken for death",
    reward=integer(1, 6),
    limit=one_of(4, 5, 10, 20),
    gamma=one_of(0.8, 0.9, 0.95),
)
def time_limit(reward: float, limit: int, gamma: float) -> Text:
    wrong = reward / (1 - gamma * (1 - 1 / limit))
    return (
        f"A task has one state, pays {reward} at every step, and never terminates. Episodes are "
        rf"truncated after {limit} steps. A critic learns from one-step targets with $\gamma = "
        rf"{gamma}$, and cannot see the time."
    ), [
        Part(
            "What value does it learn if it bootstraps at a truncation?",
            rf"Solve $V = {reward} + {gamma} \, V$.",
            reward / (1 - gamma),
        ),
        Part(
            "What value does it learn if it treats a truncation as a termination?",
            rf"One target in {limit} lacks the bootstrap, so solve $V = {reward} + {gamma} \cdot "
            rf"{show(1 - 1 / limit)} \, V$.",
            wrong,
        ),
        Part(
            "Which discount would give a correct critic that same value?",
            "Compare the two equations.",
            gamma * (1 - 1 / limit),
        ),
    ]


@problem(
    7,
    "Generalised advantage estimation",
    rewards=distinct(3, 0, 5),
    values=distinct(4, 1, 10),
    gamma=DISCOUNT,
    lam=one_of(0.25, 0.5, 0.8),
)
def gae(rewards: Numbers, values: Numbers, gamma: float, lam: float) -> Text:
    errors = [rewards[t] + gamma * values[t + 1] - values[t] for t in range(3)]
    return (
        f"A segment's three steps lead from $s_0$ to $s_3$, and pay {show(rewards)}. No episode "
        rf"ends. The critic's values of $s_0$ to $s_3$ are {show(values)}, and $\gamma = {gamma}$."
    ), [
        Part(
            "Give the three TD errors.", r"$\delta_t = r_t + \gamma V(s_{t+1}) - V(s_t)$.", errors
        ),
        Part(
            rf"Give the three advantages by GAE, with $\lambda = {lam}$.",
            rf"Work backwards, with $A_t = \delta_t + {show(gamma * lam)} \, A_{{t+1}}$.",
            discounted(errors, gamma * lam),
        ),
        Part(
            r"Give $A_0$ for $\lambda = 0$, and for $\lambda = 1$.",
            r"The first is $\delta_0$. The second is the three-step target minus $V(s_0)$.",
            [errors[0], discounted(rewards, gamma, values[3])[0] - values[0]],
        ),
    ]


@problem(7, "What memory is worth", p=PROBABILITY, win=integer(4, 12), loss=integer(1, 6))
def memory(p: float, win: float, loss: float) -> Text:
    left, right = p * win - (1 - p) * loss, (1 - p) * win - p * loss
    return (
        f"A sign at the start of a corridor points left with probability {p}, and otherwise right. "
        f"At the far end, where the sign is out of sight, turning as it pointed pays {win}, and "
        f"turning the other way pays {-loss}. There is no discount, and the agent cannot turn back."
    ), [
        Part(
            "Give the expected return of always turning left, and of always turning right.",
            rf"For left, take ${p} \cdot {win} - {show(1 - p)} \cdot {loss}$. For right, swap the "
            rf"probabilities.",
            [left, right],
        ),
        Part(
            "What is the highest expected return of a policy that sees only the present frame? It "
            "may be random.",
            "A random policy earns a weighted mean of those two returns, so it cannot beat the "
            "better one.",
            max(left, right),
        ),
        Part(
            "How much more can a recurrent policy earn?",
            f"It can remember the sign, and always earns {win}.",
            win - max(left, right),
        ),
    ]


@problem(
    7,
    "Backpropagation through time",
    weight=one_of(0.5, 0.8, 2),
    start=integer(1, 6),
    frames=distinct(4, 1, 8),
)
def through_time(weight: float, start: float, frames: Numbers) -> Text:
    first = weight * start + frames[0]
    return (
        rf"A recurrent cell computes $h_t = w \, h_{{t-1}} + o_t$, with $w = {weight}$. A segment "
        f"has the observations {show(frames)} at its steps 0 to 3. The hidden state that was "
        f"stored before step 0 is {start}, and is a constant. A new episode starts at step 2, so "
        "the cell gets 0 there in place of $h_1$."
    ), [
        Part(
            "Give $h_0$ to $h_3$.",
            f"Start from {start}, and start again from 0 before step 2.",
            [first, weight * first + frames[1], frames[2], weight * frames[2] + frames[3]],
        ),
        Part(
            "Give the derivative of $h_1$ with respect to $w$.",
            rf"The weight is used twice: $h_1 = {start} \, w^2 + {frames[0]} \, w + {frames[1]}$.",
            2 * start * weight + frames[0],
        ),
        Part(
            "Give the derivative of $h_3$ with respect to $o_0$, and what it would be without the "
            "reset.",
            "The reset cuts the path. Without it, each of three steps multiplies by $w$.",
            [0, weight**3],
        ),
    ]


@problem(8, "Importance sampling", tenths=distinct(2, 2, 8), gap=one_of(5, 10, 20))
def importance_sampling(tenths: Numbers, gap: float) -> Text:
    old, new = (x / 10 for x in tenths)
    advantages = [-old * gap, (1 - old) * gap]
    return (
        f"The old policy took action 1 with probability {old}, and otherwise action 0. The new one "
        f"takes action 1 with probability {new}. The advantages of actions 0 and 1 are "
        f"{show(advantages)}."
    ), [
        Part(
            "Give the probability ratio of each action.",
            "Divide the new probability by the old one.",
            [(1 - new) / (1 - old), new / old],
        ),
        Part(
            "Give the expected surrogate objective, over actions of the old policy.",
            "Weight each ratio times advantage by the old probability. That equals the new "
            "policy's mean advantage.",
            (1 - new) * advantages[0] + new * advantages[1],
        ),
        Part(
            r"Give $\text{KL}(\pi_\text{old} \,\|\, \pi)$.",
            "Take the old policy's mean of minus the logarithm of the ratio.",
            old * log(old / new) + (1 - old) * log((1 - old) / (1 - new)),
        ),
    ]


@problem(
    8,
    "PPO's clip",
    high=one_of(1.4, 1.5, 2),
    low=one_of(0.4, 0.5, 0.6),
    sizes=distinct(4, 1, 8),
    epsilon=one_of(0.1, 0.2, 0.3),
)
def clip(high: float, low: float, sizes: Numbers, epsilon: float) -> Text:
    ratios, advantages = [high, high, low, low], [sizes[0], -sizes[1], sizes[2], -sizes[3]]
    limited = [1 + epsilon] * 2 + [1 - epsilon] * 2
    gains = [min(r * a, c * a) for r, c, a in zip(ratios, limited, advantages, strict=True)]
    return (
        f"Four steps have the probability ratios {show(ratios)}, and the advantages "
        f"{show(advantages)}. "
        rf"The clip range is $\varepsilon = {epsilon}$."
    ), [
        Part(
            "Give each step's clipped objective.",
            f"The clipped ratios are {show(limited)}. Take the smaller of the clipped and the "
            f"unclipped product.",
            gains,
        ),
        Part(
            "Give PPO's policy loss.",
            "The loss is minus the mean of the objectives.",
            -fmean(gains),
        ),
        Part(
            "Give the derivative of each step's objective with respect to its ratio.",
            "It is 0 where the clipped term is the smaller one, and otherwise it is the advantage.",
            [0, advantages[1], advantages[2], 0],
        ),
    ]


@problem(
    8, "A Gaussian policy", means=distinct(2, -1, 2), std=one_of(1, 2, 4), action=one_of(-2, 0.5, 3)
)
def gaussian(means: Numbers, std: float, action: float) -> Text:
    old, new = (-((action - mean) ** 2) / (2 * std**2) for mean in means)
    return (
        f"A Gaussian policy with the mean {means[0]} and the standard deviation {std} has drawn "
        f"the action {action}. An update then moves the mean to {means[1]}."
    ), [
        Part(
            "Give the action's log-density under the old policy.",
            rf"Take $-({action} - {term(means[0])})^2 / (2 \cdot {std}^2) - \log {std} - \frac12 "
            rf"\log 2\pi$.",
            old - log(std) - log(2 * pi) / 2,
        ),
        Part(
            "Give its probability ratio.",
            f"Only the squared terms differ, so the ratio is the exponential of {show(new - old)}.",
            exp(new - old),
        ),
        Part(
            "Give the KL divergence between the two policies.",
            r"With equal standard deviations it is $(\mu_\text{old} - \mu)^2 / (2 \sigma^2)$.",
            (means[0] - means[1]) ** 2 / (2 * std**2),
        ),
    ]
