"""Weeks 1 to 4: bandits, Markov decision processes, temporal differences, features and masks."""

from statistics import fmean

from .pool import (
    DISCOUNT,
    STEP_SIZE,
    Numbers,
    Part,
    Text,
    best,
    discounted,
    distinct,
    integer,
    one_of,
    problem,
    show,
    term,
)


@problem(1, "A running average", rewards=distinct(3, 1, 12), alpha=STEP_SIZE)
def running_average(rewards: Numbers, alpha: float) -> Text:
    estimates = [0.0]
    for reward in rewards:
        estimates.append(estimates[-1] + alpha * (reward - estimates[-1]))
    return f"An arm's estimate starts at 0. Its first three pulls pay {show(rewards)}.", [
        Part(
            "Give the estimate after each pull, if the step size at pull $n$ is $1/n$.",
            "With that step size, the estimate is the mean of the rewards so far.",
            [fmean(rewards[:n]) for n in (1, 2, 3)],
        ),
        Part(
            f"Give the estimate after each pull, with a constant step size of {alpha}.",
            rf"Apply $Q \leftarrow Q + {alpha} \, (r - Q)$ three times.",
            estimates[1:],
        ),
        Part(
            "With that constant step size, the last estimate is a weighted sum of the three "
            "rewards. Give their weights, from the first to the last.",
            rf"A reward enters with the weight {alpha}, and each later pull multiplies that by "
            f"{show(1 - alpha)}.",
            [alpha * (1 - alpha) ** age for age in (2, 1, 0)],
        ),
    ]


@problem(
    1,
    "Epsilon-greedy",
    estimates=distinct(4, 0, 9),
    means=distinct(4, 0, 9),
    epsilon=one_of(0.1, 0.2, 0.4),
)
def epsilon_greedy(estimates: Numbers, means: Numbers, epsilon: float) -> Text:
    greedy = estimates.index(max(estimates))
    mean = (1 - epsilon) * means[greedy] + epsilon * fmean(means)
    return (
        f"Four arms have the true means {show(means)}. An agent's estimates are {show(estimates)}. "
        rf"It is epsilon-greedy with $\varepsilon = {epsilon}$, and may explore any of the four "
        rf"arms."
    ), [
        Part(
            "Give the probability with which it pulls each arm.",
            rf"Each arm gets ${epsilon} / 4$, and the one with the highest estimate gets "
            f"{show(1 - epsilon)} more.",
            [epsilon / 4 + (1 - epsilon) * (arm == greedy) for arm in range(4)],
        ),
        Part(
            "What is the expected reward of its next pull?",
            "Weight the true means, and not the estimates, by those probabilities.",
            mean,
        ),
        Part(
            "Suppose that its estimates never changed. What is the expected regret of 100 pulls?",
            rf"Compare with the best arm: $100 \, ({max(means)} - {show(mean)})$.",
            100 * (max(means) - mean),
        ),
    ]


@problem(
    1, "Regret", means=distinct(3, 1, 9), counts=distinct(3, 2, 9), epsilon=one_of(0.05, 0.1, 0.3)
)
def regret(means: Numbers, counts: Numbers, epsilon: float) -> Text:
    gaps = [max(means) - mean for mean in means]
    return (
        f"Three arms have the true means {show(means)}. An agent pulls them {show(counts)} times.",
        [
            Part(
                "What is its regret?",
                f"The gaps to the best mean are {show(gaps)}. Multiply each by its count, and add.",
                sum(gap * count for gap, count in zip(gaps, counts, strict=True)),
            ),
            Part(
                "What is the expected regret of one pull of an arm that is chosen uniformly at "
                "random?",
                "Take the mean of the three gaps.",
                fmean(gaps),
            ),
            Part(
                rf"An epsilon-greedy agent with $\varepsilon = {epsilon}$ has found the best arm. "
                "What is its expected regret in the next 1,000 pulls?",
                rf"Only its random pulls cost anything: $1000 \cdot {epsilon} \cdot "
                rf"{show(fmean(gaps))}$.",
                1000 * epsilon * fmean(gaps),
            ),
        ],
    )


