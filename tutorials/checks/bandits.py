"""Lesson A: the loop, and bandits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .assertions import Answer, CheckFailed, Mistakes
from .numpy_assertions import (
    BOTH,
    OVERWRITTEN,
    TARGET_AS_ERROR,
    TERMINATED,
    TRUNCATED,
    WRONG_DIRECTION,
    Case,
    compare,
    failure,
    numbers,
)

N_DRAWS, SAMPLING_ERROR = 2000, 0.05  # over four standard errors of a frequency


class _ScriptedEnv:
    """An environment that plays one fixed episode, and raises if it is misused."""

    def __init__(
        self, states: Sequence[int], rewards: Sequence[float], ending: tuple[bool, bool]
    ) -> None:
        self.states, self.rewards, self.ending = states, rewards, ending
        self.actions: list[Any] = []
        self.n_resets = 0

    @property
    def state(self) -> int:
        return self.states[len(self.actions)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        if seed is not None:
            raise CheckFailed("With a seed here, every episode would start alike. Call reset().")
        self.n_resets += 1
        if self.actions or self.n_resets > 1:
            raise CheckFailed("You call reset again. Call it once, before the loop.")
        return self.state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not self.n_resets:
            raise CheckFailed("You call step before reset. Every episode begins with env.reset().")
        if len(self.actions) == len(self.rewards):
            raise CheckFailed(
                f"You call step again after {self._flags()}. Either flag ends the episode."
            )
        self.actions.append(action)
        terminated, truncated = self.ending if self._is_over() else (False, False)
        return self.state, float(self.rewards[len(self.actions) - 1]), terminated, truncated, {}

    def expect_finished(self) -> None:
        """Fail unless the whole episode was played."""
        if not self._is_over():
            raise CheckFailed(
                f"You stop after {len(self.actions)} of the episode's {len(self.rewards)} steps. "
                "Step the `env` that you are given until terminated or truncated is true."
            )

    def _is_over(self) -> bool:
        return len(self.actions) == len(self.rewards)

    def _flags(self) -> str:
        return f"terminated = {self.ending[0]} and truncated = {self.ending[1]}"

    def __str__(self) -> str:
        return (
            f"The episode goes through the states {list(self.states)}, pays {list(self.rewards)}, "
            f"and ends with {self._flags()}."
        )


def play_episode(answer: Answer) -> None:
    mistakes = [
        (1, "The last reward is missing. The step that ends an episode pays too."),
        (6, "This is the last reward alone. Add up all of them."),
        (4, "This counts the steps, which is the return only if each pays 1. Add the rewards."),
        (1.75, "This is the mean reward. The return is the sum."),
        ([2, 0, -1, 6], "These are the rewards. Return their sum."),
    ]
    for ending in (TERMINATED, TRUNCATED, BOTH):
        _play(answer, _ScriptedEnv([0, 1, 5, 3, 4], [2, 0, -1, 6], ending), 7, mistakes)
    _play(answer, _ScriptedEnv([2, 0], [-3.5], TERMINATED), -3.5, [])
    _play(answer, _ScriptedEnv(range(1201), [0.5] * 1200, TRUNCATED), 600, [])


def _play(answer: Answer, env: _ScriptedEnv, right: float, mistakes: Mistakes) -> None:
    def policy(observation: Any) -> int:
        if isinstance(observation, tuple):
            raise CheckFailed(
                "The policy was given a tuple. reset returns a pair, (observation, info): "
                "unpack it."
            )
        if observation != env.state:
            raise CheckFailed(
                "The policy was given an old observation. Give it the one from the latest step."
            )
        return env.state % 3

    result = answer(env, policy)
    env.expect_finished()
    if env.actions != [state % 3 for state in env.states[:-1]]:
        raise CheckFailed("The actions are not the policy's. Ask it anew at every step.")
    description = (
        env if len(env.rewards) < 10 else "The episode has 1,200 steps, and each pays 0.5."
    )
    compare(result, right, mistakes, f"{description} You return")


def update_average(answer: Answer) -> None:
    def pull(action: int, reward: float) -> Case:
        tables = {"estimates": np.array([4.0, 1, -2]), "counts": np.array([0, 3, 1])}
        return Case(answer, ("estimates", "counts"), **tables, action=action, reward=reward)

    case = pull(1, 9.0)
    case.expect_argument(
        "counts", [0, 4, 1], [([1, 4, 2], "Every arm is counted. Only one was pulled.")]
    )
    case.expect_argument(
        "estimates",
        [4, 3, -2],
        [
            ([4, 1 + 8 / 3, -2], "You divide by the old count. Count this pull first."),
            ([4, 1 + 8 / 5, -2], "You divide by the pulls of all arms, or count this pull twice."),
            ([4, 5, -2], "The new reward weighs as much as all earlier ones. Its weight is 1 / n."),
            ([4, 9, -2], OVERWRITTEN),
            ([4, 3.25, -2], TARGET_AS_ERROR),
            ([4, -1, -2], WRONG_DIRECTION),
        ],
    )
    case = pull(2, 0.0)
    case.expect_argument("counts", [0, 3, 2])
    case.expect_argument("estimates", [4, 1, -1])
    case = pull(0, -3.5)
    case.expect_argument("counts", [1, 3, 1])
    case.expect_argument("estimates", [-3.5, 1, -2])


def epsilon_greedy(answer: Answer) -> None:
    _expect_draws_from_rng(answer)
    third = 1 / 3
    _expect_frequencies(
        answer,
        [-2.5, -1.5, -3.5],
        0.0,
        [0, 1, 0],
        [
            ([0, 0, 1], "This is the worst arm. The best estimate is the highest, even below 0."),
            (
                [1, 0, 0],
                "This is always arm 0. Do you return an index into your list of the best arms? "
                "Return the arm that is at that index.",
            ),
            ([third] * 3, "You explore at epsilon 0. Is the comparison the wrong way round?"),
        ],
    )
    ties = "A tie always goes to the same arm. Choose at random among the best."
    _expect_frequencies(
        answer,
        [2.0, 1.999, 2.0, 2.0, -1.0],
        0.0,
        [third, 0, third, third, 0],
        [
            ([1, 0, 0, 0, 0], ties),
            ([0, 0, 0, 1, 0], ties),
            ([0.2] * 5, "A tie is broken among all arms. Only the best ones take part."),
        ],
    )
    _expect_frequencies(
        answer,
        [0.5, 2.5, 1.5, -1.5],
        0.6,
        [0.15, 0.55, 0.15, 0.15],
        [
            ([0, 1, 0, 0], "You never explore."),
            ([0.2, 0.4, 0.2, 0.2], "Exploring leaves out the greedy arm. Draw among all arms."),
            ([0.2, 0.6, 0.2, 0], "Exploring never reaches the last arm."),
            (
                [0.25, 0.65, 0.1, 0],
                "One random number both decides to explore and picks the arm. A number below "
                "epsilon is no longer uniform from 0 to 1: draw a new one.",
            ),
        ],
    )
    _expect_frequencies(answer, [0.0, -1.0], 0.2, [0.9, 0.1], [])


def _expect_draws_from_rng(answer: Answer) -> None:
    """Fail unless `rng` alone determines the arms, both in exploring and in breaking ties."""

    def arms(seed: int) -> list[str]:
        rng = np.random.default_rng(seed)
        return [str(answer(np.array([1.0, 1, 0, 1]), 0.5, rng)) for _ in range(100)]

    first = arms(0)
    if first != arms(0):
        raise CheckFailed(
            "Some random numbers do not come from `rng`, so the same seed gives other arms each "
            "time. Draw them all from `rng`: not from `np.random`, `random` or a generator of "
            "your own."
        )
    if first == arms(1):
        raise CheckFailed(
            "This ignores `rng`: the arms are the same whatever its seed. Draw from `rng` to "
            "decide whether to explore, to pick a random arm, and to break a tie."
        )


def _expect_frequencies(
    answer: Answer, estimates: list[float], epsilon: float, right: list[float], mistakes: Mistakes
) -> None:
    given, rng = np.array(estimates), np.random.default_rng(0)
    results = [answer(given, epsilon, rng) for _ in range(N_DRAWS)]
    if given.tolist() != estimates:
        raise CheckFailed("Your function changes `estimates`. It should only read it.")
    for arm in results:
        if not (isinstance(arm, int | np.integer) and 0 <= arm < len(estimates)):
            shown = arm if isinstance(arm, int | np.integer) else numbers(arm)
            raise CheckFailed(
                f"Given {estimates = }, you return {shown}. Return the number of one arm: "
                f"an integer from 0 to {len(estimates) - 1}."
            )
    frequencies = np.bincount(results, minlength=len(estimates)) / N_DRAWS

    def is_near(wanted: list[float]) -> bool:  # a frequency of 0 must be met exactly
        return bool((abs(frequencies - wanted) <= SAMPLING_ERROR * np.sign(wanted)).all())

    if not is_near(right):
        matching = [message for wrong, message in mistakes if is_near(wrong)]
        advice = matching[0] if matching else "Work out on paper how often each arm should come up."
        case = (
            f"Given {estimates = } and {epsilon = }, the arms' frequencies in {N_DRAWS:,} calls are"
        )
        raise failure(advice, case, frequencies, right)


def regret(answer: Answer) -> None:
    Case(answer, means=np.array([1.0, 4, -2]), actions=np.array([0, 1, 2, 0])).expect(
        [3, 3, 9, 12],
        [
            ([3, 0, 6, 3], "These are the gaps of single pulls. Keep a running total."),
            (12, "This is the final total. Return the total after each pull."),
            ([-3, -3, -9, -12], "The sign is flipped: a gap is the best mean minus the arm's."),
            ([1, 5, 3, 4], "This adds up what was earned. Regret adds up what was missed."),
            ([0, 3, 3, 9, 12], "There is an entry too many. Leave out the 0 before any pull."),
            ([3, 9, 12], "A pull of the best arm adds nothing, but it needs an entry too."),
        ],
    )
    Case(answer, means=np.array([-1.5, -3, -2]), actions=np.array([1, 2])).expect(
        [1.5, 2], [([1, 1], "Compare with the best of all arms, even if it was never pulled.")]
    )


CHECKS = {
    "A.play_episode": play_episode,
    "A.update_average": update_average,
    "A.epsilon_greedy": epsilon_greedy,
    "A.regret": regret,
}
