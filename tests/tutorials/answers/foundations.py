"""Lessons A to C."""

from itertools import accumulate

import gymnasium as gym
import numpy as np

from batchers.tutorials.checks.monte_carlo_td import Step

from ..inputs import inputs, integer, numbers, rate, sizes
from .making import exercise, variants


@variants
def playing(
    env,
    policy,
    start=lambda env: env.reset()[0],
    ends=any,
    total=sum,
    looks=True,
    step=lambda env, action: env.step(action),
):
    observation, rewards = start(env), []
    while True:
        seen, reward, *flags, _ = step(env, policy(observation))
        rewards.append(reward)
        observation = seen if looks else observation
        if ends(flags):
            return total(rewards)


exercise(
    "A.play_episode",
    playing(),
    (playing(start=lambda env: env.reset()), "given a tuple"),
    (playing(start=lambda env: env.reset(seed=0)[0]), "would start alike"),
    (playing(start=lambda env: 0), "step before reset"),
    (playing(step=lambda env, action: env.reset() and env.step(action)), "reset again"),
    (playing(step=lambda env, action: env.step(0)), "not the policy's"),
    (playing(looks=False), "old observation"),
    (playing(ends=lambda flags: flags[0]), "terminated = False and truncated = True"),
    (playing(ends=lambda flags: flags[1]), "terminated = True and truncated = False"),
    (playing(ends=lambda flags: sum(flags) == 1), "terminated = True and truncated = True"),
    (playing(ends=lambda flags: True), "You stop after 1 of"),
    (playing(total=lambda rewards: sum(rewards[:-1])), "last reward is missing"),
    (playing(total=lambda rewards: rewards[-1]), "last reward alone"),
    (playing(total=len), "counts the steps"),
    (playing(total=np.mean), "mean reward"),
    (playing(total=list), "Return their sum"),
    (playing(total=lambda rewards: None), "return statement"),
    (playing(total=lambda rewards: (sum(rewards), rewards)), "only the numbers"),
)


def mix(old, target, alpha):
    return (1 - alpha) * old + alpha * target


def bad_moves(maker):
    return [
        (maker(move=lambda old, target, alpha: target), "thrown away"),
        (maker(move=lambda old, target, alpha: old + alpha * target), "fraction of the error"),
        (maker(move=lambda old, target, alpha: old + alpha * (old - target)), "moves away"),
    ]


@variants
def averaging(estimates, counts, action, reward, n=lambda counts, a: counts[a], move=mix):
    counts[action] = counts[action] + 1
    estimates[action] = move(estimates[action], reward, 1 / n(counts, action))


exercise(
    "A.update_average",
    averaging(),
    (averaging(n=lambda counts, a: counts[a] - 1), "old count"),
    (averaging(n=lambda counts, a: counts.sum()), "pulls of all arms"),
    (averaging(n=lambda counts, a: 2), "weighs as much"),
    (lambda estimates, counts, a, r: np.add(counts, 1, out=counts), "Every arm is counted"),
    (lambda *given: given[-1] and averaging()(*given), "even after a reward of 0"),
    *bad_moves(averaging),
)


@variants
def choosing(
    estimates,
    epsilon,
    rng,
    explores=lambda u, epsilon: u < epsilon,
    explore=lambda u, n, rng: int(n * rng.random()),
    exploit=lambda q, rng: max(range(len(q)), key=lambda a: (q[a], rng.random())),
):
    u = rng.random()
    return explore(u, len(estimates), rng) if explores(u, epsilon) else exploit(estimates, rng)


def any_arm_at_a_tie(q, rng):
    return q.argmax() if (q == q.max()).sum() == 1 else rng.integers(len(q))


