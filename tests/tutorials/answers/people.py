"""Lesson 15."""

import torch
from torch.nn import functional

from .making import exercise, variants

exercise(
    "15.cloning_loss",
    lambda mean, labels: functional.mse_loss(mean, labels, reduction="sum") / len(labels),
    (functional.mse_loss, "half of L"),
    (lambda mean, labels: (labels - mean).square().sum(0).mean(), "axes are swapped"),
    (lambda mean, labels: (labels - mean).square().sum(), "is a sum"),
    (lambda mean, labels: -(labels - mean).square().sum(1).mean(), "sign is flipped"),
    (lambda mean, labels: (labels - mean).sum(1).mean(), "not squared"),
    (lambda mean, labels: (labels - mean).abs().sum(1).mean(), "Square each error"),
    (lambda mean, labels: (labels - mean).sum(1).square().mean(), "Square each error, then add"),
    (lambda mean, labels: (labels - mean).norm(dim=1).mean(), "the distance"),
    (lambda mean, labels: (labels - mean).square().sum(1), "one loss per label"),
    (lambda mean, labels: (labels - mean.detach()).square().sum(1).mean(), "No gradient"),
)


def after(old, new):
    return torch.vstack([old, new])


def before(old, new):
    return after(new, old)


@variants
def aggregate(
    frames, labels, steps, expert, added="frame", shown="frame", join=after, join_labels=after
):
    new = expert(steps[shown]) if shown else steps["action"]
    return [join(frames, steps[added]), join_labels(labels, new)]


exercise(
    "15.aggregate",
    aggregate(),
    (lambda frames, labels, steps, expert: frames, "two things"),
    (lambda *arguments: aggregate()(*arguments)[::-1], "wrong way round"),
    (aggregate(join=lambda old, new: new), "old data is gone"),
    (aggregate(join=lambda old, new: old), "Nothing is added"),
    (aggregate(join=before), "new frames come first"),
    (aggregate(added="_frame"), "after the steps"),
    (aggregate(shown=None), "own actions"),
    (aggregate(shown="_frame"), "labels the next frames"),
    (aggregate(join_labels=lambda old, new: new), "old labels are gone"),
    (aggregate(join_labels=before), "do not match"),
)


@variants
def preference(a, b, y, total=torch.sum, log=torch.log_softmax, weight_b=1, average=torch.mean):
    log_p = log(torch.stack([total(a, 1), total(b, 1)]), 0)
    return -average(y * log_p[0] + weight_b * (1 - y) * log_p[1])


def half_detached(rewards, axis):
    return (rewards + rewards.detach()).sum(axis) / 2


exercise(
    "15.preference_loss",
    lambda a, b, y: functional.binary_cross_entropy_with_logits((a - b).sum(1), y),
    (preference(average=lambda terms: -terms.mean()), "sign is flipped"),
    (preference(average=torch.sum), "is a sum"),
    (lambda a, b, y: preference()(b, a, y), "swapped"),
    (preference(total=torch.mean), "mean rewards"),
    (preference(weight_b=0), "1 - y is missing"),
    (lambda a, b, y: preference()(a, b, y.ceil()), "win for a"),
    (lambda a, b, y: preference()(a, b, y.floor()), "win for b"),
    (preference(log=torch.softmax), "These are probabilities"),
    (lambda a, b, y: preference()(a, b.detach(), y), "No gradient reaches `reward_b`"),
    (preference(total=half_detached), "gradient is not"),
    (preference(log=lambda totals, axis: totals.softmax(axis).log()), "use `logsigmoid`"),
    (lambda a, b, y: functional.binary_cross_entropy((a - b).sum(1).sigmoid(), y), "is 100"),
)
