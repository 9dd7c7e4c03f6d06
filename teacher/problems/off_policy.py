"""Weeks 9 to 11: DQN, DDPG, comparing runs, SAC and convolutions."""

from itertools import combinations
from math import ceil, comb, log, pi, tanh
from statistics import fmean

from .pool import DISCOUNT, Numbers, Part, Text, distinct, integer, one_of, problem, show, term


@problem(
    9,
    "Double Q-learning",
    online=distinct(3, 0, 9),
    frozen=distinct(3, 0, 9),
    reward=integer(-2, 4),
    gamma=DISCOUNT,
)
def double_q_learning(online: Numbers, frozen: Numbers, reward: float, gamma: float) -> Text:
    _, second, first = sorted(range(3), key=online.__getitem__)
    return (
        f"A step pays {reward}, and does not terminate. In the next state, the online network "
        f"values the actions 0, 1 and 2 at {show(online)}, and the target network at "
        f"{show(frozen)}. The "
        rf"discount is $\gamma = {gamma}$."
    ), [
        Part(
            "Give DQN's plain target.",
            f"The target network's highest value is {max(frozen)}.",
            reward + gamma * max(frozen),
        ),
        Part(
            "Give the target of double Q-learning.",
            f"The online network chooses action {first}, which the target network values at "
            f"{frozen[first]}.",
            reward + gamma * frozen[first],
        ),
        Part(
            f"Give it again, if action {first} is illegal in the next state.",
            f"Among the legal actions, the online network chooses action {second}.",
            reward + gamma * frozen[second],
        ),
    ]


@problem(9, "Overestimation", n=integer(2, 5), error=integer(1, 6), gamma=DISCOUNT)
def overestimation(n: int, error: float, gamma: float) -> Text:
    bias = error * (1 - 2 / 2**n)
    return (
        f"Each of {n} actions is truly worth 0. Each one's estimate is {error} too high or {error} "
        "too low, with equal probability, and independently of the others."
    ), [
        Part(
            "What is the expected maximum of the estimates?",
            f"The maximum is {-error} only if all are too low, which has the probability $1 / "
            f"{2**n}$.",
            bias,
        ),
        Part(
            "A second, independent set of such estimates values the action that the first set "
            "prefers. What is the expected result?",
            "The second set's errors do not depend on the choice, and their mean is 0.",
            0,
        ),
        Part(
            rf"Every state of an endless task has such errors, and no rewards. With $\gamma = "
            rf"{gamma}$, around which value do the estimates of plain Q-learning settle?",
            rf"Each target adds the maximum's bias, so solve $Q = {gamma} \, (Q + {show(bias)})$.",
            gamma * bias / (1 - gamma),
        ),
    ]


@problem(
    9,
    "Replay and target networks",
    size=one_of(32, 64, 128),
    every=one_of(2, 4, 8),
    interval=one_of(200, 500, 1000),
    length=integer(9, 20),
    n=integer(3, 5),
)
def replay(size: int, every: int, interval: int, length: int, n: int) -> Text:
    return (
        f"DQN takes a gradient step on {size} uniformly drawn transitions after every {every} "
        f"environment steps. Its buffer is full. It updates the target network every {interval} "
        f"environment steps. A corridor's only reward comes with the last of its {length} steps."
    ), [
        Part(
            "How often is a transition drawn, on average, before it is overwritten?",
            f"For every {every} transitions that enter the buffer, {size} are drawn. The capacity "
            f"does not matter.",
            size / every,
        ),
        Part(
            "In each round between two updates of the target network, the online network fits its "
            "targets. How many rounds does the reward need to reach the first step's value, with "
            f"one-step targets and with {n}-step targets?",
            f"Each round carries it back by one step, or by {n}. Round up.",
            [length, ceil(length / n)],
        ),
        Part(
            f"How many gradient steps do the {n}-step targets save?",
            f"A round has ${interval} / {every}$ gradient steps.",
            (length - ceil(length / n)) * interval / every,
        ),
    ]


@problem(
    10,
    "The deterministic policy gradient",
    slopes=distinct(2, -2, 4),
    state=one_of(0.5, 2, 3),
    rate=one_of(0.01, 0.05, 0.1),
)
def deterministic_gradient(slopes: Numbers, state: float, rate: float) -> Text:
    theta, k = slopes
    slope = -2 * (theta - k) * state
    return (
        rf"A policy is $\mu(s) = \theta s$, with $\theta = {theta}$. Its critic is "
        rf"$Q(s, a) = -(a - k s)^2$, with $k = {k}$. A minibatch holds the single state $s = "
        rf"{state}$."
    ), [
        Part(
            "Give the derivative of $Q$ with respect to the action, at the policy's action.",
            f"The action is {show(theta * state)}, and the derivative is $-2 \\, (a - k s)$.",
            slope,
        ),
        Part(
            rf"Give $\theta$ after one gradient step on DDPG's policy loss, with the learning rate "
            rf"{rate}.",
            rf"By the chain rule, multiply by $d\mu / d\theta = {state}$. The loss is $-Q$, so add "
            rf"{rate} times that.",
            theta + rate * slope * state,
        ),
        Part(
            r"Which $\theta$ is best for this critic?",
            "The critic is highest where $a = k s$.",
            k,
        ),
    ]


