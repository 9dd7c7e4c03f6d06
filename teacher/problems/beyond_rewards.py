"""Weeks 12 to 14: games, imitation, preferences, language models, planning and offline learning."""

from math import exp, log, sqrt
from statistics import fmean, stdev

from .pool import (
    DISCOUNT,
    STEP_SIZE,
    Numbers,
    Part,
    Text,
    best,
    distinct,
    integer,
    one_of,
    problem,
    show,
)


def _sigmoid(x: float) -> float:
    return 1 / (1 + exp(-x))


@problem(12, "Rock, paper, scissors", prizes=distinct(3, 1, 6), tenths=distinct(2, 1, 4))
def matrix_game(prizes: Numbers, tenths: Numbers) -> Text:
    a, b, c = prizes
    rock, paper, scissors = (x / 10 for x in (*tenths, 10 - sum(tenths)))
    payoffs = [b * scissors - a * paper, a * rock - c * scissors, c * paper - b * rock]
    return (
        f"Paper wins {a} from rock, rock wins {b} from scissors, and scissors wins {c} from paper. "
        f"A policy plays rock, paper and scissors with the probabilities "
        f"{show([rock, paper, scissors])}."
    ), [
        Part(
            "Give the expected payoff of rock, of paper and of scissors against this policy.",
            rf"Weight each move's win and loss. For rock that is ${b} \cdot {scissors} - {a} \cdot "
            rf"{paper}$.",
            payoffs,
        ),
        Part(
            "Give the policy's exploitability.",
            "It is the payoff of the best response.",
            max(payoffs),
        ),
        Part(
            "Give the three probabilities of the Nash equilibrium.",
            f"Every move must earn 0 against it, so they are in the proportion {c} : {b} : {a}.",
            [x / sum(prizes) for x in (c, b, a)],
        ),
    ]


@problem(12, "Errors that compound", error=one_of(0.002, 0.005, 0.01), steps=one_of(10, 20, 30, 40))
def compounding(error: float, steps: int) -> Text:
    return (
        f"A cloned driver makes a mistake with probability {error} at each step on the road. An "
        f"episode has {steps} steps. Each step off the road costs 1, and the step of a mistake is "
        f"off the road."
    ), [
        Part(
            "What is the probability of an episode without any mistake?",
            f"Raise {show(1 - error)} to the power {steps}.",
            (1 - error) ** steps,
        ),
        Part(
            "The clone never finds its way back. Give an upper bound on its expected cost, by "
            rf"taking ${error} \, t$ for the probability of being off the road at step $t$.",
            rf"Add over $t$ from 1 to {steps}: ${error} \cdot {steps} \cdot {steps + 1} / 2$.",
            error * steps * (steps + 1) / 2,
        ),
        Part(
            "After DAgger, the driver errs as often, but each mistake costs only its own step. "
            "Give its expected cost.",
            f"Each step costs {error} on average, so the cost grows linearly with the length.",
            error * steps,
        ),
    ]


@problem(12, "A preference", a=distinct(2, 0, 4), b=distinct(2, 0, 4), shift=integer(2, 9))
def preference(a: Numbers, b: Numbers, shift: float) -> Text:
    p = _sigmoid(sum(a) - sum(b))
    return (
        f"A reward model gives the two steps of segment A the rewards {show(a)}, and those of B "
        f"{show(b)}.",
        [
            Part(
                "With what probability does it expect A to be preferred?",
                f"Take the sigmoid of the difference between the sums, which is {sum(a) - sum(b)}.",
                p,
            ),
            Part(
                "A labeller prefers B. Give the loss, and its derivative with respect to a reward "
                "in A.",
                r"With that probability $P$, the loss is $-\log(1 - P)$, whose derivative is $P$.",
                [-log(1 - p), p],
            ),
            Part(
                f"By how much does the loss change if the model adds {shift} to every reward?",
                "Both segments have two steps, so the difference between their sums stays the "
                "same.",
                0,
            ),
        ],
    )


