"""Lesson 16."""

import torch
from torch.nn import functional

from ..inputs import inputs, integer, masked, numbers, rate, sizes
from .making import also_right, bad_averages, exercise, mean, variants

BUT_FIRST, BUT_LAST, ALL = slice(1, None), slice(-1), slice(None)


@variants
def scoring(logits, tokens, by=BUT_LAST, of=BUT_FIRST, normalise=torch.log_softmax):
    return normalise(logits[:, by], -1).gather(2, tokens[:, of, None])[..., 0]


exercise(
    "16.token_log_probs",
    lambda logits, tokens: (
        -functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    ),
    (scoring(by=ALL, of=ALL), "at its own position"),
    (scoring(by=BUT_FIRST), "scored by the logits at its own"),
    (scoring(by=BUT_FIRST, of=BUT_LAST), "goes the wrong way"),
    (scoring(normalise=torch.softmax), "These are probabilities"),
    (scoring(normalise=lambda logits, axis: logits), "raw logits"),
    (lambda *given: -scoring()(*given), "sign is flipped"),
    (lambda *given: scoring()(*given).sum(1), "one sum per text"),
    (lambda *given: scoring()(*given).detach(), "No gradient"),
)


@inputs("16.token_log_probs")
def _():
    b, length, words = (size + 1 for size in sizes(3))
    return numbers(b, length, words, learned=True), torch.randint(words, (b, length))


@variants
def comparing(rewards, centre=1, spread=1, power=1, epsilon=1e-6, correction=1):
    std = rewards.std(spread, correction=correction, keepdim=True)
    return (rewards - rewards.mean(centre, keepdim=True)) / (std**power + epsilon)


exercise(
    "16.group_advantages",
    lambda rewards: torch.stack([(row - row.mean()) / (1e-6 + row.std()) for row in rewards]),
    (comparing(power=0), "not divided"),
    (comparing(power=2), "the variance"),
    (comparing(centre=None), "that of all rewards"),
    (comparing(spread=None), "Use each row's own"),
    (comparing(centre=0, spread=0), "A group is a row"),
    (comparing(epsilon=0), "all equal"),
    (lambda rewards: -comparing()(rewards), "sign is flipped"),
    (lambda rewards: rewards / rewards.std(1, keepdim=True), "mean is not subtracted"),
)
also_right("16.group_advantages", comparing(correction=0))
inputs("16.group_advantages")(lambda: (numbers(integer(1, 5), integer(2, 5)),))


@variants
def penalty(own, reference, mask, k=lambda x: x.expm1() - x, average=mean, fixed=torch.detach):
    return average(k(fixed(reference) - own), mask)


exercise(
    "16.kl_penalty",
    penalty(),
    (penalty(k=lambda x: (-x).expm1() + x), "x has the wrong sign"),
    (penalty(k=torch.neg), "plain estimate"),
    (penalty(k=lambda x: x.exp() - x), "-1 is missing"),
    (penalty(k=lambda x: x.expm1() + x), "x is added"),
    (penalty(k=lambda x: x - x.expm1()), "sign is flipped"),
    (penalty(fixed=torch.clone), "reaches the reference"),
    *bad_averages(penalty),
)
inputs("16.kl_penalty")(lambda: masked(2))


@variants
def preferring(
    chosen,
    rejected,
    reference_chosen,
    reference_rejected,
    beta,
    loss=lambda margin, beta: functional.softplus(-beta * margin).mean(),
    fixed=torch.detach,
):
    return loss(chosen - rejected - fixed(reference_chosen - reference_rejected), beta)


exercise(
    "16.dpo_loss",
    preferring(),
    (preferring(loss=lambda m, beta: functional.logsigmoid(beta * m).mean()), "sign is flipped"),
    (preferring(loss=lambda m, beta: functional.softplus(beta * m).mean()), "are swapped"),
    (preferring(loss=lambda m, beta: functional.softplus(-beta * m).sum()), "is a sum"),
    (preferring(loss=lambda m, beta: functional.softplus(-m).mean()), "`beta` is missing"),
    (preferring(loss=lambda m, beta: beta * functional.softplus(-m).mean()), "multiplies the loss"),
    (preferring(loss=lambda m, beta: -(beta * m).sigmoid().mean()), "These are probabilities"),
    (preferring(loss=lambda m, beta: -(beta * m).sigmoid().log().mean()), "Use `logsigmoid`"),
    (preferring(fixed=torch.zeros_like), "reference is missing"),
    (preferring(fixed=torch.clone), "Detach both"),
)


@inputs("16.dpo_loss")
def _():
    n = integer(1, 5)
    return *((-3 * torch.rand(n)).requires_grad_() for _ in range(4)), 2 * rate()