exercise(
    "A.epsilon_greedy",
    choosing(),
    (choosing(exploit=lambda q, rng: q.argmin()), "worst arm"),
    (
        choosing(exploit=lambda q, rng: rng.integers((q == q.max()).sum())),
        "an index into your list",
    ),
    (choosing(explore=lambda u, n, rng: n), "you return 4. Return"),
    (choosing(exploit=lambda q, rng: q.argmax()), "tie always goes"),
    (choosing(exploit=any_arm_at_a_tie), "Only the best ones"),
    (choosing(exploit=lambda q, rng: q.max()), "an integer from 0 to 2"),
    (choosing(exploit=lambda q, rng: q.sort() or 2), "changes `estimates`"),
    (choosing(explores=lambda u, epsilon: u > epsilon), "wrong way round"),
    (choosing(explores=lambda u, epsilon: False), "never explore"),
    (choosing(explore=lambda u, n, rng: (2 + rng.integers(n - 1)) % n), "leaves out the greedy"),
    (choosing(explore=lambda u, n, rng: rng.integers(n - 1)), "last arm"),
    (choosing(explore=lambda u, n, rng: int(u * n)), "One random number"),
    (
        lambda q, epsilon, rng: choosing()(q, epsilon, np.random.default_rng()),
        "not come from `rng`",
    ),
    (choosing(explore=lambda u, n, rng: np.random.randint(n)), "Draw them all from `rng`"),
    (choosing(exploit=lambda q, rng: np.random.choice(np.flatnonzero(q == q.max()))), "same seed"),
    (lambda q, epsilon, rng: choosing()(q, epsilon, np.random.default_rng(0)), "ignores `rng`"),
)


@variants
def regretting(means, actions, gap=lambda means, a: max(means) - means[a], total=accumulate):
    return list(total(gap(means, action) for action in actions))


exercise(
    "A.regret",
    regretting(),
    (regretting(total=list), "single pulls"),
    (lambda *given: regretting()(*given)[-1], "final total"),
    (regretting(gap=lambda means, a: means[a] - max(means)), "sign is flipped"),
    (regretting(gap=lambda means, a: means[a]), "what was earned"),
    (regretting(total=lambda gaps: accumulate(gaps, initial=0)), "entry too many"),
    (regretting(total=lambda gaps: accumulate(filter(None, gaps))), "needs an entry too"),
    (lambda means, a: np.cumsum(means[a].max() - means[a]), "never pulled"),
    (lambda means, a: [regretting()(means, a)], "shape is [1, 4], but should be [4]"),
)


def returns_of(rewards, gamma):
    return list(accumulate(reversed(rewards), lambda later, r: r + gamma * later))[::-1]


exercise(
    "B.discounted_return",
    lambda rewards, gamma: returns_of(rewards, gamma)[0],
    (lambda rewards, gamma: sum(rewards), "discount is missing"),
    (lambda rewards, gamma: gamma * returns_of(rewards, gamma)[0], "first reward is discounted"),
    (lambda rewards, gamma: returns_of(rewards[::-1], gamma)[0], "order is reversed"),
    (lambda rewards, gamma: rewards[0] + gamma * sum(rewards[1:]), "just once"),
    (lambda rewards, gamma: returns_of([r for r in rewards if r], gamma)[0], "pays 0 is skipped"),
    (returns_of, "from every step"),
    (lambda rewards, gamma: rewards.reverse() or 3, "changes `rewards`"),
)


def ahead(P, R, V, gamma):
    return R + gamma * np.einsum("san,n->sa", P, V)


exercise(
    "B.action_values",
    ahead,
    (lambda P, R, V, gamma: R + P @ V, "discount is missing"),
    (lambda P, R, V, gamma: gamma * (R + P @ V), "reward is discounted too"),
    (lambda P, R, V, gamma: gamma * P @ V, "reward is missing"),
    (lambda P, R, V, gamma: R + gamma * V[:, None], "state that is left"),
    (lambda P, R, V, gamma: R + gamma * P.T @ V, "first axis"),
    (lambda P, R, V, gamma: R + gamma * (P * V).mean(2), "not a mean"),
)


def sweep(P, R, combine, gamma, n, more=0, discounts=True, remembers=1, keeps=0, in_place=False):
    """`combine` makes a state's value of its number and its action values."""
    V = np.zeros(len(P))
    for _ in range(n + more):
        old = V if in_place else remembers * V
        for s in range(len(P)):
            V[s] = keeps * V[s] + combine(s, ahead(P, R, old, gamma if discounts else 1)[s])
    return V