@problem(
    13,
    "Advantages within a group",
    rewards=distinct(3, 0, 9),
    p=one_of(0.05, 0.1, 0.2, 0.9),
    size=one_of(4, 8),
)
def group_advantages(rewards: Numbers, p: float, size: int) -> Text:
    advantages = [(reward - fmean(rewards)) / stdev(rewards) for reward in rewards]
    return (
        f"Three answers to one prompt get the rewards {show(rewards)}. Use the standard deviation "
        "that divides by one less than the group's size, and add no constant to it."
    ), [
        Part(
            "Give their advantages in GRPO.",
            f"Subtract the mean of {show(fmean(rewards))}, and divide by {show(stdev(rewards))}.",
            advantages,
        ),
        Part(
            "Every reward is multiplied by 10, and then 5 is added. Give the first answer's "
            "advantage now.",
            "The mean removes the shift, and the standard deviation removes the scale.",
            advantages[0],
        ),
        Part(
            f"On another prompt, an answer earns 1 with probability {p}, and otherwise 0. What is "
            f"the probability that all {size} answers of a group earn the same, and teach nothing?",
            f"All answers must be right, or all wrong: ${p}^{size} + {show(1 - p)}^{size}$.",
            p**size + (1 - p) ** size,
        ),
    ]


@problem(13, "The KL penalty", tenths=distinct(2, 1, 9), beta=one_of(0.5, 1, 2))
def kl_penalty(tenths: Numbers, beta: float) -> Text:
    own, reference = (x / 10 for x in tenths)
    ratios = reference / own, (1 - reference) / (1 - own)
    k = [ratio - log(ratio) - 1 for ratio in ratios]
    weight = reference * exp(1 / beta)
    return (
        f"A model answers with a single token. It says *yes* with probability {own}, and otherwise "
        f"*no*. The reference model says *yes* with probability {reference}."
    ), [
        Part(
            r"Give $k = e^x - x - 1$ for *yes* and for *no*, where $x = \log \pi_\text{ref} - \log "
            r"\pi$.",
            f"The values of $e^x$ are {show(ratios)}.",
            k,
        ),
        Part(
            r"Give the mean of $k$ over the model's answers, and check that it is $\text{KL}(\pi "
            r"\,\|\, \pi_\text{ref})$.",
            f"Weight the two by {own} and {show(1 - own)}. The terms $e^x - 1$ then cancel.",
            own * k[0] + (1 - own) * k[1],
        ),
        Part(
            f"*Yes* earns 1, and *no* earns 0. Which probability of *yes* maximises the mean "
            f"reward minus {beta} times the KL divergence?",
            f"Multiply the reference's probability of *yes* by $e^{{1 / {beta}}}$, and normalise.",
            weight / (weight + 1 - reference),
        ),
    ]


@problem(
    13,
    "Direct Preference Optimization",
    own=distinct(2, -9, -3),
    reference=distinct(2, -9, -3),
    beta=one_of(0.1, 0.25, 0.5),
)
def direct_preference(own: Numbers, reference: Numbers, beta: float) -> Text:
    rewards = [beta * (own[i] - reference[i]) for i in (0, 1)]
    p = _sigmoid(rewards[0] - rewards[1])
    return (
        f"A model gives a chosen and a rejected answer the log-probabilities {show(own)}. The "
        rf"reference gives them {show(reference)}. The coefficient is $\beta = {beta}$."
    ), [
        Part(
            "Give the two rewards that the model implies, leaving out the constant that they "
            "share.",
            r"Each is $\beta \, (\log \pi - \log \pi_\text{ref})$.",
            rewards,
        ),
        Part(
            "Give the DPO loss.",
            "Take minus the logarithm of the sigmoid of their difference.",
            -log(p),
        ),
        Part(
            "Give its derivative with respect to the chosen answer's log-probability.",
            rf"That sigmoid is {show(p)}, and the derivative is $-\beta \, (1 - {show(p)})$.",
            -beta * (1 - p),
        ),
    ]