@problem(10, "A soft update", weights=distinct(2, -5, 15), tau=one_of(0.05, 0.1, 0.2, 0.25))
def soft_update(weights: Numbers, tau: float) -> Text:
    online, target = weights
    return (
        f"A weight of the online network stays at {online}. Its copy in the target network starts "
        rf"at {target}, and follows by soft updates with $\tau = {tau}$."
    ), [
        Part(
            "Give the copy after one update, and after two.",
            rf"Apply $\bar w \leftarrow {show(1 - tau)} \, \bar w + {tau} \cdot {term(online)}$.",
            [online + (target - online) * (1 - tau) ** n for n in (1, 2)],
        ),
        Part(
            "What share of the first gap is left after ten updates?",
            f"Each update multiplies the gap by {show(1 - tau)}.",
            (1 - tau) ** 10,
        ),
        Part(
            "After how many updates is less than 1% of it left for the first time?",
            rf"Round $\log 0.01 / \log {show(1 - tau)}$ up.",
            ceil(log(0.01) / log(1 - tau)),
        ),
    ]


@problem(10, "A permutation test", old=distinct(3, 1, 12), new=distinct(2, 8, 20), n=integer(3, 6))
def permutation_test(old: Numbers, new: Numbers, n: int) -> Text:
    total = sum(old) + sum(new)
    gaps = sorted(sum(pair) / 2 - (total - sum(pair)) / 3 for pair in combinations([*old, *new], 2))
    real = fmean(new) - fmean(old)
    return (
        f"Three runs of the old setting score {show(old)}. Two runs of a new one score "
        f"{show(new)}.",
        [
            Part("Give the new mean minus the old one.", "Each run is one sample.", real),
            Part(
                "Give the two-sided p-value of the permutation test, over all ten ways to label "
                "two runs as new.",
                f"The ten differences are {show(gaps)}. Count those at least as far from 0 as the "
                f"real one.",
                sum(abs(gap) > abs(real) - 1e-9 for gap in gaps) / 10,
            ),
            Part(
                f"With {n} runs of each setting, what is the smallest possible two-sided p-value?",
                f"There are {comb(2 * n, n)} ways to label the runs. The real one and its mirror "
                f"image always count.",
                2 / comb(2 * n, n),
            ),
        ],
    )


@problem(
    11,
    "The soft target",
    critics=distinct(2, 2, 14),
    log_density=one_of(-2, -0.5, 0.5, 1.5, 2),
    alpha=one_of(0.1, 0.2, 0.5),
    reward=integer(-2, 4),
    gamma=DISCOUNT,
)
def soft_target(
    critics: Numbers, log_density: float, alpha: float, reward: float, gamma: float
) -> Text:
    value = min(critics) - alpha * log_density
    return (
        f"A step pays {reward}. In the next state, SAC's policy draws an action with the "
        f"log-density {log_density}, which the two target critics value at {show(critics)}. The "
        rf"temperature is $\alpha = {alpha}$, and $\gamma = {gamma}$."
    ), [
        Part(
            "Give this draw's estimate of the next state's soft value.",
            rf"Take the smaller critic, and add the entropy bonus: ${min(critics)} - {alpha} \cdot "
            rf"{term(log_density)}$.",
            value,
        ),
        Part(
            "Give the critics' target if the step is truncated, and then if it terminates.",
            "A termination drops the whole soft value, the entropy bonus included.",
            [reward + gamma * value, reward],
        ),
        Part(
            "Suppose that this is also the mean log-density, and that the target entropy is -1. "
            "Does the temperature rise or fall?",
            f"The entropy is {-log_density}. The temperature rises if that is below its target.",
            "It rises" if -log_density < -1 else "It falls",
        ),
    ]


@problem(
    11,
    "A squashed Gaussian",
    mean=one_of(-1, -0.5, 0, 0.5, 1),
    std=one_of(0.25, 0.5, 1),
    noise=one_of(-1.5, -0.8, 0.6, 1.2),
)
def squashing(mean: float, std: float, noise: float) -> Text:
    u = mean + std * noise
    slope = 1 - tanh(u) ** 2
    return (
        rf"A policy draws $u = \mu + \sigma \xi$, and plays $a = \tanh u$. Here $\mu = {mean}$, "
        rf"$\sigma = {std}$, and the standard normal noise is $\xi = {noise}$."
    ), [
        Part("Give the action.", f"Take the tanh of $u = {show(u)}$.", tanh(u)),
        Part(
            "Give the action's log-density.",
            r"Take $-\xi^2 / 2 - \log \sigma - \frac12 \log 2\pi - \log(1 - a^2)$.",
            -(noise**2) / 2 - log(std) - log(2 * pi) / 2 - log(slope),
        ),
        Part(
            r"Give the action's derivatives with respect to $\mu$ and to $\sigma$, with the noise "
            r"held fixed.",
            r"The slope of tanh is $1 - a^2$. For $\sigma$, multiply it by $\xi$.",
            [slope, slope * noise],
        ),
    ]


@problem(
    11,
    "Counting weights",
    side=one_of(8, 10, 12, 14),
    stack=integer(2, 4),
    kernel=one_of(3, 5),
    filters=one_of(4, 8, 16),
)
def counting_weights(side: int, stack: int, kernel: int, filters: int) -> Text:
    out = side - kernel + 1
    return (
        f"A frame is a stack of {stack} colour images of {side} by {side} pixels, with three "
        f"channels each. A convolution has {filters} filters of {kernel} by {kernel} pixels, a "
        "stride of 1, and no padding or biases."
    ), [
        Part(
            "Give the channels, height and width of its output.",
            f"There is a channel per filter, and a filter fits in ${side} - {kernel} + 1$ places "
            f"along each side.",
            [filters, out, out],
        ),
        Part(
            "How many weights does it have?",
            rf"Each filter spans all ${stack} \cdot 3$ input channels.",
            filters * 3 * stack * kernel**2,
        ),
        Part(
            "How many times as many weights has a linear layer with the same inputs and outputs?",
            f"It has a weight for each pair of {3 * stack * side**2} inputs and {filters * out**2} "
            f"outputs.",
            (side * out / kernel) ** 2,
        ),
    ]