@problem(2, "Discounted returns", rewards=distinct(4, -4, 9), gamma=DISCOUNT, bonus=integer(2, 6))
def returns(rewards: Numbers, gamma: float, bonus: float) -> Text:
    return (
        rf"An episode pays {show(rewards)}, and then terminates. The discount is $\gamma = "
        rf"{gamma}$.",
        [
            Part(
                "Give the returns $G_0$ to $G_3$.",
                rf"Work backwards from $G_3 = {rewards[3]}$, with $G_t = r_t + {gamma} \, "
                rf"G_{{t+1}}$.",
                discounted(rewards, gamma),
            ),
            Part(
                f"Now {bonus} is added to each of these rewards. By how much does $G_0$ grow?",
                rf"It grows by ${bonus} \, (1 + \gamma + \gamma^2 + \gamma^3)$.",
                bonus * sum(gamma**t for t in range(4)),
            ),
            Part(
                "By how much would it grow in a task that never ends?",
                f"The geometric series gives ${bonus} / (1 - {gamma})$.",
                bonus / (1 - gamma),
            ),
        ],
    )


@problem(
    2,
    "One step ahead",
    p=one_of(0.2, 0.25, 0.6, 0.75),
    good=integer(8, 20),
    bad=integer(-8, -1),
    safe=integer(1, 6),
    gamma=DISCOUNT,
)
def one_step_ahead(p: float, good: float, bad: float, safe: float, gamma: float) -> Text:
    risky = gamma * (p * good + (1 - p) * bad)
    return (
        f"In state $s$, the action *safe* pays {safe} and terminates. The action *risky* pays 0, "
        f"and leads with probability {p} to a state of value {good}, and otherwise to one of value "
        f"{bad}. "
        rf"The discount is $\gamma = {gamma}$."
    ), [
        Part(
            "Give the action values of *safe* and of *risky*.",
            rf"Nothing follows *safe*. For *risky*, take ${gamma} \, ({p} \cdot {good} + "
            rf"{show(1 - p)} \cdot {term(bad)})$.",
            [safe, risky],
        ),
        Part(
            "Give $V(s)$ for the policy that tosses a fair coin in $s$, and then for the greedy "
            "policy.",
            "The first is the mean of the action values, and the second is their maximum.",
            [(safe + risky) / 2, max(safe, risky)],
        ),
        Part(
            "At which probability of the good outcome would both actions be equally good?",
            rf"Solve ${gamma} \, (p \cdot {good} + (1 - p) \cdot {term(bad)}) = {safe}$. A result "
            "above 1 means that *safe* is always better.",
            (safe / gamma - bad) / (good - bad),
        ),
    ]


@problem(2, "Value iteration", low=integer(1, 4), high=integer(5, 12), gamma=DISCOUNT)
def value_iteration(low: float, high: float, gamma: float) -> Text:
    second = [max(low + gamma * low, gamma * high), high + gamma * high]
    return (
        f"In state A, the agent can stay for a reward of {low}, or move to B for a reward of 0. In "
        rf"B it must stay, and earns {high} at every step. Nothing terminates, and $\gamma = "
        rf"{gamma}$."
    ), [
        Part(
            "Start from zeros. Give $V(A)$ and $V(B)$ after two sweeps of value iteration. Each "
            "sweep uses only the values of the sweep before.",
            rf"The first sweep gives {low} and {high}. Then $V(A) = \max({low} + {gamma} \cdot "
            rf"{low},\ {gamma} \cdot {high})$, and $V(B) = {high} + {gamma} \cdot {high}$.",
            second,
        ),
        Part(
            "Give the optimal values of A and of B.",
            rf"$V^*(B) = {high} / (1 - \gamma)$. In A, compare staying for ever, which is worth "
            rf"${low} / (1 - \gamma)$, with moving, which is worth $\gamma \, V^*(B)$.",
            [max(low, gamma * high) / (1 - gamma), high / (1 - gamma)],
        ),
        Part(
            "Above which discount is it best to move?",
            rf"Both values have the factor $1 / (1 - \gamma)$, so solve ${high} \, \gamma = "
            rf"{low}$.",
            low / high,
        ),
    ]