@problem(14, "Dyna", reward=one_of(4, 8, 10, 20), alpha=STEP_SIZE, gamma=DISCOUNT)
def dyna(reward: float, alpha: float, gamma: float) -> Text:
    c = alpha * reward
    b = alpha * gamma * c
    return (
        f"Each of the states A, B and C has one action. They lead from A to B, from B to C, and "
        f"from C to the end. Only the last step pays, and it pays {reward}. All action values "
        rf"start at 0. The step size is {alpha}, and $\gamma = {gamma}$."
    ), [
        Part(
            "Give the action values of A, B and C after one real episode of Q-learning.",
            "When A and B are updated, the states after them are still worth 0.",
            [0, 0, c],
        ),
        Part(
            "Dyna then takes two planning steps, first from B and then from A. Give the three "
            "values.",
            rf"B moves towards ${gamma} \cdot {show(c)}$, and then A moves towards {gamma} times "
            rf"B's new value.",
            [alpha * gamma * b, b, c],
        ),
        Part(
            "Give the three values after endless planning, from all three states.",
            "The model is exact, so they reach the true values.",
            [gamma**2 * reward, gamma * reward, reward],
        ),
    ]


@problem(
    14, "Tree search", visits=distinct(3, 3, 12), totals=distinct(3, -3, 3), c=one_of(0.5, 1, 2)
)
def tree_search(visits: Numbers, totals: Numbers, c: float) -> Text:
    n = sum(visits)
    scores = [w / k + c * sqrt(log(n) / k) for w, k in zip(totals, visits, strict=True)]
    return (
        f"The root of a search has {n} visits. Its children A, B and C have {show(visits)} visits, "
        f"and the total results {show(totals)}, for the player who moves at the root. UCT's "
        f"constant is $c = {c}$."
    ), [
        Part(
            r"Give the three UCT scores, $W / n + c \, \sqrt{\log(N) / n}$.",
            f"$W$ and $n$ are the child's total and visits, and $N = {n}$ is the root's visits.",
            scores,
        ),
        Part(
            "Which child does the next simulation select? Which move would be played if the search "
            "stopped now?",
            "A simulation follows the highest score. The move that is played has the most visits.",
            f"It selects {best('ABC', scores)}, and {best('ABC', visits)} would be played",
        ),
        Part(
            "A later simulation goes through A to one of A's children, and the player who moved "
            "into that child wins. Give A's mean result, if that is its only new visit.",
            "That player is the opponent, so A gets the result -1, and one more visit.",
            (totals[0] - 1) / (visits[0] + 1),
        ),
    ]


@problem(
    14,
    "Implicit Q-learning",
    low=integer(0, 5),
    gap=one_of(2, 4, 5),
    tau=one_of(0.7, 0.8, 0.9),
    beta=one_of(0.25, 0.5),
    guess=integer(12, 20),
)
def implicit_q_learning(low: float, gap: float, tau: float, beta: float, guess: float) -> Text:
    value = low + tau * gap
    weights = [exp(beta * (q - value)) for q in (low, low + gap)]
    return (
        f"In one state, a data set has two actions equally often. They are worth {low} and "
        f"{low + gap}. A third action is not in the data, and the network guesses that it is worth "
        f"{guess}."
    ), [
        Part(
            rf"Which value does Q-learning bootstrap from here, and which does IQL, with $\tau = "
            rf"{tau}$?",
            rf"The maximum includes the guess. The expectile solves ${tau} \, ({low + gap} - V) = "
            rf"{show(1 - tau)} \, (V - {low})$.",
            [guess, value],
        ),
        Part(
            rf"Give the two recorded actions' weights in IQL's policy loss, with $\beta = {beta}$ "
            rf"and no cap.",
            r"Each is $e^{\beta (Q - V)}$.",
            weights,
        ),
        Part(
            "Give the three probabilities of the policy that minimises this loss.",
            "They are in proportion to the weights, and the third action has none.",
            [weights[0] / sum(weights), weights[1] / sum(weights), 0],
        ),
    ]