def two_arrays(P, R, combine, gamma, n, clears=False):
    """Sweeps into a second array, which is made once and never copied."""
    V, new_V = np.zeros(len(P)), np.zeros(len(P))
    for _ in range(n):
        if clears:
            new_V[:] = 0
        for s in range(len(P)):
            new_V[s] = combine(s, ahead(P, R, V, gamma)[s])
        V = new_V
    return V


def bad_sweeps(maker):
    return [
        (maker(more=-1), "too few"),
        (maker(more=1), "too many"),
        (maker(discounts=False), "discount is missing"),
        (maker(remembers=0), "from zeros again"),
        (maker(keeps=1), "added to the old"),
        (maker(in_place=True), "this same sweep"),
        (maker(loop=two_arrays), "`V = new_V` gives the same array a second name"),
        (maker(loop=two_arrays, clears=True), "Each sweep needs a new array"),
    ]


@variants
def evaluating(P, R, policy, gamma, n, weigh=np.dot, loop=sweep, **mistake):
    return loop(P, R, lambda s, q: weigh(policy[s], q), gamma, n, **mistake)


@variants
def iterating(P, R, gamma, n, best=max, loop=sweep, **mistake):
    return loop(P, R, lambda s, q: best(q), gamma, n, **mistake)


exercise(
    "B.evaluate_policy",
    evaluating(),
    (evaluating(weigh=lambda pi, q: q.max()), "takes the best action"),
    (evaluating(weigh=lambda pi, q: q.mean()), "weigh the same"),
    (evaluating(weigh=lambda pi, q: (pi * q).mean()), "not a mean"),
    *bad_sweeps(evaluating),
)
exercise(
    "B.value_iteration",
    iterating(),
    (iterating(best=min), "worst action"),
    (iterating(best=np.mean), "averages over the actions"),
    (iterating(best=np.argmax), "max, not argmax"),
    (iterating(best=lambda q: max(0, *q)), "may be negative"),
    *bad_sweeps(iterating),
)


@variants
def monte_carlo(V, episode, alpha, gamma, targets=returns_of, at="state", once=False, move=mix):
    states = [getattr(step, at) for step in episode]
    for t, target in enumerate(targets([step.reward for step in episode], gamma)):
        if not (once and states[t] in states[:t]):
            V[states[t]] = move(V[states[t]], target, alpha)


exercise(
    "C.monte_carlo_update",
    monte_carlo(),
    (lambda V, *rest: monte_carlo()(V.copy(), *rest), "`V` has not changed"),
    (monte_carlo(targets=lambda r, gamma: returns_of(r, 1)), "discount is missing"),
    (monte_carlo(targets=lambda r, gamma: r), "one reward"),
    (monte_carlo(targets=lambda r, gamma: returns_of(r, gamma)[:1] * len(r)), "whole return"),
    (monte_carlo(targets=lambda r, gamma: returns_of(r[::-1], gamma)[::-1]), "rewards so far"),
    (monte_carlo(targets=lambda r, gamma: [*returns_of(r, gamma)[1:], 0]), "own reward is missing"),
    (monte_carlo(at="next_state"), "next state is updated"),
    (monte_carlo(once=True), "visited twice"),
    *bad_moves(monte_carlo),
)


def backup(step, later, gamma, ends=lambda s: s.terminated, add=lambda r, g, v: r + g * v):
    return add(step.reward, gamma, later * (not ends(step)))


def bad_backups(maker):
    return [
        (maker(ends=lambda step: False), "looks past a termination"),
        (maker(ends=lambda step: not step.terminated), "although the episode goes on"),
        (maker(ends=lambda step: step.terminated or step.truncated), "truncation is treated"),
        (maker(ends=lambda step: step.terminated and not step.truncated), "both flags"),
        (maker(add=lambda r, gamma, v: r + v), "discount is missing"),
        (maker(add=lambda r, gamma, v: gamma * (r + v)), "reward is discounted too"),
    ]


@variants
def td(V, step, alpha, gamma, at="state", reads="next_state", move=mix, **mistake):
    state = getattr(step, at)
    V[state] = move(V[state], backup(step, V[getattr(step, reads)], gamma, **mistake), alpha)


