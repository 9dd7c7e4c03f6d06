"""Lesson 12."""

import math

import torch
from torch.distributions import Normal

from .making import exercise, variants


def lowest(q):
    return q.sort(-1).values[:, 0]


def shared_mistakes(maker):
    return [
        (maker(pick=lambda q: q.amax(-1)), "highest critic"),
        (maker(pick=lambda q: q.mean(-1)), "averages the critics"),
        (maker(pick=lambda q: q[:, 0]), "first critic"),
        (maker(pick=lambda q: q.amin()), "whole batch"),
        (maker(pick=lambda q: q[:, :2].amin(-1)), "any number of critics"),
        (maker(weight=lambda alpha: -alpha), "wrong sign"),
        (maker(weight=lambda alpha: 0), "entropy is missing"),
        (maker(weight=lambda alpha: 1), "not multiplied by `alpha`"),
    ]


def same(x):
    return x


@variants
def target(reward, ended, q, log_prob, alpha, gamma, pick=lowest, weight=same, add=None):
    value, bonus = pick(q), -weight(alpha) * log_prob
    if add:
        return (reward + add(value, bonus, ~ended, gamma)).detach()
    return (reward + gamma * ~ended * value + gamma * ~ended * bonus).detach()


exercise(
    "12.soft_target",
    target(),
    *shared_mistakes(target),
    (target(add=lambda q, h, alive, g: g * (q + h)), "bootstrap goes on"),
    (target(add=lambda q, h, alive, g: g * (alive * q + h)), "entropy goes on"),
    (target(add=lambda q, h, alive, g: alive * (g * q + h)), "not discounted"),
    (target(add=lambda q, h, alive, g: alive * g * q + h), "belongs to the next state"),
    (target(add=lambda q, h, alive, g: alive * (q + h)), "not multiplied by `gamma`"),
    (target(add=lambda q, h, alive, g: g * ~alive * (q + h)), "wrong way round"),
    (lambda r, end, q, p, a, g: r + g * ~end * (lowest(q).detach() - a * p), "Detach it"),
    (lambda r, end, q, p, a, g: r + g * ~end * (lowest(q) - a * p.detach()), "gradient passes"),
)


def log_slope(u):
    return (1 - u.tanh() ** 2 + 1e-6).log()


@variants
def squash(mean, std, noise, act=torch.tanh, slope=log_slope, total=torch.sum, seen=same):
    u = mean + std * noise
    return act(u), total(Normal(mean, std).log_prob(seen(u)) - slope(u), -1)


def with_action(act):
    return lambda *arguments: (act(*arguments), squash()(*arguments)[1])


def with_extra(term):
    def answer(mean, std, noise):
        action, log_prob = squash()(mean, std, noise)
        return action, log_prob + term(std).sum(-1)

    return answer


def squares_u(mean, std, noise):
    action, log_prob = squash()(mean, std, noise)
    return action, log_prob + (noise**2 - (mean + std * noise) ** 2).sum(-1) / 2


exercise(
    "12.squash",
    squash(),
    (lambda mean, std, noise: mean.tanh(), "two tensors"),
    (squash(act=same), "not squashed"),
    (squash(act=lambda u: u.clamp(-1, 1)), "is clipped"),
    (with_action(lambda mean, std, noise: mean.tanh()), "ignores the noise"),
    (lambda mean, std, noise: squash()(mean, std, torch.randn_like(noise)), "numbers of its own"),
    (with_action(lambda mean, std, noise: mean.tanh() + std * noise), "before the tanh"),
    (squash(slope=lambda u: 0), "correction is missing"),
    (squash(slope=lambda u: -log_slope(u)), "wrong sign"),
    (squash(slope=lambda u: log_slope(u) / 2), "factor 2"),
    (squash(slope=lambda u: log_slope(u.tanh())), "tanh twice"),
    (squash(total=torch.mean), "is a mean"),
    (with_extra(lambda std: torch.full_like(std, math.log(2 * math.pi) / 2)), "constant"),
    (with_extra(torch.log), "-log(std)"),
    (squares_u, "squares u"),
    (squash(act=lambda u: u.detach().tanh()), "action has the right value"),
    (squash(seen=torch.detach), "log-density has the right value"),
    (squash(slope=lambda u: (1 - u.tanh() ** 2).log()), "not finite"),
)


@variants
def policy_loss(q, log_prob, alpha, pick=lowest, weight=same, total=torch.mean):
    return -total(pick(q) - weight(alpha) * log_prob)


exercise(
    "12.soft_policy_loss",
    policy_loss(),
    *shared_mistakes(policy_loss),
    (policy_loss(total=lambda x: -x.mean()), "sign is flipped"),
    (policy_loss(total=torch.sum), "is a sum"),
    (policy_loss(total=same), "one loss per transition"),
    (policy_loss(pick=lambda q: lowest(q).detach()), "No gradient reaches `q`"),
    (lambda q, p, alpha: policy_loss()(q, p.detach(), alpha), "No gradient reaches `log_prob`"),
)

exercise(
    "12.temperature_loss",
    lambda w, p, aim: -(w * (p + aim).detach()).mean(),
    (lambda w, p, aim: w * (p.mean() + aim), "sign is flipped"),
    (lambda w, p, aim: w * (p.mean() - aim), "*minus* the mean"),
    (lambda w, p, aim: w * (aim - p.mean()), "target is added"),
    (lambda w, p, aim: -w * p.mean(), "target is missing"),
    (lambda w, p, aim: -w * (p.sum() + aim), "is a sum"),
    (lambda w, p, aim: -w * (p + aim).sum(), "grows with the batch"),
    (lambda w, p, aim: -w.exp() * (p.mean() + aim), "multiplies by alpha"),
    (lambda w, p, aim: -w * (p.mean() + aim), "Detach it"),
    (lambda w, p, aim: -w.detach() * (p.mean() + aim), "No gradient reaches `log_alpha`"),
)