@problem(
    3,
    "Monte Carlo and TD",
    values=distinct(3, 1, 9),
    rewards=distinct(2, -3, 8),
    alpha=STEP_SIZE,
    gamma=DISCOUNT,
)
def monte_carlo_and_td(values: Numbers, rewards: Numbers, alpha: float, gamma: float) -> Text:
    (a, b, c), (first, second) = values, rewards
    return (
        f"The estimates for the states A, B and C are {show(values)}. An episode goes from A to B "
        f"with the reward {first}, and then from B to C with the reward {second}. The step size is "
        f"{alpha}, "
        rf"and $\gamma = {gamma}$. Each part starts from these estimates."
    ), [
        Part(
            "The second step terminates. Give $V(A)$ after a Monte Carlo update.",
            rf"Move {a} towards the return ${first} + {gamma} \cdot {term(second)}$.",
            a + alpha * (first + gamma * second - a),
        ),
        Part(
            "Give $V(A)$ after a TD update on the first step.",
            rf"Move {a} towards the target ${first} + {gamma} \cdot {b}$.",
            a + alpha * (first + gamma * b - a),
        ),
        Part(
            "Give the TD target for B if the second step terminates, and then if it is truncated.",
            "Only a termination drops the value of C.",
            [second, second + gamma * c],
        ),
    ]


@problem(
    3,
    "SARSA and Q-learning",
    q=integer(1, 9),
    reward=integer(-3, 5),
    later=distinct(3, -4, 12),
    alpha=STEP_SIZE,
    gamma=DISCOUNT,
)
def sarsa_and_q_learning(
    q: float, reward: float, later: Numbers, alpha: float, gamma: float
) -> Text:
    return (
        f"An agent with $Q(s, a) = {q}$ takes $a$, earns {reward}, and reaches $s'$, whose three "
        f"action values are {show(later)}. There it explores, and picks the action of value "
        rf"{min(later)}. The step size is {alpha}, and $\gamma = {gamma}$."
    ), [
        Part(
            "Give $Q(s, a)$ after SARSA's update.",
            rf"The target uses the action that was picked: ${reward} + {gamma} \cdot "
            rf"{term(min(later))}$.",
            q + alpha * (reward + gamma * min(later) - q),
        ),
        Part(
            "Give $Q(s, a)$ after Q-learning's update instead.",
            rf"The target uses the best action: ${reward} + {gamma} \cdot {term(max(later))}$.",
            q + alpha * (reward + gamma * max(later) - q),
        ),
        Part(
            r"What is the mean of SARSA's target, if the next action is epsilon-greedy with "
            r"$\varepsilon = 0.3$?",
            "The best action has the probability 0.8, and each of the others has 0.1.",
            reward + gamma * (0.7 * max(later) + 0.3 * fmean(later)),
        ),
    ]


@problem(
    3, "The same data, two answers", wins=integer(2, 9), losses=integer(1, 6), prize=integer(2, 10)
)
def same_data(wins: int, losses: int, prize: float) -> Text:
    value = wins * prize / (wins + losses + 1)
    return (
        "One episode goes from A to B with the reward 0, and then terminates with the reward 0. "
        f"Another {wins + losses} episodes start in B and terminate at once: {wins} with the "
        rf"reward {prize}, and the rest with 0. We learn from these episodes until nothing "
        r"changes, with $\gamma = 1$ and a very small step size."
    ), [
        Part(
            "What does Monte Carlo learn for A, and for B?",
            f"Each is the mean of the returns from that state. B was visited {wins + losses + 1} "
            f"times.",
            [0, value],
        ),
        Part(
            "What does TD learn for A, and for B?",
            "The targets for B are the same as before. The only target for A is $0 + V(B)$.",
            [value, value],
        ),
        Part(
            "Which estimate for A would you trust, if B is a Markov state? Say why.",
            "What follows B does not depend on how B was reached, so every visit to B is evidence "
            "about A too.",
            "That of TD",
        ),
    ]