exercise(
    "C.td_update",
    td(),
    (td(reads="state"), "state's own value"),
    (td(at="next_state"), "next state is updated"),
    *bad_backups(td),
    *bad_moves(td),
)


@variants
def sarsa(Q, step, action, gamma, later=lambda Q, s, a: Q[s.next_state][a], **mistake):
    return backup(step, later(Q, step, action), gamma, **mistake)


def q_learning(**mistake):
    return sarsa(**{"later": lambda Q, s, a: max(Q[s.next_state])} | mistake)


def bad_targets(maker):
    right = maker()
    return [
        *bad_backups(maker),
        (lambda Q, s, *rest: right(Q, s, *rest) - Q[s.state, s.action], "This is the TD error"),
        (lambda Q, s, *rest: right(Q, s, *rest) * (not s.terminated), "still pays its reward"),
        (lambda Q, s, *rest: right(Q, s._replace(next_state=s.state), *rest), "that was left"),
    ]


exercise(
    "C.sarsa_target",
    sarsa(),
    (q_learning(), "Q-learning's target"),
    (sarsa(later=lambda Q, s, a: Q[s.next_state, s.action]), "step's own action"),
    *bad_targets(sarsa),
)
exercise(
    "C.q_learning_target",
    q_learning(),
    (sarsa(), "SARSA's target"),
    (sarsa(later=lambda Q, s, a: Q[s.next_state].argmax()), "max, not argmax"),
    (sarsa(later=lambda Q, s, a: Q[s.next_state].min()), "worst next action"),
    (sarsa(later=lambda Q, s, a: Q.max()), "whole table"),
    (sarsa(later=lambda Q, s, a: max(0, *Q[s.next_state])), "may be negative"),
    *bad_targets(q_learning),
)


# Random inputs, on which a mutant that passes its check must agree with the solution.


def table(*shape):
    return numbers(*shape).double().numpy()


def distributions(*shape):
    weights = abs(table(*shape)) + 0.01
    return weights / weights.sum(-1, keepdims=True)


def random_step(terminated=None):
    ending = bool(integer(0, 1)) if terminated is None else terminated, bool(integer(0, 1))
    return Step(integer(0, 3), integer(0, 2), table(1).item(), integer(0, 3), *ending)


def on_the_lake(answer, limit, seed):
    lake = gym.make("FrozenLake-v1", max_episode_steps=limit)
    lake.reset(seed=seed)
    return answer(gym.wrappers.TransformReward(lake, lambda r: r - 0.5), lambda cell: cell % 3)


@inputs("A.play_episode", call=on_the_lake)
def _():
    return integer(1, 6), integer(0, 1000)


@inputs("A.update_average")
def _():
    return table(3), np.array(sizes(3)) - 1, integer(0, 2), table(1).item()


@inputs("A.epsilon_greedy", call=lambda f, q, e, seed: f(q, e, np.random.default_rng(seed)))
def _():
    return table(5).round(), rate(), integer(0, 1000)


@inputs("A.regret")
def _():
    return table(5), np.array(sizes(integer(1, 6))) - 1


@inputs("B.discounted_return")
def _():
    return table(integer(1, 6)).tolist(), rate()


@inputs("B.action_values")
def _():
    s, a = sizes()
    return distributions(s, a, s), table(s, a), table(s), rate()


@inputs("B.evaluate_policy")
def _():
    s, a = sizes()
    return distributions(s, a, s), table(s, a), distributions(s, a), rate(), integer(0, 5)


@inputs("B.value_iteration")
def _():
    s, a = sizes()
    return distributions(s, a, s), table(s, a), rate(), integer(0, 5)


@inputs("C.monte_carlo_update")
def _():
    steps = [random_step(False)._replace(truncated=False) for _ in range(integer(0, 5))]
    return table(4), [*steps, random_step(True)], rate(), rate()


@inputs("C.td_update")
def _():
    return table(4), random_step(), rate(), rate()


@inputs("C.sarsa_target")
@inputs("C.q_learning_target")
def _():
    return table(4, 3), random_step(), integer(0, 2), rate()