@problem(
    4,
    "Semi-gradient TD",
    w=distinct(2, -2, 4),
    x=distinct(2, 1, 3),
    after=distinct(2, 0, 4),
    reward=integer(-2, 6),
    gamma=DISCOUNT,
)
def semi_gradient_td(w: Numbers, x: Numbers, after: Numbers, reward: float, gamma: float) -> Text:
    value, next_value = (w[0] * each[0] + w[1] * each[1] for each in (x, after))
    error = reward + gamma * next_value - value
    return (
        f"A linear value function has the weights ({show(w)}). A step leads from a state with the "
        f"features ({show(x)}) to one with ({show(after)}), and pays {reward}. It does not "
        rf"terminate. The step size is 0.1, and $\gamma = {gamma}$."
    ), [
        Part(
            "Give the two states' values.",
            "Each is the sum of the weights times the features.",
            [value, next_value],
        ),
        Part(
            "Give the weights after one step of semi-gradient TD.",
            f"The TD error is {show(error)}. Add 0.1 times that, times the first state's features.",
            [w[i] + 0.1 * error * x[i] for i in (0, 1)],
        ),
        Part(
            "A third state has the features (1, 1), and was not visited. By how much has its value "
            "changed?",
            "It changes by the sum of the two weights' changes.",
            0.1 * error * sum(x),
        ),
    ]


@problem(
    4, "Divergence", feature=one_of(2, 2.5, 3, 4), gamma=one_of(0.8, 0.9, 0.95), alpha=STEP_SIZE
)
def divergence(feature: float, gamma: float, alpha: float) -> Text:
    factor = 1 + alpha * (gamma * feature - 1)
    return (
        f"There is one weight $w$, with $V(A) = w$ and $V(B) = {feature} w$. Semi-gradient TD "
        f"learns again and again from a step from A to B that pays 0, and from no other step. The "
        rf"step size is {alpha}, and $\gamma = {gamma}$."
    ), [
        Part(
            "By what factor does each update multiply $w$?",
            rf"The TD error is $({gamma} \cdot {feature} - 1) \, w$, and the feature of A is 1.",
            factor,
        ),
        Part(
            "Give $w$ after ten updates, if it starts at 1.",
            "Raise that factor to the tenth power.",
            factor**10,
        ),
        Part(
            "Below which discount does $w$ shrink?",
            rf"The TD error must have the opposite sign to $w$, so ${feature} \, \gamma < 1$.",
            1 / feature,
        ),
    ]


@problem(4, "Padding", lengths=distinct(3, 2, 10), rewards=distinct(3, 1, 6))
def padding(lengths: Numbers, rewards: Numbers) -> Text:
    total = sum(n * reward for n, reward in zip(lengths, rewards, strict=True))
    cells = 3 * max(lengths)
    return (
        f"Three episodes last {show(lengths)} steps. The first pays {rewards[0]} at every step, "
        f"the second {rewards[1]}, and the third {rewards[2]}. A batch holds them as rows, padded "
        f"with zeros."
    ), [
        Part(
            "How many cells of the tensor of rewards are padding?",
            f"The shape is 3 by {max(lengths)}, and {sum(lengths)} cells are real.",
            cells - sum(lengths),
        ),
        Part(
            "Give the mean reward per step with the mask, and then without it.",
            f"Divide the total of {total} by {sum(lengths)}, and by {cells}.",
            [total / sum(lengths), total / cells],
        ),
        Part(
            "Which episode has the highest undiscounted return? Do you need the mask to find it?",
            "Add up each row. Zeros add nothing to a sum.",
            best(
                ["the first", "the second", "the third"],
                [n * r for n, r in zip(lengths, rewards, strict=True)],
            ).capitalize()
            + ", and no mask is needed",
        ),
    ]
